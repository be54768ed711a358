"""The input distributions that a candidate is tested on, besides the one that the problem's `inputs` gives."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from workbench.harness.wire import bytes_of


@dataclass(frozen=True)
class Values:
    description: str
    change: Callable[[torch.Tensor], torch.Tensor]
    suspect: str = ""
    """A hint at the usual cause of a failure that shows on these values and not on ordinary ones."""
    first_only: bool = False
    """Whether only the first argument is changed, because a product of two such values would swamp float32."""


def _rows(x: torch.Tensor, draw: Callable[..., torch.Tensor]) -> torch.Tensor:
    return draw((*x.shape[:-1], 1) if x.dim() else (), device=x.device)


def _zero_rows(x: torch.Tensor) -> torch.Tensor:
    return torch.randn_like(x) * (_rows(x, torch.rand) < 0.6 if x.dim() > 1 else 1)


def _rising(x: torch.Tensor) -> torch.Tensor:
    """Returns values that rise along the last two axes, so that a running maximum keeps changing."""
    ramps = [torch.linspace(-1, 1, size, device=x.device) for size in x.shape[-2:]]
    ramp = ramps[0][:, None] + ramps[1] if len(ramps) == 2 else ramps[0] if ramps else 0
    return torch.randn_like(x) + 2 * ramp


def _outliers(x: torch.Tensor) -> torch.Tensor:
    """Puts an outlier in each row, so that every part of a row decides some result. The first row's is at its end."""
    fresh = torch.randn_like(x)
    if x.dim() == 0:
        return fresh
    places = _rows(x, torch.rand)
    if x.dim() > 1:
        places.view(-1)[:1] = 1
    return fresh.scatter(-1, (places * x.shape[-1]).long().clamp(max=x.shape[-1] - 1), max(30.0, x.shape[-1] ** 0.5))


def _alike(x: torch.Tensor) -> torch.Tensor:
    """Returns nearly equal terms. They round alike at each step of a low-precision sum, so the errors do not cancel."""
    return (torch.rand(x.shape[-1:], device=x.device) + 1) * (0.99 + 0.02 * torch.rand_like(x))


def _masked(x: torch.Tensor) -> torch.Tensor:
    """Bans a row's beginning, its end or scattered elements, in turn. At least one element of each row is left."""
    at, number = torch.arange(x.shape[-1], device=x.device), torch.arange(x[..., :1].numel(), device=x.device)
    number = number.view(*x.shape[:-1], 1)
    left = (torch.where(number == 0, 1.0, _rows(x, torch.rand)) * (x.shape[-1] - 1)).long()
    banned = torch.where(number % 3 == 0, at < left, torch.where(number % 3 == 1, at > left, torch.rand_like(x) < 0.5))
    return x.masked_fill(banned & (at != left), -torch.inf)


MASKED = "masked"
"""The kind of values that is tried only in the arguments that `workbench.judge.masks` picks."""
_ASSUMED = "The kernel assumes something about the values, such as a sign or a weight of ones."
_SMALL = "Look for a missing or misplaced epsilon, or an underflow."
_LARGE = "Look for an overflow, a maximum that is not subtracted, or a finite stand-in for -inf."
KINDS = {
    "given": Values("values as `inputs` gives them", lambda x: x),
    "redrawn": Values("every argument redrawn from a normal distribution", torch.randn_like, _ASSUMED),
    "positive": Values("positive values", lambda x: torch.rand_like(x) + 0.25, "Look for a sum that loses precision."),
    "alike": Values("positive rows that are nearly alike", _alike, "Look for a sum that loses precision."),
    "negative": Values("negative values", lambda x: -torch.rand_like(x) - 0.25, _ASSUMED),
    "tiny": Values("every argument scaled by 0.001", lambda x: x * 1e-3, _SMALL),
    "small": Values("every argument scaled by 0.01", lambda x: x * 1e-2),
    "wide": Values("every argument scaled by 4", lambda x: x * 4),
    "large": Values("every argument scaled by 100", lambda x: x * 100, _LARGE),
    "huge": Values("every argument scaled by 1000", lambda x: x * 1000, _LARGE),
    "above": Values("every argument offset by +100", lambda x: x + 100, _LARGE[:-1] + ", or cancellation."),
    "below": Values(
        "every argument offset by -200",
        lambda x: x - 200,
        "Look for a maximum that starts at 0, is not subtracted or takes in padding lanes (they need other=-inf).",
    ),
    "far below": Values(
        "the first argument offset by -30000", lambda x: x - 30000, "Look for a finite stand-in for -inf.", True
    ),
    "zero rows": Values("rows of zeros", _zero_rows, _SMALL),
    "zeros": Values("all zeros", torch.zeros_like, _SMALL),
    "rising": Values(
        "values that rise along each row", _rising, "Look at the rescaling when a running maximum changes."
    ),
    "outliers": Values("one outlier in each row", _outliers, "Look for elements that a maximum or a sum leaves out."),
    MASKED: Values(
        "logits masked with -inf", _masked, "Look for -inf taken from -inf, where a whole tile is masked, or 0 * -inf."
    ),
    "mixed": Values(
        "rows of very different scales", lambda x: torch.randn_like(x) * 10 ** (3 * _rows(x, torch.rand) - 2)
    ),
}


def apply(kind: str, tensors: list[torch.Tensor]) -> None:
    """Changes the tensors to the given kind of values in place, so that their layouts are kept."""
    if kind == "given":
        return
    for tensor in tensors[:1] if KINDS[kind].first_only else tensors:
        if any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)):
            tensor = bytes_of(tensor).view(tensor.dtype)
        tensor.copy_(KINDS[kind].change(tensor if tensor.dtype == torch.float64 else tensor.float()))
