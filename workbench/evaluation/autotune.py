"""Searches a candidate's SPACE, and its @triton.autotune configs, for the fastest config of each shape."""

import itertools
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from workbench.evaluation.context import ProblemContext
from workbench.evaluation.inspection_cache import InspectionCache
from workbench.evaluation.timer import Timer
from workbench.harness.candidate_processes import LANES
from workbench.harness.child_process import Failed
from workbench.harness.replies import Loaded
from workbench.records import AUTOTUNE, Config, Progress, Shape, Trial
from workbench.search import minimize
from workbench.text import format_config, format_shape, one_line

MAX_CONFIGS = 20_000
KEPT_SHARE = 0.5
"""The fraction of a candidate's time limit that the search leaves for judging and timing the winners."""


def configs_of(loaded: Loaded, seed: int) -> list[Config]:
    """Returns the configs to search, the defaults first. A space larger than MAX_CONFIGS is sampled at random."""
    space = loaded.space
    if math.prod(map(len, space.values())) <= MAX_CONFIGS:
        choices = list(itertools.product(*space.values()))
    else:
        chance = random.Random(seed)
        choices = [tuple(map(chance.choice, space.values())) for _ in range(MAX_CONFIGS)]
    first = tuple(_within(loaded, {}).values())
    return [dict(zip(space, choice, strict=True)) for choice in dict.fromkeys([first, *choices])]


def _within(loaded: Loaded, config: Config) -> Config:
    """Returns the values of another kernel's config that this kernel's SPACE allows, and its defaults for the rest."""
    return {
        key: config[key] if key in config and config[key] in values else loaded.defaults.get(key, values[0])
        for key, values in loaded.space.items()
    }


class BestConfig(NamedTuple):
    """The fastest config at one shape, and all that were tried there."""

    config: Config
    trials: list[Trial]


def search(
    context: ProblemContext,
    inspections: InspectionCache,
    earlier: Sequence[Config],
    budget: int,
    progress: Progress,
    warnings: list[str],
) -> list[BestConfig]:
    loaded, shapes = inspections.processes.loaded, context.problem.shapes
    if (count := inspections.processes.autotuned.configs) > 1:
        loaded = loaded.model_copy(update={"space": loaded.space | {AUTOTUNE: list(range(count))}})
    configs, keep_s = configs_of(loaded, context.seed), KEPT_SHARE * inspections.processes.time_limit.limit_s
    if len(configs) <= budget:
        progress(f"compiling {len(configs)} configs")
        inspections.ahead(shapes, configs, keep_s=keep_s)
    found: list[BestConfig] = []
    for place, shape in enumerate(shapes):
        race = _Race(context.timer, inspections, shape, keep_s, progress, warnings)
        likely = [{}, *earlier[place : place + 1], *(winner for winner, _ in found[-1:])]
        first = [_within(loaded, config) for config in likely]
        winner = minimize(configs, race.measure, budget=budget, seed=context.seed, first=first, ahead=race.compile)
        found.append(BestConfig(winner, race.trials))
    return found


@dataclass
class _Race:
    """Tries configs at one shape. A config is timed only if it compiles, fits, and launches unlike all earlier ones."""

    timer: Timer
    inspections: InspectionCache
    shape: Shape
    keep_s: float
    progress: Progress
    warnings: list[str]
    trials: list[Trial] = field(default_factory=list)
    _by_fingerprint: dict[str, Trial] = field(default_factory=dict)

    def compile(self, upcoming: list[Config]) -> None:
        """Compiles the next config, and on the other cores those most likely to follow. Nothing is timed meanwhile."""
        if not self.inspections.has(self.shape, upcoming[0]):
            waiting = [config for config in upcoming if not self.inspections.has(self.shape, config)]
            self.inspections.ahead([self.shape], waiting[:LANES], keep_s=self.keep_s)

    def measure(self, config: Config) -> float | None:
        best_us = min((trial.time_us for trial in self.trials if trial.time_us), default=math.inf)
        if best_us < math.inf and self.inspections.processes.time_limit.left_s < self.keep_s:
            self.warnings.append("The search was cut short by the time limit. Use a smaller SPACE, or raise --timeout.")
            return None
        self.progress(f"searching {format_shape(self.shape)}: {format_config(config)}")
        try:
            self.trials.append(self._try(config, best_us))
        except Failed as failed:
            if failed.failure.verdict == "rejected":
                raise failed.within(f"With the config {format_config(config)}") from None
            failure = one_line(f"{failed.failure.verdict}: {failed.failure.reason}", 300)
            self.trials.append(Trial(config=config, time_us=None, failure=failure))
        return self.trials[-1].time_us

    def _try(self, config: Config, best_us: float) -> Trial:
        inspected = self.inspections.inspect(self.shape, config)
        if twin := self._by_fingerprint.get(inspected.fingerprint):
            return twin.model_copy(update={"config": config, "same_as": twin.config})
        time_us = self.timer.trial(self.inspections, self.shape, config, best_us)
        trial = Trial(config=config, time_us=time_us, estimate_us=inspected.estimate_us)
        return self._by_fingerprint.setdefault(inspected.fingerprint, trial)
