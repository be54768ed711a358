"""Tunes the regions, the one with the most to save first, and shares the budget among them in that proportion."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from workbench import bundle, scratch
from workbench.errors import UserError
from workbench.optimizing import starts
from workbench.optimizing.regions import Region
from workbench.records import Progress
from workbench.runs.reader import Run
from workbench.runs.writer import write_file
from workbench.tuning.suite import Suite, TaskResult

_ORIGIN = "# Started from {}.\n"


def tune(suite: Suite, savings_us: dict[Region, float], progress: Progress) -> Iterator[tuple[Region, TaskResult]]:
    """Raises KeyboardInterrupt or UserError if a run is cut short. Calling it again goes on from the runs."""
    left, most = sorted(savings_us, key=lambda each: -savings_us[each]), max(savings_us.values(), default=0)
    unspent: dict[str, Any] = suite.settings.model_dump(include={"max_cost_usd", "max_minutes"}, exclude_none=True)
    while left:
        part, region = savings_us[left[0]] / sum(map(savings_us.__getitem__, left)), left.pop(0)
        limits = {name: round(max(amount, 0) * part, 4) for name, amount in unspent.items()}
        if suite.settings.rounds is not None:
            limits["rounds"] = math.ceil(suite.settings.rounds * savings_us[region] / most)
        with scratch.Folder() as temporary:
            write_file(file := Path(temporary, region.name, "problem.py"), region.problem_text)
            if not suite.earlier_run(file):
                _write_start(suite, region, file, progress)
            outcome = suite.tune(file, _naming(region, progress), **limits)
        if outcome.stop_reason == "interrupted" and not outcome.refusal:
            raise KeyboardInterrupt
        if outcome.run and outcome.run.stopped and outcome.stop_reason == "agent_error":
            raise UserError(f"{outcome.run.stopped.detail} The runs are kept: give the same command to go on.")
        if outcome.run:
            spent = {"max_cost_usd": outcome.run.paid_usd, "max_minutes": outcome.run.minutes}
            unspent = {name: amount - spent[name] for name, amount in unspent.items()}
        yield region, outcome


def _naming(region: Region, progress: Progress) -> Progress:
    return lambda message: progress(f"{region.name}: {message}")


def _write_start(suite: Suite, region: Region, problem: Path, progress: Progress) -> None:
    for origin, kernel in starts.candidates(region, suite.out):
        source = re.sub(r"(?m)^RESULT_DTYPE = \S+", f"RESULT_DTYPE = {region.results[-1][1]}", bundle.read(kernel))
        if suite.passes(problem, source, _naming(region, progress)):
            return write_file(problem.with_name("start.py"), _ORIGIN.format(origin) + source)


def origin_of(run: Run) -> str:
    found = re.match(_ORIGIN.format("(.*)"), start := run.kernel(0) or "")
    return found[1] if found else "TorchInductor" * bool(start)
