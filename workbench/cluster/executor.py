"""Turns --jobs and --ray into an Executor."""

from contextlib import AbstractContextManager, closing
from typing import TYPE_CHECKING

from workbench.cluster.launcher import LocalLauncher
from workbench.cluster.pool import Pool
from workbench.cluster.ray_launcher import RayLauncher
from workbench.evaluation.jobs import Executor
from workbench.evaluation.local_executor import LocalExecutor
from workbench.hardware import gpus
from workbench.harness.fork_server import ForkServer
from workbench.records import Progress

if TYPE_CHECKING:
    from workbench.evaluation.inductor_start import Inductor


def open_executor(
    gpu: str | None,
    jobs: int,
    ray: str | None,
    announce: Progress,
    progress: Progress,
    server: ForkServer | None = None,
    inductor: "Inductor | None" = None,
) -> AbstractContextManager[Executor]:
    """Returns the executor to use. `server` and `inductor` are used only if it runs in this process."""
    if gpu:
        gpus.named(gpu)  # A wrong name is refused before anything starts.
    if jobs == 1 and ray is None:
        return LocalExecutor.opened(gpu, server, inductor)
    progress("starting the workers")
    return closing(Pool(LocalLauncher(gpu, jobs) if ray is None else RayLauncher(gpu, ray), jobs, announce, progress))
