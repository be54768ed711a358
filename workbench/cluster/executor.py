"""Turns --jobs and --ray into something that does jobs."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from workbench.cluster.launcher import LocalLauncher
from workbench.cluster.messages import Job, JobResult, WorkerInfo
from workbench.cluster.pool import Pool
from workbench.cluster.ray_launcher import RayLauncher
from workbench.cluster.station import Station
from workbench.hardware import gpus
from workbench.harness.fork_server import ForkServer
from workbench.records import Progress

if TYPE_CHECKING:
    from workbench.evaluation.inductor_start import Inductor


class Executor(Protocol):
    info: WorkerInfo

    def start(self, job: Job, progress: Progress) -> Callable[[], JobResult]:
        """The result waits for the job's answer, or raises UserError."""

    def close(self) -> None: ...


def open_executor(
    gpu: str | None,
    jobs: int,
    ray: str | None,
    announce: Progress,
    progress: Progress,
    server: ForkServer | None = None,
    inductor: "Inductor | None" = None,
) -> Executor:
    """`server` and `inductor` are for a station in this process."""
    if gpu:
        gpus.named(gpu)  # A wrong name is refused before anything starts.
    if jobs == 1 and ray is None:
        return Station(gpu, server=server, inductor=inductor)
    progress("starting the workers")
    return Pool(LocalLauncher(gpu, jobs) if ray is None else RayLauncher(gpu, ray), jobs, announce, progress)
