"""Runs a candidate under NVIDIA's compute-sanitizer, which sees the stray reads that guard bands cannot."""

import os
import re
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

from workbench.judge.oracle import Answer, Oracle
from workbench.languages.schedule import Schedule
from workbench.records import Config
from workbench.text import one_line
from workbench.workers import wire
from workbench.workers.crew import Crew
from workbench.workers.forks import SERVER_COMMAND, worker_environment
from workbench.workers.worker import Failed

PATIENCE_S = 120


def find() -> str | None:
    return shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path="/usr/local/cuda/bin")


def sanitize(crew: Crew, oracle: Oracle, configs: list[Config]) -> str | None:
    """Raises Failed on a bad access. Gives a warning if the tool is missing or does not work here."""
    tool = find()
    if tool is None:
        return "compute-sanitizer is not installed, so the new best was not run under it."
    become, load = crew.opening("gpu")
    requests = [wire.encode(become | {"guard_bands": False}), wire.encode(load)]
    for config in configs:
        for case in {case.sizes: case for case in reversed(oracle.cases.small)}.values():
            if isinstance(answer := oracle.answer(case), Answer):
                call = {"do": "call", "config": config, "schedule": Schedule().model_dump(), "mutates": oracle.mutates}
                requests.append(wire.encode(call, answer.inputs))
    with tempfile.TemporaryDirectory(prefix="workbench-") as name:
        asked, replies, log = (Path(name) / file for file in ("requests", "replies", "log"))
        with asked.open("wb") as file:
            file.writelines(part for request in requests for part in request)
        command = [
            tool,
            "--tool",
            "memcheck",
            "--report-api-errors",
            "no",
            "--print-limit",
            "1",
            "--log-file",
            str(log),
        ]
        # Without the caching allocator each tensor is an allocation of its own, whose ends the tool knows.
        environment = worker_environment() | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
        process = subprocess.Popen(
            [*command, *SERVER_COMMAND, "--once", asked, replies],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        try:
            process.wait(PATIENCE_S)
        except subprocess.TimeoutExpired:
            return f"compute-sanitizer did not finish in {PATIENCE_S} s, so the new best was not checked by it."
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        report = log.read_text(errors="replace") if log.exists() else ""
        ran = replies.exists() and replies.stat().st_size > 0 and process.returncode == 0
    if found := re.search(r"(Invalid __\w+__ .*)\n=+\s+at (.*)", report):
        raise Failed("wrong", f"compute-sanitizer found an access out of bounds: {found[1]}, at {found[2]}")
    if ran and "ERROR SUMMARY: 0 errors" in report:
        return None
    said = (
        one_line(report.replace("=========", "").replace("COMPUTE-SANITIZER", ""))
        or f"exit status {process.returncode}"
    )
    return f"compute-sanitizer does not work here, so the new best was not checked by it: {said}"
