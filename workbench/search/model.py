"""Models the search with two Gaussian processes: one for the ranks of measured times, one for which configs work."""

import numpy as np
from scipy.linalg import solve_triangular
from scipy.special import ndtr, ndtri

from workbench.search.features import Space

NOISE = 0.01
"""The share of the variance that no smooth model is expected to explain. Measurements revise it."""
PRIOR_STD = 0.8
"""The standard deviation of the prior on the logarithm of each weight, and of the noise."""
PESSIMISM = 0.5
"""Prior slowdown, in standard deviations, of a config far from all measured ones, which were chosen to be fast."""
HALVED_AFTER = 30
"""The number of measurements after which the handicaps count half."""
HOPE = 0.3
"""Prior mean of the failure model, between -1 (fails) and 1 (works). It applies far from all measured configs."""
FAILURE_NOISE = 0.05
"""Noise of the failure model. A resource limit is a step function, which a smooth model cannot follow exactly."""
MEMORY = 128
"""The most measurements in a fit, whose cost is cubic in them. Beyond this, the fastest and the latest are kept."""


class Model:
    """A Gaussian process whose rational quadratic kernel, 1 / (1 + weighted squared distance), mixes length scales."""

    def __init__(self, space: Space) -> None:
        self._space = space
        self._prior = self._logs = np.log([*space.weights, NOISE])

    @property
    def weights(self) -> np.ndarray:
        return np.exp(self._logs[:-1])

    def expected_improvement(self, candidates: np.ndarray, measured: dict[int, float]) -> np.ndarray:
        """Fits the times (infinite for a failure), and returns each candidate's expected improvement.

        Failures stay out of the model of times: the fastest config is often the largest that still fits.
        """
        seen, times = _remembered(measured)
        works = np.isfinite(times)
        improvement = self._improvement(candidates, seen[works], times[works])
        return improvement if works.all() else improvement * self._chance_to_work(candidates, seen, works)

    def _chance_to_work(self, candidates: np.ndarray, seen: np.ndarray, works: np.ndarray) -> np.ndarray:
        """Returns each candidate's chance to work: that a regression on 1 (works) and -1 (fails) is above 0."""
        weights = self._space.weights
        whiten = _whitener(1 / (1 + self._space.distances(seen, seen, weights)), FAILURE_NOISE)
        cross = whiten @ (1 / (1 + self._space.distances(seen, candidates, weights)))
        mean = HOPE + (whiten @ (np.where(works, 1, -1) - HOPE)) @ cross
        return ndtr(mean / np.sqrt(1 + FAILURE_NOISE - np.einsum("ij,ij->j", cross, cross)))

    def _improvement(self, candidates: np.ndarray, seen: np.ndarray, times: np.ndarray) -> np.ndarray:
        scores = _scores(times)
        expected = self._space.handicaps / (1 + len(seen) / HALVED_AFTER)
        expected += PESSIMISM - expected[seen].mean()
        residuals, gaps = scores - expected[seen], self._space.gaps(seen)
        self._learn(gaps, residuals)

        _, whiten, variance = self._fit(gaps, residuals)
        cross = whiten @ (1 / (1 + self._space.distances(seen, candidates, self.weights)))
        mean = expected[candidates] + (whiten @ residuals) @ cross
        spread = np.sqrt(variance * np.maximum(1 - np.einsum("ij,ij->j", cross, cross), 1e-6))
        gain = (scores.min() - mean) / spread
        return spread * (gain * ndtr(gain) + np.exp(-(gain**2) / 2) / np.sqrt(2 * np.pi))

    def _fit(self, gaps: np.ndarray, residuals: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
        """Returns the correlation matrix, its whitening matrix, and the signal variance shrunk towards 1."""
        correlations = 1 / (1 + np.tensordot(self.weights, gaps, 1))
        whiten = _whitener(correlations, np.exp(self._logs[-1]))
        return correlations, whiten, (((whiten @ residuals) ** 2).sum() + 2) / (len(residuals) + 2)

    def _learn(self, gaps: np.ndarray, residuals: np.ndarray) -> None:
        """Takes one damped Fisher scoring step towards the likeliest weights and noise, which change slowly."""
        correlations, whiten, variance = self._fit(gaps, residuals)
        inverse, count = whiten.T @ whiten, len(residuals)
        slopes = np.concatenate([-gaps * correlations**2, [np.eye(count)]]) * np.exp(self._logs)[:, None, None]
        pull, relative = inverse @ residuals, inverse @ slopes
        traces = np.einsum("gii->g", relative)
        gradient = (slopes @ pull @ pull / variance - traces) / 2 - (self._logs - self._prior) / PRIOR_STD**2
        products = np.tensordot(relative, relative, ([1, 2], [2, 1]))
        information = (products - np.outer(traces, traces) / (count + 2)) / 2 + np.eye(len(traces)) / PRIOR_STD**2
        self._logs = self._logs + 0.8 * np.clip(np.linalg.solve(information, gradient), -1, 1)


def _whitener(correlations: np.ndarray, noise: float) -> np.ndarray:
    """Returns the inverse Cholesky factor of the correlations plus noise."""
    identity = np.eye(len(correlations))
    return solve_triangular(np.linalg.cholesky(correlations + noise * identity), identity, lower=True)


def _remembered(measured: dict[int, float]) -> tuple[np.ndarray, np.ndarray]:
    fastest = sorted(measured, key=measured.__getitem__)[: MEMORY // 2]
    kept = list(dict.fromkeys([*fastest, *reversed(measured)]))[:MEMORY]
    return np.array(kept), np.array([measured[place] for place in kept])


def _scores(times: np.ndarray) -> np.ndarray:
    """Returns the normal scores of the times' ranks, so that a config 100 times slower does not swamp the rest."""
    scores = ndtri(((times[:, None] > times).sum(1) + (times[:, None] == times).sum(1) / 2) / len(times))
    return (scores - scores.mean()) / (scores.std() + 1e-9)
