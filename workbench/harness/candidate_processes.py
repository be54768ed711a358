"""The child processes of one candidate, which share its time limit."""

import contextlib
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from workbench.harness.child_process import Child, Failed, TimeLimit
from workbench.harness.fork_server import ForkServer
from workbench.harness.replies import Autotuned, Loaded
from workbench.harness.requests import Become, ChildKind, ListAutotuned, Load

LANES = min(int(os.environ.get("WORKBENCH_LANES", 8)), len(os.sched_getaffinity(0)))
"""The number of child processes that work at once. Ray tells a worker how many cores it has, but not which ones."""


class CandidateProcesses:
    def __init__(self, server: ForkServer, become: Become, load: Load, time_limit: TimeLimit) -> None:
        """Each new child is sent `become`, with `kind` replaced by the one that is asked for, and then `load`."""
        self.become, self.load, self.time_limit = become, load, time_limit
        self._server, self._lock = server, threading.Lock()
        self._idle: dict[ChildKind, list[Child]] = defaultdict(list)
        self.loaded = Loaded(space={}, defaults={}, winners=[])
        self.autotuned = Autotuned()
        """The configs of the autotuners that have been launched. One that is only imported costs nothing."""

    def __enter__(self) -> "CandidateProcesses":
        return self

    def __exit__(self, *_: object) -> None:
        for children in self._idle.values():
            while children:
                children.pop().close()

    def start(self, kind: ChildKind) -> Child:
        child = Child(self._server, self.time_limit)
        try:
            child.ask(self.become.model_copy(update={"kind": kind}))
            self.loaded = child.ask(self.load, timeout_s=self.timeout_s(kind))[0]
        except BaseException:
            child.close()
            raise
        return child

    @contextlib.contextmanager
    def borrow(self, kind: ChildKind) -> Iterator[Child]:
        """Yields an idle child or a new one, and keeps it for reuse unless it has died."""
        try:
            child = self._idle[kind].pop()
        except IndexError:
            child = self.start(kind)
        try:
            yield child
        finally:
            with contextlib.suppress(Failed):
                if child.alive and (seen := child.ask(ListAutotuned(), timeout_s=self.timeout_s(kind))[0]).configs > 1:
                    with self._lock:
                        distinct = sorted({*seen.distinct, *self.autotuned.distinct})
                        self.autotuned = Autotuned(configs=max(seen.configs, self.autotuned.configs), distinct=distinct)
            if child.alive:
                self._idle[kind].append(child)

    def timeout_s(self, kind: ChildKind) -> float:
        """Returns how long one request may take, so that a hang does not use up the candidate's whole time limit."""
        return max(20.0, self.time_limit.limit_s / (10 if kind == "interpreter" else 3))

    @contextlib.contextmanager
    def side_by_side(self) -> Iterator[Callable[..., Future]]:
        """Yields a function that starts a task on the next free core. Leaving the block cancels unfinished tasks."""
        pool = ThreadPoolExecutor(LANES)
        try:
            yield pool.submit
        finally:
            self.time_limit.cancelled = True
            pool.shutdown(cancel_futures=True)
            self.time_limit.cancelled = False
