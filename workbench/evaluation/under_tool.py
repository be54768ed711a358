"""Runs a candidate in a fresh process under ncu or compute-sanitizer, which cannot attach to a forked child process."""

import contextlib
import hashlib
import subprocess
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from workbench import caches
from workbench.harness import wire
from workbench.harness.candidate_processes import CandidateProcesses
from workbench.harness.fork_server import SERVER_COMMAND, child_environment
from workbench.harness.requests import Request
from workbench.processes import run

TIMEOUT_S = 120
REST_S = 3600
"""Seconds for which a tool that has hung is skipped. A file records the hang, since each `submit` is a new process."""


@dataclass(frozen=True)
class ToolResult:
    succeeded: bool
    """Whether the tool exited with status 0, and the candidate's process answered every request."""
    output: str
    hung: str = ""
    """A message that the tool hung, now or in the last REST_S seconds. It is empty otherwise."""


def run_under(
    tool: list[str],
    processes: CandidateProcesses,
    requests: Sequence[tuple[Request, list[Any]]],
    folder: Path,
    environment: dict[str, str],
) -> ToolResult:
    stamp = caches.root() / f"hung-{hashlib.sha256(tool[0].encode()).hexdigest()[:12]}"
    hung = (
        f"{Path(tool[0]).name} did not finish in {TIMEOUT_S} s, and is left alone for an hour. To try it again now, "
        f"delete {stamp.name} in the workbench's cache folder."
    )
    with contextlib.suppress(OSError):
        if 0 <= time.time() - stamp.stat().st_mtime < REST_S:
            return ToolResult(False, "", hung)
    become, asked, replies = (
        processes.become.model_copy(update={"guard_bands": False}),
        folder / "requests",
        folder / "replies",
    )
    with asked.open("wb") as file:
        opening: list[tuple[Request, list[Any]]] = [(become, []), (processes.load, [])]
        for request, values in [*opening, *requests]:
            file.writelines(wire.encode(request.message, values))
    command = [*tool, *SERVER_COMMAND, "--once", asked, replies]
    done = run(command, TIMEOUT_S, env=child_environment() | environment, stderr=subprocess.STDOUT)
    printed = done.stdout[: 2**20].strip()
    if done.status is None:
        with contextlib.suppress(OSError):
            stamp.touch()
        return ToolResult(False, printed, hung)
    return ToolResult(done.status == 0 and replies.exists(), printed or f"exit status {done.status}")
