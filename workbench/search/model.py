"""A Gaussian process over the ranks of the times measured so far."""

import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import ndtr, ndtri

NOISE = 0.02


def promise(points: np.ndarray, seen: np.ndarray, times: np.ndarray) -> np.ndarray:
    """The expected improvement at each point. A failure, whose time is infinite, ranks last."""
    scores = ndtri(((times[:, None] > times).sum(1) + (times[:, None] == times).sum(1) / 2) / len(times))
    inverse = np.linalg.inv(_covariance(seen, seen) + NOISE * np.eye(len(seen)))
    cross = _covariance(points, seen)
    spread = np.sqrt(np.maximum(1 - ((cross @ inverse) * cross).sum(1), 1e-9))
    gain = (scores.min() - cross @ inverse @ scores) / spread
    return spread * (gain * ndtr(gain) + np.exp(-(gain**2) / 2) / np.sqrt(2 * np.pi))


def _covariance(some: np.ndarray, others: np.ndarray) -> np.ndarray:
    distance = np.sqrt(3) * cdist(some, others) / 1.5
    return (1 + distance) * np.exp(-distance)
