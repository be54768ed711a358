"""Chooses which config to measure next."""

import math
import random
from collections.abc import Callable, Sequence

import numpy as np

from workbench.search.features import points_of
from workbench.search.model import promise

STARTS = 5
AHEAD = 8


def minimize(
    configs: list[dict],
    measure: Callable[[dict], float | None],
    *,
    budget: int,
    seed: int,
    first: Sequence[dict] = (),
    ahead: Callable[[list[dict]], None] | None = None,
) -> dict:
    """The fastest config found in at most `budget` calls of `measure`, which gives None for a config that fails.

    Those of `first` that are among `configs` are measured first. Before each measurement, `ahead` is given the chosen
    config and the likeliest to follow it. If nothing measured works, the result is `configs[0]`.
    """
    if not configs:
        raise ValueError("minimize needs at least one config")
    configs = list({frozenset(config.items()): config for config in configs}.values())
    points = points_of(configs)
    wanted = [configs.index(config) for config in first if config in configs]
    starts = random.Random(seed).sample(range(len(configs)), min(STARTS + AHEAD, len(configs)))
    times: dict[int, float] = {}
    for step in range(min(budget, len(configs))):
        order = starts
        if step >= STARTS:
            worth = promise(points, points[list(times)], np.array(list(times.values())))
            order = np.argsort(-worth)[: step + AHEAD].tolist()
        upcoming = [place for place in dict.fromkeys(wanted + order) if place not in times][:AHEAD]
        if ahead:
            ahead([configs[place] for place in upcoming])
        time = measure(configs[upcoming[0]])
        times[upcoming[0]] = math.inf if time is None else time
    return configs[min((place for place in times if times[place] < math.inf), key=times.__getitem__, default=0)]
