"""Runs a reference on chunks of its inputs to save memory, along axes on which the chunks prove independent."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from workbench.problems.modes import WholeRecurrence
from workbench.problems.outline import Meter
from workbench.problems.problem import to_meta

Function = Callable[[list[Any]], list[torch.Tensor]]


@dataclass(frozen=True)
class Split:
    """The dimension that one axis of the problem occupies in each argument and each output."""

    inputs: list[int | None]
    outputs: list[int]

    def size(self, values: list[Any]) -> int:
        return next(value.shape[dim] for value, dim in zip(values, self.inputs, strict=True) if dim is not None)

    def run(self, function: Function, values: list[Any]) -> list[torch.Tensor]:
        pairs = list(zip(values, self.inputs, strict=True))
        halves = [function([v if dim is None else v.tensor_split(2, dim)[half] for v, dim in pairs]) for half in (0, 1)]
        return [torch.cat(parts, dim) for *parts, dim in zip(*halves, self.outputs, strict=True)]


def find_split(function: Function, shorter: list[Any], longer: list[Any]) -> Split | None:
    """Tests the one axis in which two small input sets differ. Causal attention splits by head but not by position."""

    def changed(before: Any, after: Any) -> list[int]:
        if not isinstance(before, torch.Tensor):
            return []
        return [dim for dim, (one, other) in enumerate(zip(before.shape, after.shape, strict=True)) if one != other]

    whole = function(longer)
    inputs, outputs = list(map(changed, shorter, longer)), list(map(changed, function(shorter), whole))
    if any(len(dims) > 1 for dims in inputs) or not any(inputs) or any(len(dims) != 1 for dims in outputs):
        return None
    split = Split([dims[0] if dims else None for dims in inputs], [dims[0] for dims in outputs])
    try:
        pieces = split.run(function, longer)
    except (RuntimeError, IndexError, ValueError, AssertionError):
        return None
    same = (
        a.shape == b.shape and torch.allclose(a.double(), b.double(), 1e-9, 1e-12, True)
        for a, b in zip(pieces, whole, strict=True)
    )
    return split if all(same) else None


def in_pieces(
    function: Function, values: list[Any], splits: Callable[[], list[Split]], limit_bytes: float
) -> list[torch.Tensor]:
    """Runs `function` in chunks, halving the inputs until a dry run on meta tensors fits or nothing can be halved."""
    if _peak_bytes(function, values) > limit_bytes:
        split = max(splits(), key=lambda each: each.size(values), default=None)
        if split and split.size(values) > 1:
            return split.run(lambda part: in_pieces(function, part, splits, limit_bytes), values)
    return function(values)


def _peak_bytes(function: Function, values: list[Any]) -> int:
    with Meter() as meter, WholeRecurrence():
        try:
            function([to_meta(value) for value in values])
        except Exception:  # A reference that needs real values is run whole.
            return 0
    return meter.peak_bytes
