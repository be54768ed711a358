"""Chooses which config to measure next."""

import math
import random
from collections.abc import Callable, Sequence

import numpy as np

from workbench.search.features import Space, identity, space_of
from workbench.search.model import Model

STARTS = 2
AHEAD = 8
DRAWN, NEAREST, KEPT = 700, 300, 150
"""Pool sizes for a step in a large space: random configs, the best config's neighbours, the last step's runners-up."""


def minimize(
    configs: list[dict],
    measure: Callable[[dict], float | None],
    *,
    budget: int,
    seed: int,
    first: Sequence[dict] = (),
    ahead: Callable[[list[dict]], None] | None = None,
) -> dict:
    """Returns the fastest config that Bayesian optimisation finds, or `configs[0]` if none that it measured works.

    Args:
        configs: The configs to choose from, each a dict of parameter values. There must be at least one.
        measure: Returns a config's time, or None if the config fails.
        budget: The most calls of `measure` to make.
        seed: The seed of the search's random choices.
        first: Configs to measure before all others. Those that are not in `configs` are ignored.
        ahead: Is called before each measurement with the chosen config and the likeliest to follow it.
    """
    if not configs:
        raise ValueError("minimize needs at least one config")
    places: dict[object, int] = {}
    for place, config in enumerate(configs):
        places.setdefault(identity(config), place)
    distinct = [configs[place] for place in places.values()]
    places = {key: place for place, key in enumerate(places)}
    wanted = [places[key] for key in map(identity, first) if key in places]

    chooser = _Chooser(space_of(distinct), seed)
    times: dict[int, float] = {}
    for left in range(min(budget, len(distinct)), 0, -1):
        order = dict.fromkeys(wanted + chooser.ranking(times))
        upcoming = [place for place in order if place not in times][: min(AHEAD, left)]
        if ahead:
            ahead([distinct[place] for place in upcoming])
        time = measure(distinct[upcoming[0]])
        times[upcoming[0]] = math.inf if time is None or math.isnan(time) else time
    working = (place for place, time in times.items() if time < math.inf)
    return distinct[min(working, key=times.__getitem__, default=0)]


class _Chooser:
    def __init__(self, space: Space, seed: int) -> None:
        self._space, self._model = space, Model(space)
        self._chance = np.random.default_rng(random.Random(seed).getrandbits(64))
        self._runners_up = np.zeros(0, int)

    def ranking(self, times: dict[int, float]) -> list[int]:
        """Returns the indices of the most promising unmeasured configs, best first."""
        candidates = self._candidates(times)
        if len(times) >= STARTS and min(times.values()) < math.inf:
            worth = self._model.expected_improvement(candidates, times)
        else:  # There is nothing to model yet, so go far from the configs that were tried.
            if len(times) < STARTS:
                drawn = candidates[: 4 * AHEAD]
                candidates = drawn[np.argsort(self._space.handicaps[drawn], kind="stable")[:AHEAD]]
            tried = np.array(list(times), int)
            worth = self._space.distances(tried, candidates, self._space.weights).min(0, initial=math.inf)
        self._runners_up = candidates[np.argsort(-worth, kind="stable")[:KEPT]]
        return self._runners_up[:AHEAD].tolist()

    def _candidates(self, times: dict[int, float]) -> np.ndarray:
        """Returns the unmeasured configs to score in this step, in a random order that breaks ties."""
        waiting = np.delete(np.arange(len(self._space.points)), list(times))
        if times and len(waiting) > DRAWN + NEAREST + KEPT:
            best = np.array([min(times, key=times.__getitem__)])
            distances = self._space.distances(best, waiting, self._model.weights)[0]
            nearest = waiting[np.argpartition(distances, NEAREST)[:NEAREST]]
            pool = np.concatenate([self._chance.choice(waiting, DRAWN), nearest, self._runners_up])
            waiting = np.setdiff1d(pool, list(times))
        return self._chance.permutation(waiting)
