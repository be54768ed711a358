"""The worker processes of one candidate, and the questions that can be put to them."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Literal, TypeVar

from workbench.hardware.gpus import Gpu
from workbench.problems.kernelbench.task import Recipe
from workbench.workers.forks import ForkServer
from workbench.workers.replies import Done, Loaded
from workbench.workers.worker import Clock, Worker

Kind = Literal["interpreter", "inspector", "gpu"]
Result = TypeVar("Result")
LANES = min(int(os.environ.get("WORKBENCH_LANES", 8)), len(os.sched_getaffinity(0)))
"""Ray gives a station a number of cores, and not which."""


class Crew:
    def __init__(
        self,
        server: ForkServer,
        source: str,
        gpu: Gpu,
        *,
        cold: bool,
        clock: Clock,
        backward: bool = False,
        task: Recipe | None = None,
    ) -> None:
        self.source, self.clock = source, clock
        self._server = server
        self._settings = {"gpu": gpu.model_dump(), "cold": cold}
        self._load = {"do": "load", "source": source, "backward": backward, "task": task and task.model_dump()}
        self._idle: dict[Kind, list[Worker]] = defaultdict(list)
        self.loaded = Loaded(space={}, defaults={}, winners=[])

    def __enter__(self) -> "Crew":
        return self

    def __exit__(self, *_: object) -> None:
        for workers in self._idle.values():
            while workers:
                workers.pop().close()

    def opening(self, kind: Kind) -> list[dict[str, Any]]:
        """The requests that turn a new process into a worker with the candidate loaded."""
        return [{"do": "become", "kind": kind, **self._settings}, self._load]

    def start(self, kind: Kind) -> Worker:
        worker = Worker(self._server, self.clock)
        become, load = self.opening(kind)
        try:
            worker.ask(Done, become)
            self.loaded = worker.ask(Loaded, load, patience_s=self.patience_s(kind))[0]
        except BaseException:
            worker.close()
            raise
        return worker

    @contextlib.contextmanager
    def borrow(self, kind: Kind) -> Iterator[Worker]:
        """An idle worker, or a new one. One that has died is not kept."""
        try:
            worker = self._idle[kind].pop()
        except IndexError:
            worker = self.start(kind)
        try:
            yield worker
        finally:
            if worker.alive:
                self._idle[kind].append(worker)

    def patience_s(self, kind: Kind) -> float:
        """How long one request may take, so that a hang does not cost the whole limit. Compiling is given longer."""
        return max(20.0, self.clock.limit_s / (10 if kind == "interpreter" else 3))

    @contextlib.contextmanager
    def side_by_side(self, tasks: Sequence[Callable[[], Result]]) -> Iterator[list[Future[Result]]]:
        """Runs tasks on all cores. Those still running at the end of the block are cancelled."""
        pool = ThreadPoolExecutor(LANES)
        try:
            yield [pool.submit(task) for task in tasks]
        finally:
            self.clock.cancelled = True
            pool.shutdown(cancel_futures=True)
            self.clock.cancelled = False
