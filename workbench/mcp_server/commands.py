"""Runs the commands behind the MCP tools in subprocesses, which cancelling a call ends. Each problem keeps one warm."""

import asyncio
import contextlib
import itertools
import json
import os
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

from mcp.server.mcpserver import Context
from mcp.server.mcpserver.exceptions import ToolError

from workbench import scratch

HEARTBEAT_S = 5
MOST_WARM, IDLE_S = 3, 900
"""The most warm processes that are kept, and their idle time limit in seconds. Each holds host and GPU memory."""

_locks: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
_idle: dict[str, tuple[asyncio.subprocess.Process, asyncio.TimerHandle]] = {}


async def run(context: Context, words: list[str], problem: str | None) -> tuple[int, bytes, str]:
    """Returns the exit status, the output and the last message. Commands on one `problem` take turns."""
    if any("\0" in word for word in words):
        raise ToolError("An argument holds a NUL character. Use plain text.")
    with scratch.Folder() as folder:
        answer, messages = Path(folder, "answer"), Path(folder, "messages")
        messages.touch()
        task = asyncio.ensure_future(
            _in_turn(problem, json.dumps([words, str(Path.cwd()), str(answer), str(messages)]))
        )
        try:
            await _report_progress(context, task, messages)
        finally:
            task.cancel()
        return task.result(), answer.read_bytes() if answer.exists() else b"", _last_line(messages)


async def _in_turn(problem: str | None, line: str) -> Any:
    async with _locks[problem] if problem else contextlib.nullcontext():
        process = _take(problem) if problem in _idle else None
        if process is None or process.returncode is not None:
            command, pipe = (sys.executable, "-P", "-m", "workbench.cli.warm"), asyncio.subprocess.PIPE
            process = await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe)
        assert process.stdin and process.stdout
        status = None
        try:
            process.stdin.write(line.encode() + b"\n")
            status = json.loads(await process.stdout.readline() or "null")
        finally:
            if problem and status not in (None, 2):  # After an error, the process may hold a broken CUDA context.
                _idle[problem] = process, asyncio.get_running_loop().call_later(IDLE_S, _end, problem)
            elif process.returncode is None:
                process.stdin.close()
                process.terminate()
        for oldest in list(_idle)[:-MOST_WARM]:
            _end(oldest)
        return status


def _take(problem: Any) -> asyncio.subprocess.Process:
    process, timer = _idle.pop(problem)
    timer.cancel()
    return process


def _end(problem: str) -> None:
    if stdin := _take(problem).stdin:
        stdin.close()


async def _report_progress(context: Context, task: asyncio.Future, messages: Path) -> None:
    """Sends each new message, and the last one again now and then, so that the client knows that the call is alive."""
    latest = ""
    for tick in itertools.count(1):
        if (await asyncio.wait([task], timeout=0.25))[0]:
            return
        message = _last_line(messages).removeprefix("... ")
        if message != latest or tick % (4 * HEARTBEAT_S) == 0:
            latest = message
            await context.report_progress(tick / 4, message=message or "starting")


def _last_line(messages: Path) -> str:
    with messages.open("rb") as file:
        file.seek(max(0, os.fstat(file.fileno()).st_size - 2000))
        return file.read().decode(errors="replace").strip().rpartition("\n")[2]
