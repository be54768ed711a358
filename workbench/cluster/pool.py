"""Hands jobs to several workers. A lost worker's job is retried, and a worker on a faulty machine is set aside."""

import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TypeVar

from workbench.cluster.connection import Connection, ConnectionLost
from workbench.cluster.launcher import Launcher
from workbench.cluster.messages import WorkerMessage
from workbench.errors import DeviceError, UserError
from workbench.evaluation.jobs import BenchJob, CheckJob, InspectJob, Job, JobResult, OnTimed, WorkerInfo
from workbench.records import Evaluation, Progress
from workbench.runs import environment

Result = TypeVar("Result")
MAX_LOSSES = 3
"""The number of workers that may die or fail on one job before the job itself is taken to be the cause."""
MAX_STRIKES = 3
"""The number of workers in a row that may fail in one slot without doing a job before the slot is given up."""
PLACING_S = 1800
"""Seconds that a run waits while it has no worker at all."""
AFTER_A_REFUSAL_S = 60
USUAL_START_S = 30


@dataclass
class _Ticket:
    job: Job
    progress: Progress
    on_timed: OnTimed | None
    answer: Future[JobResult] = field(default_factory=Future)
    losses: int = 0
    faults: int = 0
    has_arrived: bool = False

    def hear(self, message: str) -> None:
        self.has_arrived = True
        if message:
            self.progress(message)


class Pool:
    def __init__(self, launcher: Launcher, slots: int, announce: Progress, progress: Progress) -> None:
        """Waits for the first worker, whose GPU and versions become the run's. The others join as they start."""
        self._launcher, self._announce, self._progress = launcher, announce, progress
        self._tickets: queue.Queue[_Ticket | None] = queue.Queue()
        self._guard, self._closed = threading.Lock(), False
        self._connections: list[Connection] = []
        self._ready: set[int] = set()
        self._trouble, self._timeout_s = "", PLACING_S
        self._info: Future[WorkerInfo] = Future()
        self._slots = [threading.Thread(target=self._keep_filled, args=(n,), daemon=True) for n in range(slots)]
        try:
            for slot in self._slots:
                slot.start()
            self.info = self._wait(self._info)
        except BaseException:
            self.close()
            raise

    def start(self, job: Job, progress: Progress, on_timed: OnTimed | None = None) -> Callable[[], JobResult]:
        """Queues a job, and returns a function that waits for its result. `progress` is called from another thread."""
        self._tickets.put(ticket := _Ticket(job, progress, on_timed))
        return lambda: self._wait(ticket.answer)

    def close(self) -> None:
        with self._guard:
            self._closed = True
        for _ in self._slots:
            self._tickets.put(None)
        for connection in self._connections:
            connection.hang_up()
        for connection in self._connections:
            connection.close()
        self._launcher.close()

    def _wait(self, future: Future[Result]) -> Result:
        had_one = time.monotonic()
        while True:
            try:
                return future.result(0.25)
            except TimeoutError:
                pass
            if not any(slot.is_alive() for slot in self._slots) and not future.done():
                raise DeviceError(self._trouble)
            if self._ready:
                had_one = time.monotonic()
            elif time.monotonic() - had_one > self._timeout_s:
                raise DeviceError(f"{self._trouble} No worker came free in {self._timeout_s} seconds.".strip())
            elif time.monotonic() - had_one > (1 if self._info.done() else USUAL_START_S):
                self._progress("waiting for a worker")

    def _keep_filled(self, slot: int) -> None:
        strikes, trouble = 0, ""
        while strikes < MAX_STRIKES:
            strikes, ticket = strikes + 1, None
            try:
                with self._guard:
                    if self._closed:
                        return
                    connection = self._launcher.open(slot, self._info.result() if self._info.done() else None)
                    self._connections.append(connection)
                self._admit(_hear(connection, self._progress).info)
                self._ready.add(slot)
                while ticket := self._tickets.get():
                    self._work(connection, ticket)
                    strikes = 0
                return
            except ConnectionLost as lost:
                if ticket:
                    strikes *= not ticket.has_arrived
                    trouble = f"A worker was lost ({lost}). Its job is done again."
                else:
                    trouble = f"A worker does not start: {lost}. Run `workbench doctor` on its machine."
            except DeviceError as error:
                with self._guard:
                    self._launcher.set_aside(slot)
                trouble = f"A worker is set aside. {error}"
            except (UserError, OSError) as error:
                strikes, trouble = MAX_STRIKES, f"{trouble} {error}".strip()
                self._timeout_s = min(self._timeout_s, AFTER_A_REFUSAL_S)
            except RuntimeError as bug:
                trouble = f"A worker does not start: {str(bug).strip().splitlines()[-1]}. Run `workbench doctor` there."
            finally:
                self._ready.discard(slot)
            if (
                trouble != self._trouble
                and self._info.done()
                and not self._closed
                and (strikes < MAX_STRIKES or self._ready)
            ):
                self._announce(trouble)
            self._trouble = trouble

    def _admit(self, info: WorkerInfo | None) -> None:
        assert info is not None
        if info.versions[environment.SOURCE] != environment.versions()[environment.SOURCE]:
            raise DeviceError("Its workbench is not the same as the one here. Install the same one on every machine.")
        with self._guard:
            if not self._info.done():
                self._info.set_result(info)
        ours, theirs = (
            {"evidence": each.target.evidence, "GPU": each.target.gpu.name, **each.versions}
            for each in (self._info.result(), info)
        )
        if odd := next((name for name in ours if ours[name] != theirs.get(name)), None):
            raise DeviceError(
                f"Its {odd} is {theirs.get(odd)}, and the run's is {ours[odd]}, so times would not compare."
            )

    def _work(self, connection: Connection, ticket: _Ticket) -> None:
        ticket.has_arrived = False
        connection.send(ticket.job.model_dump_json())
        try:
            ticket.answer.set_result(_hear(connection, ticket.hear, ticket.on_timed).answer or JobResult())
        except DeviceError as error:
            ticket.faults += 1
            if ticket.faults < MAX_LOSSES:
                self._tickets.put(ticket)
            else:  # The job may be what breaks the workers, so it must not reach the rest.
                ticket.answer.set_exception(DeviceError(f"{MAX_LOSSES} workers failed on one job. The last: {error}"))
            raise
        except ConnectionLost as lost:
            ticket.losses += ticket.has_arrived  # A worker may have died while it was idle.
            if ticket.losses < MAX_LOSSES:
                self._tickets.put(ticket)
            else:
                self._give_up(ticket, f"{MAX_LOSSES} workers in a row were lost on this job (the last: {lost})")
            raise
        except Exception as error:
            ticket.answer.set_exception(error)

    def _give_up(self, ticket: _Ticket, why: str) -> None:
        if isinstance(ticket.job, InspectJob | CheckJob | BenchJob):
            target = self.info.target
            failure = Evaluation(verdict="crash", reason=f"{why}.", evidence=target.evidence, gpu=target.gpu.name)
            ticket.answer.set_result(JobResult(evaluation=failure))
        else:
            ticket.answer.set_exception(UserError(f"{why}. See whether their machines run out of memory."))


def _hear(connection: Connection, progress: Progress, on_timed: OnTimed | None = None) -> WorkerMessage:
    while (message := _parsed(connection.receive())).progress is not None or message.timed:
        if message.progress is not None:
            progress(message.progress)
        elif message.timed and on_timed:
            on_timed(message.timed)
    if message.unfit:
        raise DeviceError(message.unfit)
    if message.refusal:
        raise UserError(message.refusal)
    if message.bug:
        raise RuntimeError(f"A worker failed:\n{message.bug}")
    return message


def _parsed(line: str) -> WorkerMessage:
    try:
        return WorkerMessage.model_validate_json(line)
    except ValueError:
        return WorkerMessage(unfit="Its answer cannot be read. Install the same workbench on every machine.")
