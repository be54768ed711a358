"""Turns configs into points, so that configs which lie close are likely to take similar times."""

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

import numpy as np
from scipy.spatial.distance import cdist

# How much a column is expected to matter, against 1 for a parameter with three or more numbers. Measurements revise it.
SWITCH_WEIGHT = 0.5
UNEVEN_WEIGHT = 0.3

# How much slower a config is expected to be, in standard deviations of the ranked times. Measurements outweigh it.
UNEVEN_HANDICAP = 0.7
"""For each size that is no power of two: warps, vector loads and most tensors are."""
SMALL_UNEVEN_HANDICAP = 0.2
"""For one below 8, which is often a count, such as of pipeline stages, and needs no alignment."""
EXTREME_HANDICAP = 0.1
"""For a product of sizes that is far from the usual: small ones starve a GPU, and large ones spill or do not fit."""

_ABSENT = object()


@dataclass(frozen=True)
class Space:
    points: np.ndarray
    """A row for each config. Every column varies."""
    ordered: np.ndarray
    """For each column, whether it runs from 0 to 1. The others number categories, which are all equally far apart."""
    weights: np.ndarray
    handicaps: np.ndarray

    def gaps(self, places: np.ndarray) -> np.ndarray:
        """The squared differences among these configs, as a matrix for each column."""
        columns = self.points[places].T
        return np.minimum((columns[:, :, None] - columns[:, None, :]) ** 2, 1)

    def distances(self, some: np.ndarray, others: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The weighted sum of the squared differences, from each of some configs to each of the others."""
        left, right = self.points[some], self.points[others]
        total = cdist(left, right, "sqeuclidean", w=weights * self.ordered)
        for column in np.flatnonzero(~self.ordered):
            total += weights[column] * (left[:, column, None] != right[:, column])
        return total


def identity(value: object) -> Hashable:
    """Equal for equal configs, even if they hold lists."""
    if isinstance(value, dict):
        return frozenset((key, identity(each)) for key, each in value.items())
    return tuple(map(identity, value)) if isinstance(value, (list, tuple)) else value


def space_of(configs: list[dict]) -> Space:
    """Reads only the values: a parameter's name means nothing."""
    columns: list[tuple[np.ndarray, bool, float]] = []
    product, handicaps = np.zeros(len(configs)), np.zeros(len(configs))

    def add(column: np.ndarray, weight: float, ordered: bool = True) -> None:
        if (span := np.ptp(column)) > 1e-9:
            columns.append(((column - column.min()) / span if ordered else column, ordered, weight))

    for values, codes in _parameters(configs):
        numbers = np.array([_number(value) for value in values])
        known = ~np.isnan(numbers)
        add(np.cumsum(~known)[codes] * ~known[codes], SWITCH_WEIGHT, ordered=False)
        if known.sum() < 2:
            continue
        weight = 1 if known.sum() > 2 else SWITCH_WEIGHT
        numbers[~known] = np.sort(numbers[known])[known.sum() // 2]
        if numbers.min() > 0 and (numbers % 1 == 0).all():
            logs = np.log2(numbers)[codes]
            uneven = 1.0 * (logs % 1 != 0)
            add(logs, weight)
            add(uneven, UNEVEN_WEIGHT)
            product += logs
            handicaps += uneven * np.where(numbers > 8, UNEVEN_HANDICAP, SMALL_UNEVEN_HANDICAP)[codes]
        else:
            add(np.unique(numbers, return_inverse=True)[1][codes], weight)
    add(product, 1)
    handicaps += EXTREME_HANDICAP * (product - product.mean()) ** 2 / (product.var() + 1e-9)
    points = np.array([column for column, _, _ in columns], float).reshape(-1, len(configs)).T.copy()
    return Space(
        points, np.array([each[1] for each in columns], bool), np.array([each[2] for each in columns]), handicaps
    )


def _parameters(configs: list[dict]) -> Iterator[tuple[list, np.ndarray]]:
    for key in dict.fromkeys(key for config in configs for key in config):
        yield from _levels([identity(config.get(key, _ABSENT)) for config in configs])


def _levels(column: list) -> Iterator[tuple[list, np.ndarray]]:
    """The distinct values, and which of them each config has. Each place in a tuple is a parameter of its own."""
    places: dict[object, int] = {}
    codes = np.array([places.setdefault(value, len(places)) for value in column])
    width = max(len(value) if isinstance(value, tuple) else 0 for value in places)
    for place in range(width):
        parts = [(*value, *[_ABSENT] * width)[place] if isinstance(value, tuple) else value for value in places]
        yield from ((values, inner[codes]) for values, inner in _levels(parts))
    if not width:
        yield list(places), codes


def _number(value: object) -> float:
    return float(value) if isinstance(value, int | float | np.number) and abs(float(value)) < math.inf else math.nan
