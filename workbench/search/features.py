"""Turns configs into points, so that configs which lie close are likely to take similar times."""

import numpy as np

_ABSENT = object()


def points_of(configs: list[dict]) -> np.ndarray:
    """A row for each config. Every column varies, from 0 to 1."""
    columns: list[np.ndarray] = []
    sizes: list[np.ndarray] = []
    for key in dict.fromkeys(key for config in configs for key in config):
        places: dict[object, int] = {}
        codes = np.array([places.setdefault(config.get(key, _ABSENT), len(places)) for config in configs])
        if all(isinstance(value, int | float) and 0 < value < 2**63 for value in places):
            sizes.append(np.log2(np.array(list(places), float))[codes])
        else:
            columns += [1.0 * (codes == code) for code in range(1 if len(places) == 2 else len(places))]
    columns += [*sizes, sum(sizes, np.zeros(len(configs)))]
    varying = [(column - column.min()) / np.ptp(column) for column in columns if np.ptp(column) > 1e-9]
    return np.array(varying).reshape(-1, len(configs)).T
