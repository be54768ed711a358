"""Runs a candidate under NVIDIA's compute-sanitizer, which sees the stray reads that guard bands cannot."""

import re
import tempfile
from pathlib import Path

from workbench.evaluation.under_tool import run_under
from workbench.judge.oracle import Answer, Oracle
from workbench.languages.schedule import Schedule
from workbench.profiling import toolkit
from workbench.records import Config
from workbench.text import one_line, publishable
from workbench.workers.crew import Crew
from workbench.workers.worker import Failed


def sanitize(crew: Crew, oracle: Oracle, configs: list[Config]) -> str | None:
    """Raises Failed on a bad access. Gives a warning if the tool is missing or does not work here."""
    tool = toolkit.find("compute-sanitizer")
    if tool is None:
        return "compute-sanitizer is not installed, so the new best was not run under it."
    call = {"do": "call", "schedule": Schedule().model_dump(), "mutates": oracle.mutates}
    answers = [answer for answer in map(oracle.answer, oracle.cases.one_per_shape) if isinstance(answer, Answer)]
    requests = [(call | {"config": config}, answer.inputs) for config in configs for answer in answers]
    command = [tool, "--tool", "memcheck", "--report-api-errors", "no", "--print-limit", "1"]
    with oracle.gpu_lock, tempfile.TemporaryDirectory(prefix="workbench-") as folder:
        # Without the caching allocator each tensor is an allocation of its own, whose ends the tool knows.
        finished = run_under(command, crew, requests, Path(folder), {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"})
    if found := re.search(r"(Invalid __\w+__ .*)\n=+\s+at (.*)", finished.output):
        raise Failed("wrong", f"compute-sanitizer found an access out of bounds: {found[1]}, at {found[2]}")
    if finished.succeeded and "ERROR SUMMARY: 0 errors" in finished.output:
        return None
    said = one_line(publishable(finished.output).replace("=========", "").replace("COMPUTE-SANITIZER", ""))
    return f"compute-sanitizer does not work here, so the new best was not checked by it: {said}"
