"""Decides whether the judge's verdict covers a call: it does if the problem's `inputs` could make the arguments."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from .problem import Problem, Shape

ALIGNMENT_BYTES = 16
"""The width of the widest vector load. A kernel may rely on as much of this alignment as the judged tensors had."""
INT32_ELEMENTS = 2**31


def numbers_of(args: Sequence[Any]) -> dict[str, Any]:
    """Returns every tensor size and Python value by key. "2.0" is the first size, or the first item, of argument 2."""
    found: dict[str, Any] = {}
    for position, value in enumerate(args):
        parts = value.shape if isinstance(value, torch.Tensor) else value if isinstance(value, tuple | list) else None
        if parts is None:
            found[str(position)] = value
        else:
            found |= {f"{position}.{place}": part for place, part in enumerate(parts)}
    return found


def span(tensor: torch.Tensor) -> int:
    """Returns the number of elements of storage from a tensor's first element to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def why_not(problem: Problem, spec: dict[str, Any], args: Sequence[Any]) -> str | None:
    names = [argument["name"] for argument in spec["arguments"]]
    for argument, value in zip(spec["arguments"], args, strict=True):
        if isinstance(value, torch.Tensor):
            if value.dim() != argument["rank"]:
                return f"`{argument['name']}` has {value.dim()} dimensions, and the kernel takes {argument['rank']}"
            if span(value) >= INT32_ELEMENTS > spec["largest_span"]:
                return f"`{argument['name']}` needs 64-bit offsets, and the kernel was judged on smaller tensors"
    numbers, reasons = numbers_of(args), []
    for shape in _shapes(spec, numbers):
        if not problem.allows(shape):
            reasons.append(f"the problem does not allow the shape {shape}")
            continue
        is_timed = any(shape == each["shape"] for each in spec["shapes"])
        if large := next(
            (each for each in spec["limits"] if not is_timed and _elements(each, shape) >= INT32_ELEMENTS), None
        ):
            reasons.append(
                f"the kernel's `{large['tensor']}` needs 64-bit offsets, and it was judged on smaller tensors"
            )
            continue
        try:
            expected = problem.sketch(shape)
        except Exception as error:
            reasons.append(f"the problem has no inputs of the shape {shape} ({error})")
            continue
        found = (
            _difference(names[position], position, given, wanted, spec["drawn"])
            for position, (given, wanted) in enumerate(zip(args, expected, strict=True))
        )
        if (reason := next(filter(None, found), None)) is None:
            return None
        reasons.append(reason)
    return reasons[0]


def _elements(limit: dict[str, Any], shape: Shape) -> float:
    """Returns an upper bound on the elements of one of the kernel's tensors, such as an output or a scratch tensor."""
    return limit["factor"] * math.prod(
        max(shape[axis], least) ** power for axis, (power, least) in limit["powers"].items()
    )


def _shapes(spec: dict[str, Any], numbers: dict[str, Any]) -> list[Shape]:
    """Returns the shapes that the arguments might have. Axes that are fixed or cannot be read keep a timed size."""
    shapes: list[Shape] = []
    for timed in spec["shapes"] + spec["checked_shapes"]:
        shape = dict(timed["shape"])
        for axis, (key, slope, offset, times) in timed["axes"].items():
            if isinstance(numbers.get(key), int):
                shape[axis] = round((numbers[key] - offset) / slope / (max(shape[times], 1) if times else 1))
        if shape not in shapes:
            shapes.append(shape)
    return shapes


def _difference(name: str, position: int, given: Any, wanted: Any, drawn: list[str]) -> str | None:
    """Returns how an argument differs from what `inputs` makes, or None. Values that it draws at random may differ."""
    ours, theirs = (numbers_of([None] * position + [value]) for value in (given, wanted))
    same = ours.keys() == theirs.keys() and all(ours[key] == theirs[key] or key in drawn for key in ours)
    if not isinstance(wanted, torch.Tensor):
        return None if same else f"`{name}` is {given!r}, and the kernel was judged with {wanted!r}"
    if not same:
        return f"`{name}` has the sizes {list(given.shape)}, where the kernel takes {list(wanted.shape)}"
    strides = zip(given.shape, given.stride(), wanted.stride(), strict=True)
    if not (given.is_contiguous() if wanted.is_contiguous() else all(n == 1 or a == b for n, a, b in strides)):
        return f"`{name}` has the strides {given.stride()}, where the kernel takes {wanted.stride()}"
    offset_bytes = wanted.storage_offset() * wanted.element_size() % ALIGNMENT_BYTES
    if given.data_ptr() % ALIGNMENT_BYTES not in (0, offset_bytes):
        return f"`{name}` does not start on a multiple of {ALIGNMENT_BYTES} bytes"
    return None


def overlap(args: Sequence[Any], written: Sequence[int]) -> bool:
    """Returns whether an argument that is written in place may alias another. None did when the kernel was judged."""
    extents = {
        position: (value.data_ptr(), value.data_ptr() + span(value) * value.element_size())
        for position, value in enumerate(args)
        if isinstance(value, torch.Tensor)
    }
    return any(
        extents[one][0] < extents[other][1] and extents[other][0] < extents[one][1]
        for one, other in itertools.product(written, extents)
        if one != other
    )
