"""Computes the error budget: how much error a correct kernel may have in one output. docs/judge.md says why."""

import functools
import math
from dataclasses import dataclass

import torch

from workbench.judge.compare import Error, Expected, measure

FLOAT32_EPS = 2.0**-23
TF32_EPS = 2.0**-10
MANY = 2**14
ENOUGH_CODES = 1024
"""The number of FP8 values from which the RMS of their rounding errors hardly depends on luck."""
FP8_NOISE = 2.0**-6
"""The RMS error above which rounding to FP8 dominates. For e4m3 it is about 2.6%."""
LOST = 0.5
"""The error in PyTorch's own result, as a fraction of a row's largest element, above which a case is dropped."""
CANCELLED = 2.0**-10
"""The ratio of rounding noise to a gradient's RMS at which the whole gradient counts as lost to cancellation."""


def gradient_scale(exact: torch.Tensor, rounded: torch.Tensor | None, dtype: torch.dtype) -> float:
    """Returns the least scale for a gradient's rows, which often cancel, so that their size understates a fair error.

    If the whole gradient cancels, the noise in `rounded`, where every step was rounded, shows how large the terms were.
    """

    def rms(tensor: torch.Tensor) -> float:
        return float(torch.linalg.vector_norm(tensor.nan_to_num(0, 0, 0))) / math.sqrt(max(tensor.numel(), 1))

    size, noise = rms(exact), 0.0 if rounded is None else rms(rounded - exact)
    return size if noise < CANCELLED * size else max(size, 8 * noise / torch.finfo(dtype).eps)


@dataclass
class Yardstick:
    exact: torch.Tensor
    own: torch.Tensor
    """PyTorch's result in the problem's dtype."""
    ordinary: torch.Tensor
    """PyTorch's result on ordinary input values, which shows the usual magnitude of the output."""
    jittered: list[torch.Tensor]
    """Exact results for inputs that are perturbed by one rounding error of the working precision."""
    unlucky: list[torch.Tensor]
    """Other results that PyTorch could have given with less lucky rounding. Only tiny outputs have them."""
    terms: float
    """An upper bound on the number of terms in the longest sum."""
    working_eps: float
    least_scale: float = 0.0
    quantises: bool = False
    """Whether the reference rounds to FP8, in its output or on the way."""

    @functools.cached_property
    def slack(self) -> float:
        typical = float(self.ordinary.double().nan_to_num(0, 0, 0).abs().mean()) if self.own.numel() else 0.0
        limits = torch.finfo(self.own.dtype)
        # GPUs flush float32's subnormal numbers to zero, and keep those of the types with a small range.
        underflow = limits.tiny * (limits.eps if limits.tiny > 1e-30 else 1)
        return 4 * min(self.working_eps, FLOAT32_EPS) * typical + underflow

    @functools.cached_property
    def own_error(self) -> Error:
        return measure(self.own, self.exact, self.slack, self.least_scale)

    @property
    def is_lost(self) -> bool:
        return self.own.is_floating_point() and self.own_error.worst > LOST

    def expected(self, tolerance: float) -> Expected:
        if not self.own.is_floating_point():
            return Expected(self.exact, self.own.dtype, also_right=(self.own, *self.jittered, *self.unlucky))
        # When terms are added in sequence, as on GPUs, a float32 sum's error grows with the square root of its length.
        growth = max(1.0, math.sqrt(self.terms) / 4 * FLOAT32_EPS / max(self.working_eps, FLOAT32_EPS))
        eps = max(torch.finfo(self.own.dtype).eps, self.working_eps * growth)
        # In a narrow dtype, the final rounding is nearly all of a correct kernel's error, so less margin is needed.
        factor = tolerance * (6 if eps < 2**-11 else 3 if eps < 2**-4 else 1)
        # Over many elements, PyTorch's own error is known well enough for a lower floor.
        floor = (
            Error(1.25 * eps, eps / 4) if self.own.itemsize == 2 and self.own.numel() >= MANY else Error(2 * eps, eps)
        )
        errors = [
            self.own_error,
            floor,
            *self._errors(self.unlucky, 1),
            *self._errors(self.jittered, growth),
        ]
        budget = Error(factor * max(error.worst for error in errors), factor * max(error.rms for error in errors))
        if self.quantises and self.own.numel() >= ENOUGH_CODES and self.own_error.rms > FP8_NOISE:
            # That rounding is nearly all of the error, and every right kernel has it. Truncation doubles it.
            others = max([0.0, *(error.rms for error in errors[2:])])
            budget = Error(budget.worst, min(budget.rms, tolerance * 1.4 * self.own_error.rms + factor * others))
        return Expected(self.exact, self.own.dtype, budget, self.slack, least_scale=self.least_scale)

    def _errors(self, results: list[torch.Tensor], growth: float) -> list[Error]:
        errors = (measure(result, self.exact, self.slack, self.least_scale) for result in results)
        return [Error(growth * error.worst, growth * error.rms) for error in errors if math.isfinite(error.worst)]
