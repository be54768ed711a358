"""The worker processes of one candidate, and the questions that can be put to them."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Literal, TypeVar

from workbench.hardware.gpus import Gpu
from workbench.harness.child_process import Child, TimeLimit
from workbench.harness.fork_server import ForkServer
from workbench.harness.replies import Done, Loaded
from workbench.problems.kernelbench.task import Recipe

ChildKind = Literal["interpreter", "inspector", "gpu"]
Result = TypeVar("Result")
LANES = min(int(os.environ.get("WORKBENCH_LANES", 8)), len(os.sched_getaffinity(0)))
"""Ray gives a station a number of cores, and not which."""


class CandidateProcesses:
    def __init__(
        self,
        server: ForkServer,
        source: str,
        gpu: Gpu,
        *,
        cold: bool,
        time_limit: TimeLimit,
        backward: bool = False,
        task: Recipe | None = None,
    ) -> None:
        self.source, self.time_limit = source, time_limit
        self._server = server
        self._settings = {"gpu": gpu.model_dump(), "cold": cold}
        self._load = {"do": "load", "source": source, "backward": backward, "task": task and task.model_dump()}
        self._idle: dict[ChildKind, list[Child]] = defaultdict(list)
        self.loaded = Loaded(space={}, defaults={}, winners=[])

    def __enter__(self) -> "CandidateProcesses":
        return self

    def __exit__(self, *_: object) -> None:
        for children in self._idle.values():
            while children:
                children.pop().close()

    def opening(self, kind: ChildKind) -> list[dict[str, Any]]:
        """The requests that turn a new process into a worker with the candidate loaded."""
        return [{"do": "become", "kind": kind, **self._settings}, self._load]

    def start(self, kind: ChildKind) -> Child:
        child = Child(self._server, self.time_limit)
        become, load = self.opening(kind)
        try:
            child.ask(Done, become)
            self.loaded = child.ask(Loaded, load, timeout_s=self.timeout_s(kind))[0]
        except BaseException:
            child.close()
            raise
        return child

    @contextlib.contextmanager
    def borrow(self, kind: ChildKind) -> Iterator[Child]:
        """An idle worker, or a new one. One that has died is not kept."""
        try:
            child = self._idle[kind].pop()
        except IndexError:
            child = self.start(kind)
        try:
            yield child
        finally:
            if child.alive:
                self._idle[kind].append(child)

    def timeout_s(self, kind: ChildKind) -> float:
        """How long one request may take, so that a hang does not cost the whole limit. Compiling is given longer."""
        return max(20.0, self.time_limit.limit_s / (10 if kind == "interpreter" else 3))

    @contextlib.contextmanager
    def side_by_side(self, tasks: Sequence[Callable[[], Result]]) -> Iterator[list[Future[Result]]]:
        """Runs tasks on all cores. Those still running at the end of the block are cancelled."""
        pool = ThreadPoolExecutor(LANES)
        try:
            yield [pool.submit(task) for task in tasks]
        finally:
            self.time_limit.cancelled = True
            pool.shutdown(cancel_futures=True)
            self.time_limit.cancelled = False
