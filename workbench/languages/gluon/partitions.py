"""Runs the partitions of a warp-specialised program as threads, one at a time, each until it has to wait."""

import contextvars
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from workbench.languages.faults import DeviceFault
from workbench.languages.gluon.mbarrier import Mbarrier
from workbench.languages.gluon.ordering import Action, Actor, VectorClock
from workbench.languages.triton.ir import Op


@dataclass
class BarrierWait:
    op: Op
    barrier: Mbarrier
    parity: int
    phases: int
    """The number of the barrier's phases that must have ended."""

    def __str__(self) -> str:
        return f"parity {self.parity} of {self.barrier.name}"


class Partition:
    """A group of warps. The compiler puts barriers between their own accesses, so they count as one thread."""

    def __init__(self, number: int, warps: int) -> None:
        self.name, self.warps = f"worker partition {number - 1}" if number else "the default partition", warps
        self.threads = Actor("threads", self.name, 1, fenced=Actor("fence", self.name))
        self.products, self.stores = Actor("wgmma", self.name), Actor("TMA store", self.name)
        self.copies = Actor("cp.async", self.name)
        self.copy_groups: list[int] = []
        """The number of cp.async copies that had been issued at each commit."""
        self.last_store: Action | None = None
        self.clock = VectorClock({self.threads: 1})
        self.waiting: BarrierWait | None = None
        self.last_wait: BarrierWait | None = None
        self.turn = threading.Semaphore(0)

    def act(self, op: Op) -> Action:
        return Action(self.threads, self.threads.time, op)

    def issue(self, actor: Actor, op: Op) -> Action:
        actor.time += 1
        return Action(actor, actor.time, op)

    def tick(self) -> None:
        """Sets what follows apart from what others may just have learned of."""
        self.threads.time = self.clock[self.threads] = self.threads.time + 1

    @property
    def can_run(self) -> bool:
        return self.waiting is None or self.waiting.barrier.ended >= self.waiting.phases


class _Cancelled(Exception):
    """Ends a partition's thread after another's failure."""


class Partitions:
    def __init__(self, warps: int) -> None:
        self.all = [Partition(0, warps)]
        self.current = self.all[0]
        self._live = [self.current]
        self._failure: BaseException | None = None

    def run_together(self, bodies: Sequence[Callable[[], Any]], warps: Sequence[int]) -> Any:
        """Runs the first body as the default partition and the others as workers. Returns the first one's result."""
        default, workers = self.all[0], []
        self.all += [Partition(number, 0) for number in range(len(self.all), len(bodies))]
        self._live = self.all[: len(bodies)]
        for worker, body, count in zip(self._live[1:], bodies[1:], warps, strict=True):
            worker.warps = count
            worker.clock.join(default.clock)
            workers.append(threading.Thread(target=contextvars.copy_context().run, args=(self._work, worker, body)))
            workers[-1].start()
        default.tick()
        try:
            result = bodies[0]()
            self._live.remove(default)
            if self._live:
                self._switch(default)
        except BaseException as error:
            self._failure = self._failure or error
            for worker in self.all[1:]:
                worker.turn.release()
        for thread in workers:
            thread.join()
        if self._failure:
            raise self._failure
        for worker in self.all[1:]:
            default.clock.join(worker.clock)
            worker.tick()
        self._live = [default]
        return result

    def wait(self, wait: BarrierWait) -> None:
        own = self.current
        own.waiting = wait
        if not own.can_run:
            self._switch(own)
        own.waiting, own.last_wait = None, wait

    def _work(self, worker: Partition, body: Callable[[], Any]) -> None:
        try:
            self._sleep(worker)
            body()
            self._live.remove(worker)
            self._next().turn.release()
        except _Cancelled:
            pass
        except BaseException as error:
            self._failure = error
            self.all[0].turn.release()

    def _switch(self, own: Partition) -> None:
        self._next().turn.release()
        self._sleep(own)

    def _sleep(self, own: Partition) -> None:
        own.turn.acquire()
        if self._failure:
            raise _Cancelled
        self.current = own

    def _next(self) -> Partition:
        if not self._live:
            return self.all[0]
        if found := next((each for each in self._live if each.can_run), None):
            return found
        waits = [(each.name, each.waiting) for each in self._live if each.waiting]
        listed = (
            f"{name if len(self.all) > 1 else 'the program'} waits at line {wait.op.line} for {wait}, which "
            f"{wait.barrier.lacks()}"
            for name, wait in waits
        )
        fault = DeviceFault(f"a deadlock: {'; '.join(listed)}. Nothing is left that could signal a barrier.")
        fault.line = waits[0][1].op.line
        raise fault
