"""A local search: it measures the unmeasured config that is nearest to the best so far."""

import math
import random
from collections.abc import Callable

EXPLORE_EVERY = 4


def minimize(configs: list[dict], measure: Callable[[dict], float | None], *, budget: int, seed: int) -> dict:
    """The fastest config found in at most `budget` calls of `measure`, which gives None for a config that fails.

    The search starts from the first config, and returns it if nothing measured works.
    """
    if not configs:
        raise ValueError("minimize needs at least one config")
    chance = random.Random(seed)
    ranks: dict[str, dict[object, int]] = {}
    for key in {key for config in configs for key in config}:
        values = {config.get(key) for config in configs}
        numeric = all(isinstance(value, int | float) for value in values)
        ranks[key] = {value: rank for rank, value in enumerate(sorted(values, key=(lambda v: v) if numeric else repr))}

    def distance(one: dict, other: dict) -> int:
        return sum(abs(rank[one.get(key)] - rank[other.get(key)]) for key, rank in ranks.items())

    waiting = [*chance.sample(configs[1:], len(configs) - 1), configs[0]]
    best, best_time = configs[0], math.inf
    for step in range(min(budget, len(configs))):
        if best_time == math.inf or step % EXPLORE_EVERY == 0:
            config = waiting.pop()
        else:
            config = waiting.pop(min(range(len(waiting)), key=lambda place: distance(waiting[place], best)))
        time = measure(config)
        if time is not None and time < best_time:
            best, best_time = config, time
    return best
