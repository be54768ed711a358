"""Turns --jobs and --ray into something that does jobs."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from workbench.cluster.messages import Answer, Job, Site
from workbench.cluster.places import ThisMachine
from workbench.cluster.pool import Pool
from workbench.cluster.ray_places import OnRay
from workbench.cluster.station import Station
from workbench.hardware import gpus
from workbench.records import Progress
from workbench.workers.forks import ForkServer

if TYPE_CHECKING:
    from workbench.evaluation.inductor_start import Inductor


class Stations(Protocol):
    site: Site

    def start(self, job: Job, progress: Progress) -> Callable[[], Answer]:
        """The result waits for the job's answer, or raises UserError."""

    def close(self) -> None: ...


def open_stations(
    gpu: str | None,
    jobs: int,
    ray: str | None,
    announce: Progress,
    progress: Progress,
    server: ForkServer | None = None,
    inductor: "Inductor | None" = None,
) -> Stations:
    """`server` and `inductor` are for a station in this process."""
    if gpu:
        gpus.named(gpu)  # A wrong name is refused before anything starts.
    if jobs == 1 and ray is None:
        return Station(gpu, server=server, inductor=inductor)
    progress("starting the workers")
    return Pool(ThisMachine(gpu, jobs) if ray is None else OnRay(gpu, ray), jobs, announce, progress)
