"""Runs a candidate in a fresh process under one of NVIDIA's tools, which cannot attach to a worker."""

import contextlib
import hashlib
import os
import signal
import subprocess
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from workbench import caches
from workbench.harness import wire
from workbench.harness.candidate_processes import CandidateProcesses
from workbench.harness.fork_server import SERVER_COMMAND, worker_environment

TIMEOUT_S = 120
REST_S = 3600
"""How long a tool that has hung is left alone. A file remembers it, because each `submit` is a new process."""


@dataclass(frozen=True)
class Finished:
    succeeded: bool
    """Whether the tool exited well, and the candidate's process answered every request."""
    output: str
    hung: str = ""
    """Says that the tool hung, now or a short while ago."""


def run_under(
    tool: list[str],
    processes: CandidateProcesses,
    requests: Sequence[tuple[wire.Message, list[Any]]],
    folder: Path,
    environment: dict[str, str],
) -> Finished:
    stamp = caches.root() / f"hung-{hashlib.sha256(tool[0].encode()).hexdigest()[:12]}"
    hung = (
        f"{Path(tool[0]).name} did not finish in {TIMEOUT_S} s, and is left alone for an hour. To try it again now, "
        f"delete {stamp.name} in the workbench's cache folder."
    )
    with contextlib.suppress(OSError):
        if 0 <= time.time() - stamp.stat().st_mtime < REST_S:
            return Finished(False, "", hung)
    become, load = processes.opening("gpu")
    asked, replies, output = (folder / name for name in ("requests", "replies", "output"))
    with asked.open("wb") as file:
        for request, values in [(become | {"guard_bands": False}, []), (load, []), *requests]:
            file.writelines(wire.encode(request, values))
    with output.open("wb") as file:
        process = subprocess.Popen(
            [*tool, *SERVER_COMMAND, "--once", asked, replies],
            env=worker_environment() | environment,
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            start_new_session=True,
        )
    try:
        status = process.wait(TIMEOUT_S)
    except subprocess.TimeoutExpired:
        status = None
        with contextlib.suppress(OSError):
            stamp.touch()
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    with output.open(errors="replace") as file:
        printed = file.read(2**20).strip()
    if status is None:
        return Finished(False, printed, hung)
    return Finished(status == 0 and replies.exists(), printed or f"exit status {status}")
