"""Runs a candidate in a fresh process under one of NVIDIA's tools, which cannot attach to a worker."""

import os
import signal
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from workbench.workers import wire
from workbench.workers.crew import Crew
from workbench.workers.forks import SERVER_COMMAND, worker_environment

PATIENCE_S = 120


@dataclass(frozen=True)
class Finished:
    succeeded: bool
    """Whether the tool exited well, and the candidate's process answered every request."""
    output: str


def run_under(
    tool: list[str],
    crew: Crew,
    requests: Sequence[tuple[wire.Message, list[Any]]],
    folder: Path,
    environment: dict[str, str],
) -> Finished:
    become, load = crew.opening("gpu")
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
        status = process.wait(PATIENCE_S)
    except subprocess.TimeoutExpired:
        return Finished(False, f"it did not finish in {PATIENCE_S} s")
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    with output.open(errors="replace") as file:
        return Finished(status == 0 and replies.exists(), file.read(2**20).strip() or f"exit status {status}")
