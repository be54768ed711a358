"""Encodes configs as feature vectors, so that nearby configs are likely to take similar times."""

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

import numpy as np
from scipy.spatial.distance import cdist

# Prior weights of feature columns, relative to 1 for a parameter with three or more numbers. Measurements revise them.
SWITCH_WEIGHT = 0.5
UNEVEN_WEIGHT = 0.3

# A handicap is a config's prior slowdown, in standard deviations of the ranked times. Measurements outweigh it.
UNEVEN_HANDICAP = 0.7
"""Handicap for each size that is not a power of two, as warps, vector loads and most tensors are."""
SMALL_UNEVEN_HANDICAP = 0.2
"""Handicap for such a size below 8, which is often a count, such as of pipeline stages, and needs no alignment."""
EXTREME_HANDICAP = 0.1
"""Handicap for an unusual product of sizes: small ones underfill a GPU, and large ones spill or do not fit."""

_ABSENT = object()


@dataclass(frozen=True)
class Space:
    points: np.ndarray
    """The feature matrix, with a row for each config. Constant columns are left out."""
    ordered: np.ndarray
    """For each column, whether it is ordinal, scaled from 0 to 1. The others hold categories, all equally far apart."""
    weights: np.ndarray
    handicaps: np.ndarray

    def gaps(self, places: np.ndarray) -> np.ndarray:
        """Returns the pairwise squared differences among these configs, as one matrix for each column."""
        columns = self.points[places].T
        return np.minimum((columns[:, :, None] - columns[:, None, :]) ** 2, 1)

    def distances(self, some: np.ndarray, others: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Returns the weighted squared distance from each config in `some` to each config in `others`."""
        left, right = self.points[some], self.points[others]
        total = cdist(left, right, "sqeuclidean", w=weights * self.ordered)
        for column in np.flatnonzero(~self.ordered):
            total += weights[column] * (left[:, column, None] != right[:, column])
        return total


def identity(value: object) -> Hashable:
    """Returns a hashable key that is equal for equal configs, even if they hold lists."""
    if isinstance(value, dict):
        return frozenset((key, identity(each)) for key, each in value.items())
    return tuple(map(identity, value)) if isinstance(value, (list, tuple)) else value


def space_of(configs: list[dict]) -> Space:
    """Builds the feature space from the configs' values alone. The names of parameters are not interpreted."""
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
    """Yields a parameter's distinct values and each config's index into them. Tuples give a parameter per element."""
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
