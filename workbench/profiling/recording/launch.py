"""Starts a script in a process of its own, alone or under one of Nsight's tools."""

import contextlib
import os
import re
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from workbench import scratch
from workbench.errors import UserError
from workbench.profiling.ncu import tool as ncu_tool
from workbench.profiling.recording.plan import Plan, Recording
from workbench.profiling.timeline import nsys_tool

KERNELS_FOR_NCU, WORDS_IN_FILTER, GRACE_S = 3, 12, 60
_QUIET = {"KINETO_LOG_LEVEL": "6", "TORCH_CPP_LOG_LEVEL": "ERROR"}
"""Silences the profiler, which logs each start and stop and warns of memory allocated before it started."""


@dataclass(frozen=True)
class ProfiledScript:
    file: Path
    arguments: Sequence[str]
    output_to_stderr: bool


def record(script: ProfiledScript, plan: Plan) -> Recording:
    tool, report = [], plan.out / f"{plan.stem}.nsys-rep"
    if plan.tool == "nsys":
        if not (nsys := nsys_tool.find_recorder()):
            raise UserError(
                "--nsys needs an nsys that can make a report, and none is on PATH. Install Nsight Systems, or leave "
                "--nsys out."
            )
        plan.out.mkdir(parents=True, exist_ok=True)
        tool = nsys_tool.profile_command(nsys, report)
    outcome = _run(script, plan, tool)
    if plan.tool == "nsys" and report.is_file():
        outcome = outcome.model_copy(update={"traces": [report]})
    if outcome.traces:
        return outcome
    if outcome.failure or outcome.steps_seen > plan.lead_in:
        raise UserError(outcome.failure or "nsys wrote no report. Run `nsys status --environment` to see why.")
    raise UserError(
        f"Nothing was recorded. Steps (an optimizer's, or else calls of the top module) in {script.file}: "
        f"{outcome.steps_seen}, and the first {plan.lead_in} are not kept. Make it run more, or record from its "
        "start with --wait 0 --warmup 0."
    )


def count_kernels(script: ProfiledScript, plan: Plan, kernels: Sequence[str], arch: int) -> Path:
    """Runs the script again, under ncu, which measures each of these kernels once at each launch configuration."""
    if not (ncu := ncu_tool.find()):
        raise UserError("ncu is not on PATH. Install Nsight Compute.")
    report, log = plan.out / f"{plan.stem}.ncu-rep", plan.out / f"{plan.stem}.ncu.log"
    tool = [
        *ncu_tool.profile_command(ncu, arch, report),
        *("--log-file", str(log).replace("%", "%%")),
        *("--kernel-name-base", "demangled"),
        *("--kernel-name", "regex:" + "|".join(map(kernel_filter, kernels))),
        *("--filter-mode", "per-launch-config"),
        *("--launch-count", "1"),
    ]
    failure = ""
    try:
        failure = _run(script, plan.model_copy(update={"tool": "ncu", "problems": None, "stop": True}), tool).failure
    except UserError as error:
        failure = str(error)
    if report.is_file():
        return report
    said = log.read_text(errors="replace") if log.is_file() else ""
    raise UserError(failure if failure and "==ERROR==" not in said else ncu_tool.explain_failure(said))


def kernel_filter(name: str) -> str:
    """Returns a regex of a kernel name's identifiers only, since tools demangle differently, as in (bool)1 or true."""
    name = re.sub(r"\((?:int|bool|unsigned \w+|anonymous namespace)\)|<?unnamed>|^.*?enable_if<.*?>::type ", " ", name)
    words = [word for word in re.findall(r"\b[A-Za-z_]\w*", name) if word not in ("true", "false", "void", "const")]
    return r"\b" + r"\b.*\b".join(words[:WORDS_IN_FILTER]) + r"\b"


def _run(script: ProfiledScript, plan: Plan, tool: Sequence[str]) -> Recording:
    with scratch.Folder() as temporary:
        outcome = Path(temporary, "outcome.json")
        # -P keeps the working directory off sys.path, so that the script's folder comes first.
        python = [sys.executable, "-P", "-m", "workbench.profiling.recording.script"]
        command = [*tool, *python, plan.model_dump_json(), str(outcome), str(script.file), *script.arguments]
        environment = _QUIET | dict(os.environ)
        sys.stdout.flush()
        with subprocess.Popen(command, stdout=2 if script.output_to_stderr else None, env=environment) as process:
            try:
                process.wait()
            except KeyboardInterrupt:
                _let_finish(process, outcome)
        if not outcome.is_file():
            raise UserError(
                f"{script.file} ended with status {process.returncode} before the recording was complete. "
                f"Check that it runs with python alone{f', and that {Path(tool[0]).name} works' if tool else ''}."
            )
        return Recording.model_validate_json(outcome.read_bytes())


def _let_finish(process: subprocess.Popen, outcome: Path) -> None:
    """Lets the script write its trace after Ctrl-C. Sends SIGTERM in case the signal reached only this process."""
    try:
        time.sleep(2)
        if not outcome.exists():
            process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_S)
    finally:
        process.kill()
