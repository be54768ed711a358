"""What all the evaluations of one problem share: its cases, the oracle's results and the timer."""

from workbench.evaluation import probe
from workbench.evaluation.estimated import EstimatedTimer
from workbench.evaluation.machine import Machine
from workbench.evaluation.measured import MeasuredTimer
from workbench.evaluation.timer import Timer
from workbench.hardware.gpus import Gpu
from workbench.harness.candidate_processes import CandidateProcesses
from workbench.judge import soundness
from workbench.judge.cases import Cases
from workbench.judge.oracle import Oracle
from workbench.problems.problem import Problem
from workbench.problems.time_limit import limited


class ProblemContext:
    def __init__(self, machine: Machine, problem: Problem, cases: Cases, seed: int, timeout_s: float) -> None:
        """Tests the problem, and raises ProblemError if nothing can be judged against it."""
        self.machine, self.problem, self.cases, self.seed = machine, problem, cases, seed
        gpu, uuid = machine.target.gpu, machine.target.uuid
        self.oracle = Oracle(problem, cases, seed=seed, device="cuda" if uuid else "cpu", lock=machine.lock)
        with probe.doubting_the_device(machine), machine.lock:
            with limited("Testing the problem", timeout_s):
                self.warnings = machine.target.warnings + soundness.examine(self.oracle)
            for case in cases.small + cases.long + cases.beyond if uuid else []:
                self.oracle.answer(case)  # Done later, this would hold the GPU's lock while kernels compile.
        self.timer: Timer = (
            MeasuredTimer(machine.server, self.oracle, gpu, uuid) if uuid else EstimatedTimer(cases, gpu)
        )

    def processes(self, source: str, timeout_s: float, gpu: Gpu | None = None) -> CandidateProcesses:
        return self.machine.processes(self.problem, source, timeout_s, gpu)
