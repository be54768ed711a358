"""Runs a candidate under NVIDIA's compute-sanitizer, which catches the out-of-bounds reads that guard bands cannot."""

import re
from dataclasses import dataclass

from workbench import scratch
from workbench.evaluation.under_tool import run_under
from workbench.harness.candidate_processes import CandidateProcesses
from workbench.harness.requests import Call
from workbench.judge.oracle import Oracle, OracleResult
from workbench.profiling import toolkit
from workbench.records import Config
from workbench.text import one_line, publishable, shorten


@dataclass(frozen=True)
class Sanitized:
    output: str = ""
    """What the tool printed, with secrets and absolute paths removed."""
    bad_access: str | None = None
    warning: str | None = None
    """A warning that the tool is missing, or does not work on this machine."""


def sanitize(processes: CandidateProcesses, oracle: Oracle, configs: list[Config]) -> Sanitized:
    tool = toolkit.find("compute-sanitizer")
    if tool is None:
        return Sanitized(warning="compute-sanitizer is not installed, so the new best was not run under it.")
    answers = [answer for answer in map(oracle.answer, oracle.cases.one_per_shape) if isinstance(answer, OracleResult)]
    requests = [
        (Call(config=config, mutates=oracle.mutates), answer.inputs) for config in configs for answer in answers
    ]
    command = [tool, "--tool", "memcheck", "--report-api-errors", "no", "--print-limit", "1"]
    with oracle.gpu_lock, scratch.Folder() as folder:
        # Without the caching allocator each tensor is a separate allocation, whose bounds the tool knows.
        finished = run_under(command, processes, requests, folder, {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"})
    output = shorten(publishable(finished.output), 20_000)
    if found := re.search(r"(Invalid __\w+__ .*)\n=+\s+at (.*)", finished.output):
        return Sanitized(output, f"compute-sanitizer found an access out of bounds: {found[1]}, at {found[2]}")
    if finished.succeeded and "ERROR SUMMARY: 0 errors" in finished.output:
        return Sanitized(output)
    said = finished.hung or one_line(output.replace("=========", "").replace("COMPUTE-SANITIZER", ""))
    warning = f"compute-sanitizer does not work here, so the new best was not checked by it: {said}"
    return Sanitized(output, warning=warning)
