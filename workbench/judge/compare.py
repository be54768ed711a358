"""Measures an output's error against the float64 oracle, at each row's own scale."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from workbench.judge.ties import Ranking

ROW_ELEMENTS = 32
"""The least length of a row. A shorter one gives too noisy a scale, and is pooled with its neighbours."""
CHUNK_ELEMENTS = 2**24


@dataclass(frozen=True)
class Error:
    """An output's error: `worst` is relative to each row's largest element, and `rms` to each row's RMS."""

    worst: float
    rms: float


@dataclass(frozen=True)
class Expected:
    """The exact value and the error budget of one output of one case."""

    exact: torch.Tensor
    dtype: torch.dtype
    budget: Error = Error(0.0, 0.0)
    slack: float = 0.0
    """An absolute error that is ignored, for elements where the oracle itself cancels or underflows."""
    also_right: tuple[torch.Tensor, ...] = ()
    """Other accepted values of an integer output, which rounding or a tie may give instead."""
    least_scale: float = 0.0
    """The lower bound on a row's scale. A smaller row is measured as if it were this large."""
    ranking: Ranking | None = None
    """The `topk` or `sort` whose indices the output is, if some of its keys are equal."""

    def on_cpu(self) -> "Expected":
        ranking = self.ranking and Ranking(self.ranking.keys.cpu(), self.ranking.indices.cpu(), self.ranking.dim)
        also_right = tuple(each.cpu() for each in self.also_right)
        return replace(self, exact=self.exact.cpu(), also_right=also_right, ranking=ranking)


def as_rows(tensor: torch.Tensor) -> torch.Tensor:
    width = 1
    for size in reversed(tensor.shape):
        width *= size if width < ROW_ELEMENTS else 1
    return tensor.reshape(-1, max(width, 1))


def _relative(
    got: torch.Tensor, exact: torch.Tensor, slack: float, least_scale: float
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Yields, in chunks, each element's error over its row's maximum, and each row's relative mean square error."""
    got, exact = as_rows(got), as_rows(exact)
    step = max(1, CHUNK_ELEMENTS // exact.shape[1])
    for theirs, ours in zip(got.split(step), exact.split(step), strict=True):
        theirs = theirs.to(ours.device).double()
        error = (theirs - ours).abs_()
        if not error.isfinite().all():
            agree = (theirs == ours) | (theirs.isnan() & ours.isnan())
            error = error.nan_to_num_(nan=math.inf, posinf=math.inf).masked_fill_(agree, 0)
            ours = ours.nan_to_num(0, 0, 0)
        largest = ours.abs().amax(1, keepdim=True).clamp_(min=max(least_scale, 1e-300))
        error = error.sub_(slack).clamp_(min=0).div_(largest)
        mean_square = (ours / largest).square_().mean(1).clamp_(min=1 / ours.shape[1])
        yield error, error.square().mean(1) / mean_square.maximum((least_scale / largest[:, 0]).square_())


def measure(got: torch.Tensor, exact: torch.Tensor, slack: float, least_scale: float = 0.0) -> Error:
    if not exact.numel():
        return Error(0.0, 0.0)
    parts = [(float(error.max()), float(squares.sum())) for error, squares in _relative(got, exact, slack, least_scale)]
    return Error(max(worst for worst, _ in parts), math.sqrt(sum(total for _, total in parts) / len(as_rows(exact))))


def excess(got: torch.Tensor, expected: Expected) -> float:
    """Returns the error as a multiple of the budget. More than 1 means that the output is wrong."""
    if not expected.dtype.is_floating_point:
        return math.inf if wrong_elements(got, expected).any() else 0.0
    error = measure(got, expected.exact, expected.slack, expected.least_scale)
    return max(error.worst / expected.budget.worst, error.rms / expected.budget.rms)


def wrong_elements(got: torch.Tensor, expected: Expected) -> torch.Tensor:
    if not expected.dtype.is_floating_point:
        got = got.to(expected.exact.device)
        wrong = [got != right for right in (expected.exact, *expected.also_right)]
        if expected.ranking is None:
            return torch.stack(wrong).all(0)
        # Elements of several right answers may together name an index twice, so one answer must fit a whole ranking.
        ranking, wrong = expected.ranking, [~expected.ranking.accepts(got).to(got.device), *wrong]
        rows = [each.reshape(ranking.indices.shape).any(ranking.dim, keepdim=True) for each in wrong]
        return (torch.stack(rows).all(0) & wrong[0].reshape(ranking.indices.shape)).reshape(got.shape)
    errors = torch.cat(
        [error for error, _ in _relative(got, expected.exact, expected.slack, expected.least_scale)]
    ).reshape(got.shape)
    over = errors > expected.budget.worst
    return over if over.any() else errors > errors.max() / 4
