"""The judge's handle on one child process. Whatever the process does, the worst outcome is one failed request."""

import contextlib
import os
import re
import select
import signal
import socket
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import psutil

from workbench.errors import OUT_OF_MEMORY
from workbench.harness import wire
from workbench.harness.fork_server import ForkServer
from workbench.harness.requests import Reply, Request
from workbench.records import Failure, Shape, Verdict
from workbench.text import publishable, shorten

MAX_OUTPUT_BYTES = 2**25
MIN_MEMORY_BYTES, MAX_MEMORY_BYTES = 4 * 2**30, 8 * 2**30
"""The bounds on a child's memory limit, which is a third of the machine's. Some VMs report little until it is used."""
POLL_S = 0.1
VMSTAT = Path("/proc/vmstat")


class Failed(Exception):
    """Carries a candidate's failure up to the code that turns it into a verdict."""

    def __init__(self, verdict: Verdict, reason: str) -> None:
        super().__init__(reason)
        self.failure = Failure(verdict=verdict, reason=shorten(publishable(reason), 4000))

    def within(self, context: str) -> "Failed":
        return Failed(self.failure.verdict, f"{context}: {self.failure.reason}")


def _kills_for_memory() -> int:
    """Returns how many processes Linux has killed for want of memory, on the machine or within a container's limit."""
    with contextlib.suppress(OSError):
        return sum(map(int, re.findall(r"^oom_kill (\d+)", VMSTAT.read_text(), re.MULTILINE)))
    return 0


class TimeLimit:
    """One candidate's time limit, shared by all its child processes. It pauses while they wait for the GPU lock."""

    def __init__(self, limit_s: float, waited_s: Callable[[], float] = lambda: 0.0) -> None:
        self.limit_s, self._waited_s = limit_s, waited_s
        self._started = self._now()
        self.cancelled = False
        self.was_killed = False
        """Whether a child process was killed from outside, for example by the out-of-memory killer."""

    def _now(self) -> float:
        return time.monotonic() - self._waited_s()

    @property
    def left_s(self) -> float:
        return self.limit_s - (self._now() - self._started)


class Child:
    def __init__(self, server: ForkServer, time_limit: TimeLimit) -> None:
        self._server, self.time_limit = server, time_limit
        self._channel, theirs = socket.socketpair()
        self._output, their_output = os.pipe()
        with theirs, os.fdopen(their_output, "wb"):
            self.pid = server.fork(theirs.fileno(), their_output)
        self._channel.setblocking(False)
        os.set_blocking(self._output, False)
        self._tail, self._printed, self._sent_bytes = b"", 0, 0
        self._timeout_s = self._asked = self._next_look = 0.0
        self._share_bytes = min(MAX_MEMORY_BYTES, max(MIN_MEMORY_BYTES, psutil.virtual_memory().total // 3))
        self._results = wire.SharedMemory.create()
        self._earlier_kills = _kills_for_memory()
        self.alive = True
        self.staged: Shape | None = None
        """The shape whose inputs the child holds on the GPU for timing."""

    def __enter__(self) -> "Child":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> int | None:
        if not self.alive:
            return None
        self.alive = False
        status = self._server.kill(self.pid)
        self._drain()
        self._channel.close()
        os.close(self._output)
        self._results = None
        return status

    def ask(
        self, request: Request[Reply], values: Sequence[Any] = (), *, timeout_s: float = float("inf")
    ) -> tuple[Reply, list[Any]]:
        """Returns the reply and its tensors, which are valid only until the next request. Raises Failed.

        After a crash or a timeout the child is dead, because its GPU context may be broken.
        """
        self._timeout_s, self._asked, self._tail = timeout_s, time.monotonic(), b""
        sizes = [each.untyped_storage().nbytes() for each in values if not getattr(each, "is_meta", True)]
        self._sent_bytes = max([self._sent_bytes, *sizes])
        try:
            for part in wire.encode(request.message | {"results": self._results and self._results.path}, values):
                self._send(memoryview(part))
            message, returned = wire.decode(self._receive, self._memory_limit, lambda _: self._results)
            if "failure" not in message:
                return request.reply_type.model_validate(message), returned
            failure = Failure.model_validate(message["failure"])
        except (EOFError, ConnectionError):
            raise self._death() from None
        except ValueError:
            self.close()
            raise Failed("rejected", "the candidate wrote to the channel between its process and the judge") from None
        if failure.verdict == "pass":
            failure = Failure(verdict="rejected", reason="the candidate's process sent a verdict of its own")
        self._drain()
        if failure.verdict in ("crash", "rejected"):
            self.close()
        # The compiler's later passes print their errors instead of raising them.
        printed = [line for line in self._tail.decode(errors="replace").splitlines() if ": error: " in line]
        raise Failed(failure.verdict, "\n".join([failure.reason, *printed[:3]]))

    @property
    def _memory_limit(self) -> int:
        return self._share_bytes + 4 * self._sent_bytes

    def _send(self, data: memoryview) -> None:
        while len(data):
            try:
                data = data[self._channel.send(data) :]
            except BlockingIOError:
                self._wait(select.POLLOUT)

    def _receive(self, room: memoryview) -> None:
        while len(room):
            try:
                count = self._channel.recv_into(room)
            except BlockingIOError:
                self._wait(select.POLLIN)
                continue
            if not count:
                raise EOFError
            room = room[count:]

    def _wait(self, event: int) -> None:
        poller = select.poll()
        poller.register(self._channel, event)
        poller.register(self._output, select.POLLIN)
        poller.poll(POLL_S * 1000)
        self._drain()
        if failed := self._limit_passed():
            self.close()
            raise failed

    def _limit_passed(self) -> Failed | None:
        now = time.monotonic()
        if self.time_limit.cancelled:
            return Failed("timeout", "the evaluation was cancelled")
        if self.time_limit.left_s < 0:
            limit = f"{self.time_limit.limit_s:g} s"
            return Failed("timeout", f"not finished after {limit}. Look for an endless loop, or raise --timeout.")
        if now - self._asked > self._timeout_s:
            limit = f"{self._timeout_s:g} s"
            return Failed(
                "timeout", f"one call did not return in {limit}. Look for an endless loop, or raise --timeout."
            )
        if self._printed > MAX_OUTPUT_BYTES:
            return Failed("crash", f"the candidate printed over {MAX_OUTPUT_BYTES >> 20} MiB and was stopped")
        if now > max(self._next_look, self._asked + POLL_S):
            self._next_look = now + POLL_S
            if self._memory_bytes() > self._memory_limit:
                return Failed(
                    "crash", f"the candidate took over {self._memory_limit / 2**30:.1f} GiB of memory and was stopped"
                )
        return None

    def _memory_bytes(self) -> int:
        total = 0
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(self.pid)
            if process.status() == psutil.STATUS_ZOMBIE:  # A process that it started may keep the channel open.
                raise EOFError
            for each in (process, *process.children(recursive=True)):
                memory = each.memory_info()
                total += memory.rss - memory.shared
        return total

    def _drain(self) -> None:
        with contextlib.suppress(BlockingIOError):
            data = os.read(self._output, 2**20)
            self._printed += len(data)
            self._tail = (self._tail + data)[-(2**16) :]

    def _death(self) -> Failed:
        status = self.close()
        printed = shorten(self._tail.decode(errors="replace").strip(), 1500)
        output = f"\nIts last output:\n{printed}" if printed else ""
        if status is not None and status >= 0:
            return Failed("crash", f"the process exited with status {status} instead of returning a result.{output}")
        self.time_limit.was_killed |= (was_killed := status in (None, -signal.SIGKILL))
        if was_killed and _kills_for_memory() > self._earlier_kills:
            return Failed("error", OUT_OF_MEMORY)
        cause = signal.strsignal(-status) if status else "its parent died"
        return Failed("crash", f"the process died ({cause}).{output}")
