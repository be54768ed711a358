"""What all the evaluations of one problem share: the fork server, the oracle's answers and the device."""

from pathlib import Path
from typing import TYPE_CHECKING

from workbench import caches
from workbench.harness.fork_server import ForkServer
from workbench.harness.gpu_lock import GpuLock
from workbench.problems.locate import locate
from workbench.problems.overrides import Overrides
from workbench.records import Progress, quiet

if TYPE_CHECKING:
    from workbench.evaluation.timer import Timer
    from workbench.hardware.detect import Target
    from workbench.hardware.gpus import Gpu
    from workbench.harness.candidate_processes import CandidateProcesses
    from workbench.problems.problem import Problem

DEFAULT_TIMEOUT_S = 300.0
DEFAULT_SEARCH_BUDGET = 16


class Session:
    def __init__(
        self,
        problem: "Problem | str | Path",
        *,
        gpu: str | None = None,
        seed: int = 0,
        timeout_s: float = DEFAULT_TIMEOUT_S,
        search_budget: int = DEFAULT_SEARCH_BUDGET,
        server: ForkServer | None = None,
        overrides: Overrides | None = None,
    ) -> None:
        """Sessions on several problems may share a `server`, which then stays open."""
        self.seed, self.timeout_s, self.search_budget = seed, timeout_s, search_budget
        self._overrides = overrides or Overrides()
        self._given = locate(problem) if isinstance(problem, str | Path) else problem
        self.server, self._owns_server = server or ForkServer(), server is None
        self._device: Timer | None = None
        try:
            # PyTorch is imported only now, so that the server imports it at the same time.
            from workbench.hardware.detect import choose_target

            self.target: Target = choose_target(gpu)
            self.lock = GpuLock(self.target.uuid)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._device:
            self._device.close()
        if self._owns_server:
            self.server.close()

    def prepare(self, progress: Progress = quiet) -> None:
        """Loads and tests the problem, once. Raises ProblemError if nothing can be judged against it."""
        from workbench.evaluation.estimated import EstimatedTimer
        from workbench.evaluation.measured import MeasuredTimer
        from workbench.judge import soundness
        from workbench.judge.cases import Cases
        from workbench.judge.oracle import Oracle
        from workbench.problems.load import load_file

        if self._device:
            return
        progress("testing the problem")
        self.problem: Problem = self._overrides.apply(
            load_file(self._given) if isinstance(self._given, Path) else self._given
        )
        self.cases = Cases(self.problem, self.seed)
        self._overrides.check_heeded(self.cases.outline(self.problem.shapes[0]).inputs)
        gpu, uuid = self.target.gpu, self.target.uuid
        self.oracle = Oracle(self.problem, self.cases, seed=self.seed, device="cuda" if uuid else "cpu", lock=self.lock)
        with self.lock:
            self.warnings = soundness.examine(self.oracle)
        self._device = MeasuredTimer(self.server, self.oracle, gpu, uuid) if uuid else EstimatedTimer(self.cases, gpu)

    def processes(self, source: str, gpu: "Gpu | None" = None) -> "CandidateProcesses":
        from workbench.harness.candidate_processes import CandidateProcesses
        from workbench.harness.child_process import TimeLimit

        caches.cut_back()
        time_limit = TimeLimit(self.timeout_s, self.lock.waited_s)
        cold, backward = self.problem.cache == "cold", self.problem.backward
        gpu, task = gpu or self.target.gpu, self.problem.task.recipe if self.problem.task else None
        return CandidateProcesses(
            self.server, source, gpu, cold=cold, time_limit=time_limit, backward=backward, task=task
        )

    @property
    def device(self) -> "Timer":
        assert self._device is not None, "prepare() comes first"
        return self._device
