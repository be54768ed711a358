"""Runs another program with a time limit, and leaves none of its processes running."""

import contextlib
import ctypes
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import IO, Any

import psutil

MAX_OUTPUT_BYTES = 2**29
_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class Finished:
    status: int | None
    """The exit status, or None if the program was stopped before it finished."""
    stdout: str
    stderr: str


def run(
    command: Sequence[Any],
    timeout_s: float,
    *,
    keep_going: Callable[[float, int], bool] = lambda seconds, printed_bytes: True,
    grace_s: float = 0.0,
    **options: Any,
) -> Finished:
    """Runs a program, which is killed if this process dies in any way. Raises OSError if it cannot start.

    `keep_going` is polled ten times a second. A program that is stopped gets SIGTERM, and SIGKILL after `grace_s`.
    `options` go to Popen, and output that they do not redirect is returned.
    """
    prctl, began = ctypes.CDLL(None).prctl, time.monotonic()
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        process = subprocess.Popen(
            command,
            **{"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err, **options},
            start_new_session=True,
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
        )
        # Linux kills only the program itself if this process is killed. The watchdog then kills the program's group.
        watching = ["/bin/sh", "-c", f"read _; kill -9 -{process.pid}"]
        watchdog = subprocess.Popen(watching, stdin=subprocess.PIPE, stdout=err, stderr=err, start_new_session=True)
        try:
            while True:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(0.1)
                seconds, printed_bytes = time.monotonic() - began, sum(os.fstat(f.fileno()).st_size for f in (out, err))
                status = process.returncode if (is_wanted := keep_going(seconds, printed_bytes)) else None
                if status is not None or not is_wanted or seconds > timeout_s:
                    break
        finally:
            with watchdog:
                _kill(process, grace_s)
                watchdog.kill()
        return Finished(status, _text(out), _text(err))


def _kill(process: subprocess.Popen, grace_s: float) -> None:
    """Kills the process, its process group, and any descendants that have left the group."""
    family = []
    if process.returncode is None:
        with contextlib.suppress(psutil.Error, subprocess.TimeoutExpired):
            family = psutil.Process(process.pid).children(recursive=True)
            process.terminate()
            process.wait(grace_s)
    for member in family:
        with contextlib.suppress(psutil.Error):
            member.kill()
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _text(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read(MAX_OUTPUT_BYTES).decode("utf-8-sig", errors="replace")
