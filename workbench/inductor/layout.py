"""Infers which sizes and strides of a problem's tensors vary with its axes, by comparing a few shapes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from workbench.records import Shape

_TAKEN = re.compile(r"(buf|ps|s|arg)\d+(_1)?")
_BUILT_IN = (
    "BLOCK ROWS COLUMNS num_warps device run tl torch triton math min max abs float int round _launch _view _laid_out "
    "_convolution _attention _constant functools sizes"
)


class Names:
    """Gives out names that collide neither with each other nor with those in Inductor's code."""

    def __init__(self) -> None:
        self._used = set(_BUILT_IN.split())

    def take(self, wanted: str) -> str:
        name = re.sub(r"\W|^(?=\d)", "_", wanted)
        name = f"_{name}" if _TAKEN.fullmatch(name) else name
        stem, count = name, 1
        while name in self._used:
            name, count = f"{stem}_" if count == 1 else f"{stem}_{count}", count + 1
        self._used.add(name)
        return name


@dataclass(frozen=True)
class Size:
    name: str
    values: tuple[int, ...]
    """The size at each of the shapes that were compared."""

    @property
    def example(self) -> int:
        return self.values[0]


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: torch.dtype
    sizes: list[Size | int]
    strides: list[list[Size | int]]
    """Each dimension's stride, as a list of factors to multiply."""


@dataclass(frozen=True)
class Plain:
    """An argument that is not a tensor."""

    name: str
    value: Any


@dataclass
class Layout:
    shapes: list[Shape]
    """The shapes to compare. The first gives example sizes. Sizes equal in all of them are assumed always equal."""
    names: Names = field(default_factory=Names)
    _sizes: dict[tuple[int, ...], Size] = field(default_factory=dict)

    def describe(self, name: str, values: Sequence[Any]) -> Tensor | Plain:
        """Returns the symbolic description of one argument, given its value at each of the shapes."""
        first = values[0]
        if not isinstance(first, torch.Tensor):
            return Plain(name, first)
        if any(each.dim() != first.dim() for each in values):
            raise ValueError(f"the number of dimensions of `{name}` changes with the shape")
        dims = range(first.dim())
        sizes = [self._size(tuple(each.shape[dim] for each in values), f"{name}_size{dim}") for dim in dims]
        strides: dict[int, list[Size | int]] = {}
        dense: dict[int, list[Size | int]] = {1: [], 0: [0]}
        for dim in sorted(dims, key=lambda dim: (first.stride(dim), -dim)):
            stride = first.stride(dim)
            if stride not in dense:
                dense[stride] = [self._size(tuple(each.stride(dim) for each in values), f"{name}_stride{dim}")]
            strides[dim] = dense[stride]
            dense.setdefault(stride * first.shape[dim], [*strides[dim], sizes[dim]])
        return Tensor(name, first.dtype, sizes, [strides[dim] for dim in dims])

    def _size(self, values: tuple[int, ...], name: str) -> Size | int:
        if len(set(values)) == 1:
            return values[0]
        if values not in self._sizes:
            axes = (axis for axis in self.shapes[0] if tuple(shape[axis] for shape in self.shapes) == values)
            self._sizes[values] = Size(self.names.take(next(axes, name)), values)
        return self._sizes[values]
