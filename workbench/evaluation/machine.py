"""Where evaluations run: a fork server, the target GPU, and that GPU's lock."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from workbench import caches
from workbench.hardware.detect import Target
from workbench.hardware.gpus import Gpu
from workbench.harness.fork_server import ForkServer
from workbench.harness.gpu_lock import GpuLock

if TYPE_CHECKING:
    from workbench.harness.candidate_processes import CandidateProcesses
    from workbench.problems.problem import Problem


@dataclass(frozen=True)
class Machine:
    server: ForkServer
    target: Target
    lock: GpuLock

    def processes(self, problem: "Problem", source: str, timeout_s: float, gpu: Gpu | None) -> "CandidateProcesses":
        """Returns the child processes for one candidate, which compile for `gpu` if it is not the target."""
        from workbench.harness.candidate_processes import CandidateProcesses  # These import PyTorch.
        from workbench.harness.child_process import TimeLimit
        from workbench.harness.requests import Become, Load

        caches.cut_back()
        is_present = gpu is None and self.target.uuid is not None
        become = Become(kind="gpu", gpu=gpu or self.target.gpu, gpu_is_present=is_present, cold=problem.cache == "cold")
        time_limit = TimeLimit(timeout_s, self.lock.waited_s)
        return CandidateProcesses(self.server, become, Load.of(source, problem), time_limit)
