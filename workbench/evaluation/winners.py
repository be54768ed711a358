"""Searches a candidate's SPACE, and its @triton.autotune configs, for the fastest config of each shape."""

import itertools
import math
import random

from workbench.evaluation.compiler import Compiler
from workbench.evaluation.session import Session
from workbench.records import AUTOTUNE, Config, Progress, Shape, Trial
from workbench.search import minimize
from workbench.text import format_config, format_shape, one_line
from workbench.workers.replies import Loaded
from workbench.workers.worker import Failed

MAX_CONFIGS = 20_000
SEARCH_SHARE = 0.5
"""Of a candidate's time limit. The rest is kept for judging and timing the winners."""


def configs_of(loaded: Loaded, seed: int) -> list[Config]:
    """The defaults come first."""
    space = loaded.space | ({AUTOTUNE: list(range(loaded.autotune_configs))} if loaded.autotune_configs > 1 else {})
    if math.prod(map(len, space.values())) <= MAX_CONFIGS:
        choices = list(itertools.product(*space.values()))
    else:
        chance = random.Random(seed)
        choices = [tuple(map(chance.choice, space.values())) for _ in range(MAX_CONFIGS)]
    first = tuple(loaded.defaults.get(key, values[0]) for key, values in space.items())
    return [dict(zip(space, choice, strict=True)) for choice in dict.fromkeys([first, *choices])]


def search(
    session: Session, compiler: Compiler, progress: Progress, warnings: list[str]
) -> list[tuple[Config, list[Trial]]]:
    clock, shapes = compiler.crew.clock, session.problem.shapes
    configs = configs_of(compiler.crew.loaded, session.seed)
    if len(configs) <= session.search_budget:
        progress(f"compiling {len(configs)} configs")
        compiler.ahead(shapes, configs, keep_s=(1 - SEARCH_SHARE) * clock.limit_s)

    def best_for(shape: Shape) -> tuple[Config, list[Trial]]:
        trials: list[Trial] = []

        def measure(config: Config) -> float | None:
            if any(trial.time_us for trial in trials) and clock.left_s < (1 - SEARCH_SHARE) * clock.limit_s:
                warnings.append("The search was cut short by the time limit. Use a smaller SPACE, or raise --timeout.")
                return None
            progress(f"searching {format_shape(shape)}: {format_config(config)}")
            try:
                trials.append(Trial(config=config, time_us=session.device.trial(compiler, shape, config)))
            except Failed as failed:
                if failed.failure.verdict == "rejected":
                    raise failed.within(f"With the config {format_config(config)}") from None
                trials.append(
                    Trial(
                        config=config,
                        time_us=None,
                        failure=one_line(f"{failed.failure.verdict}: {failed.failure.reason}", 300),
                    )
                )
            return trials[-1].time_us

        return minimize(configs, measure, budget=session.search_budget, seed=session.seed, first=configs[:1]), trials

    found: list[tuple[Config, list[Trial]]] = []
    for shape in shapes:
        found.append(best_for(shape))
        configs.sort(key=lambda config: config != found[-1][0])  # The next shape starts from this one's winner.
    return found
