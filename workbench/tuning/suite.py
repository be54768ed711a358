"""Tunes every problem in a folder. Each gets an ordinary run, and the suite keeps no state besides those runs."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from workbench.cluster.executor import open_executor
from workbench.errors import DeviceError, NoStart, ProblemError, UserError
from workbench.evaluation.jobs import CheckJob
from workbench.problems.locate import locate, name_of
from workbench.problems.overrides import RECORD_NAME
from workbench.records import Evaluation, Progress
from workbench.runs.reader import Run, run_folders
from workbench.runs.schema import Settings
from workbench.runs.writer import check_writable
from workbench.text import read_source
from workbench.tuning import api, create_run

_IDENTITY = ("agent", "seed", "hint", "effort", "shapes", "dtype", "allow")
"""The settings that must match for an earlier run to be reused. With other values, it is a different experiment."""
_LIMITS = ("rounds", "max_cost_usd", "max_minutes")


@dataclass(frozen=True)
class TaskResult:
    name: str
    run: Run | None = None
    refusal: str = ""
    lacks_a_start: bool = False

    @property
    def result(self) -> Evaluation | None:
        """The best kernel's evaluation, if it is correct."""
        result = self.run.result if self.run else None
        return result if result and result.verdict == "pass" else None

    @property
    def is_faster(self) -> bool:
        """Whether the best kernel has a speedup above 1. For a measured one, the whole interval must be above 1."""
        result = self.result
        return result is not None and (result.speedup_interval or [result.speedup or 0])[0] > 1

    @property
    def stop_reason(self) -> str | None:
        return self.run.stopped.reason if self.run and self.run.stopped else None


def totals(outcomes: list[TaskResult]) -> dict[str, Any]:
    """Returns the suite's totals. Shares are of all tasks, refused ones included; the mean is of the correct ones."""
    speedups = [result.speedup for each in outcomes if (result := each.result) and result.speedup]
    costs = [each.run.cost_usd for each in outcomes if each.run]
    faster = sum(each.is_faster for each in outcomes)
    return {
        "correct": len(speedups),
        "faster": faster,
        "share_correct": len(speedups) / max(len(outcomes), 1),
        "share_faster": faster / max(len(outcomes), 1),
        "geometric_mean_speedup": geometric_mean(speedups) if speedups else None,
        "cost_usd": None if None in costs else math.fsum(cost or 0 for cost in costs),
    }


class Suite:
    def __init__(
        self,
        files: list[Path],
        out: Path,
        settings: dict[str, Any],
        ray: str | None,
        announce: Progress,
        progress: Progress,
    ) -> None:
        """Raises UserError up front for bad settings or a bad set-up, which would fail every task."""
        self._files, self.out, self._given = files, out, api.given_settings(settings)
        self.settings = Settings.given(self._given)
        self.agent_description = api.agent_for(self.settings, []).description
        check_writable(out)
        self._progress = progress
        self._opened = ExitStack()
        self._executor = self._opened.enter_context(
            open_executor(self.settings.gpu, self.settings.jobs, ray, announce, progress)
        )
        self.target = self._executor.info.target
        self._earlier = list(self._earlier_runs())

    def close(self) -> None:
        self._opened.close()

    def outcomes(self) -> Iterator[TaskResult]:
        """Tunes each task and yields its result, until the user interrupts or the agent fails."""
        for file in self._files:
            outcome = self.tune(file, self._progress)
            yield outcome
            if outcome.stop_reason in ("interrupted", "agent_error") and not outcome.refusal:
                return

    def earlier_run(self, file: Path) -> Run | None:
        return next((each for each in reversed(self._earlier) if _is_of(each, file)), None)

    def passes(self, file: Path, source: str, progress: Progress) -> bool:
        """Whether the judge passes a kernel for this problem. Nothing is logged."""
        try:
            job = CheckJob(spec=create_run.spec_for(file, self.settings), source=source)
            evaluation = self._executor.start(job, progress)().evaluation
        except ProblemError:
            return False
        return evaluation is not None and evaluation.verdict == "pass"

    def tune(self, file: Path, progress: Progress, **limits: Any) -> TaskResult:
        """Tunes one task, or goes on with its earlier run. `limits` take the place of the suite's own."""
        name, run, given = name_of(file), None, self._given | limits
        try:
            file = file if file.suffix == ".py" and file.is_file() else locate(file)
            name = name_of(file)
            run = self.earlier_run(file)
            if run and _is_finished(run, given):
                return TaskResult(name, run)
            which: dict[str, Any] = {"resume": run.folder} if run else {"problem": file}
            return TaskResult(
                name, api.tune(**which, out=self.out, progress=progress, stations=self._executor, **given)
            )
        except DeviceError:  # Every later task would be refused too.
            raise
        except UserError as error:
            return TaskResult(name, run, refusal=str(error), lacks_a_start=isinstance(error, NoStart))

    def _earlier_runs(self) -> Iterator[Run]:
        for folder in run_folders(self.out):
            try:
                run = Run(folder)
            except UserError:  # Its task is simply tuned again.
                continue
            same_target = (run.info.evidence, run.info.gpu.name) == (self.target.evidence, self.target.gpu.name)
            names = (*_IDENTITY, *self._given.keys() & {"language"})
            if same_target and all(getattr(run.settings, name) == getattr(self.settings, name) for name in names):
                yield run


def _is_finished(run: Run, given: dict[str, Any]) -> bool:
    if run.stopped is None or run.stopped.reason in ("interrupted", "agent_error"):
        return False
    same_limits = all(getattr(run.settings, name) == given[name] for name in _LIMITS if name in given)
    return same_limits or run.stopped.reason in ("plateau", "roofline")


def _is_of(run: Run, file: Path) -> bool:
    """Whether the run's problem is this file as it is now, with at most the run's own notes after it."""
    copy = run.folder / "problem" / "problem.py"
    if run.info.problem != name_of(file) or not copy.is_file():
        return False
    theirs, ours = read_source(copy), read_source(file)
    added = theirs.removeprefix(ours).splitlines()
    return theirs.startswith(ours) and all(not line or line.startswith(("#", RECORD_NAME)) for line in added)
