"""Runs the steps of `gpu-check`, each in its own process, and records their results so that a later call can resume."""

import contextlib
import os
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from workbench import processes
from workbench.diagnostics.plan import Step
from workbench.errors import UserError
from workbench.records import Progress, Record, quiet
from workbench.runs import environment
from workbench.runs.writer import write_file

NOTE = "note.txt"
"""A step leaves in this file what its outcome alone would hide, such as tests that were skipped."""
GRACE_S = 3
MARGIN_S = 10
"""Seconds before its time limit at which `gpu-check` stops. It starts no step with less than this left until then."""


class StepResult(Record):
    state: Literal["passed", "failed", "unfinished"]
    detail: str = ""
    seconds: float = 0.0
    attempts: int = 1
    """The number of `gpu-check` calls in a row that have worked on this step since it last reached its end."""
    versions: dict[str, str] = {}


class CheckRecord(Record):
    """The contents of steps.json."""

    gpu: str
    steps: dict[str, StepResult] = {}


def folder_of(out: Path, step: Step) -> Path:
    """Returns the folder that is emptied when the step begins again."""
    return out / "steps" / step.name


class GpuCheck:
    def __init__(self, out: Path, gpu: str, plan: list[Step]) -> None:
        self._out, self._gpu, self._plan, file = out, gpu, plan, out / "steps.json"
        try:
            record = CheckRecord.model_validate_json(file.read_text("utf-8-sig")) if file.exists() else None
        except ValueError:
            raise UserError(f"{file} is damaged. Delete it to run every step again, or name another --out.") from None
        if record and record.gpu != gpu:
            raise UserError(f"{out} holds a check of the {record.gpu}, and this GPU is a {gpu}. Name another --out.")
        self.results = dict(record.steps) if record else {}

    def due(self) -> list[Step]:
        """Returns the steps that are left, then those that failed, then those that passed with other software."""

        def turn(step: Step) -> int | None:
            result = self.results.get(step.name)
            if result is None or (result.state == "unfinished" and result.attempts == 1):
                return 0
            if result.state != "passed":
                return 1
            return None if result.versions == environment.versions() else 2

        return [step for wanted in range(3) for step in self._plan if turn(step) == wanted]

    def run(self, steps: list[Step], limit_s: float, progress: Progress = quiet) -> Iterator[Step]:
        """Yields each step as it ends, until the time is up."""
        deadline = time.monotonic() + limit_s - MARGIN_S
        for step in steps:
            if (left_s := deadline - time.monotonic()) < MARGIN_S:
                return
            progress(f"running {step.name}")
            self._run(step, left_s)
            yield step

    def _run(self, step: Step, left_s: float) -> None:
        before, folder, began = self.results.get(step.name), folder_of(self._out, step), time.monotonic()
        attempts = 1 + before.attempts if before and before.state == "unfinished" else 1
        if before and attempts == 1:
            shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True, exist_ok=True)
        result = StepResult(state="unfinished", attempts=attempts, versions=environment.versions())
        self._record(step, result)  # If this process is killed, the step stays recorded as unfinished.
        command = [sys.executable, "-m", "workbench.diagnostics.step", step.name, str(self._out)]
        status = run_limited(command, folder / "log.txt", min(step.limit_s, left_s))
        ending: dict = {"seconds": round(time.monotonic() - began, 1)}
        if status is None and step.limit_s < left_s:
            ending |= {"state": "failed", "detail": "it hung"}
        elif status is not None:
            ending |= {"state": "failed" if status else "passed", "detail": f"exit status {status}" * bool(status)}
            with contextlib.suppress(OSError):
                ending["detail"] = (folder / NOTE).read_text("utf-8")
        self._record(step, result.model_copy(update=ending))

    def line(self, step: Step) -> str:
        if (result := self.results.get(step.name)) is None:
            return f"{step.name}: not run"
        notes = "; ".join(filter(None, [f"{result.seconds:.0f} s" * bool(result.seconds), result.detail]))
        if result.state == "failed":
            return f"{step.name}: FAILED ({result.detail}); see steps/{step.name}/log.txt"
        return f"{step.name}: {result.state}" + f" ({notes})" * bool(notes)

    @property
    def tally(self) -> str:
        states = [self.results[step.name].state if step.name in self.results else "left" for step in self._plan]
        passed, failed = states.count("passed"), states.count("failed")
        left = len(states) - passed - failed
        return f"Of {len(states)} steps, {passed} have passed, {failed} failed and {left} are left."

    def _record(self, step: Step, result: StepResult) -> None:
        self.results[step.name] = result
        record = CheckRecord(gpu=self._gpu, steps=self.results)
        write_file(self._out / "steps.json", record.model_dump_json(indent=1) + "\n")
        write_file(
            self._out / "summary.txt", "\n".join([f"GPU: {self._gpu}", self.tally, *map(self.line, self._plan), ""])
        )


def run_limited(command: list[str], log: Path, limit_s: float) -> int | None:
    """Returns the exit status, or None if the command was stopped at the limit. Its output is added to `log`."""
    # The user's workbench.toml is ignored, because it might name a paid agent or another machine.
    variables = os.environ | {"PYTHONUNBUFFERED": "1", "WORKBENCH_CONFIG": os.devnull}
    with log.open("a") as file:
        return processes.run(command, limit_s, grace_s=GRACE_S, stdout=file, stderr=file, env=variables).status
