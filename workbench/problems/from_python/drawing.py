"""Writes an `inputs` function that draws tensors of any size with the examples' dtypes, layouts and ranges."""

from typing import Any

import torch

from workbench.errors import UserError
from workbench.problems.from_python.axes import InferredAxes
from workbench.problems.from_python.source import FunctionSource

MAX_WRITTEN_VALUES = 4096
SAMPLE = 2**22
MASKED = -1e4
"""The threshold at or below which a repeated value is taken for a mask's minus infinity."""


class Drawing:
    """The source of `inputs`. It adds masks to `keep`, and marks axes `fixed` where a layout or literal needs it."""

    def __init__(self, examples: dict[str, Any], axes: InferredAxes, keep: list[str], source: FunctionSource) -> None:
        self._axes, self._source, self.keep = axes, source, list(keep)
        floats = [each.dtype for each in examples.values() if isinstance(each, torch.Tensor) and _is_float(each)]
        self.dtype = next((each for each in floats if each.itemsize > 1), torch.float32)
        lines = []
        for name, each in examples.items():
            made = self._tensor(name, each.detach()) if isinstance(each, torch.Tensor) else source.expression(each)
            lines.append(f"        {made},  # {name}")
        parameters = ", ".join([*axes.sizes, "dtype", "device"])
        self.text = "\n".join([f"def inputs({parameters}):", "    return (", *lines, "    )"])

    def _fix(self, axis: str | None) -> None:
        if axis and axis not in self._axes.fixed:
            self._axes.fixed.append(axis)

    def _tensor(self, name: str, example: torch.Tensor) -> str:
        axes = [self._axes.of_slot.get((name, dim)) for dim in range(example.dim())]
        dtype = "dtype" if example.dtype == self.dtype else str(example.dtype)
        if name in self.keep or _is_offsets(example):
            if example.numel() > MAX_WRITTEN_VALUES or example.is_meta or not example.is_contiguous():
                raise UserError(
                    f"The values of `{name}` cannot be written out: that takes a contiguous tensor of at most "
                    f"{MAX_WRITTEN_VALUES} values. Use workbench.write_problem, and compute them in its `inputs`."
                )
            for axis in (*axes, None if _is_float(example) else self._indexed_axis(name, example, ends=True)):
                self._fix(axis)
            return f"torch.tensor({self._source.expression(example.tolist())}, dtype={dtype}, device=device)"

        sizes = [axis or "1" for axis in axes]
        if example.is_contiguous():
            return self._values(name, example, sizes, dtype)
        # Draw the tensor in memory order, padded as its strides say, and take the same view of it.
        order = sorted(range(example.dim()), key=lambda dim: -example.stride()[dim])
        stored = [dim for dim in order if example.stride(dim) and example.shape[dim] > 1]
        whole, cuts = [sizes[dim] if dim in stored else "1" for dim in range(example.dim())], ""
        for outer, dim in zip([None, *stored], stored, strict=False):
            width, rest = divmod(example.stride(outer), example.stride(dim)) if outer is not None else (0, 0)
            if rest or 0 < width < example.shape[dim] or example.stride(stored[-1]) != 1:
                raise UserError(f"`{name}` has the strides {example.stride()}. Give it with .contiguous().")
            if width > example.shape[dim]:
                self._fix(axes[dim])
                whole[dim], cuts = str(width), cuts + f".narrow({dim}, 0, {sizes[dim]})"
        text = self._values(name, example, [whole[dim] for dim in order], dtype)
        text = f"({text})" + (
            f".permute({[order.index(dim) for dim in sorted(order)]})" if order != sorted(order) else ""
        )
        return text + cuts + (f".expand({', '.join(sizes)})" if 0 in example.stride() else "")

    def _values(self, name: str, example: torch.Tensor, sizes: list[str], dtype: str) -> str:
        shape = f"({', '.join(sizes)}{',' * (len(sizes) == 1)})"
        if example.is_meta and not _is_float(example):
            raise UserError(f"`{name}` is on the meta device, and its values matter. Give a real tensor.")
        if example.dtype == torch.bool:
            return f"torch.rand({shape}, device=device) < {example.sum().item() / example.numel():.2g}"
        values = torch.empty(0) if example.is_meta else example.flatten()[:: example.numel() // SAMPLE | 1].double()
        lowest = values.min().item() if values.numel() else 0
        # Look for a marker value: a mask's minus infinity, or a negative label that means "ignore".
        marked = values == lowest if _is_float(example) else values < 0
        is_marker = (
            (lowest <= MASKED and marked.sum() > 1) if _is_float(example) else _has_one_negative(example, values)
        )
        if _is_float(example):
            text = _floats(values[~marked] if is_marker else values, shape, example.dtype, dtype)
        else:
            low, axis = 0 if is_marker else int(example.min()), self._indexed_axis(name, example, ends=False)
            bounds = f"0, {axis}" if axis and low >= 0 else f"{low}, {int(example.max()) + 1}"
            text = f"torch.randint({bounds}, {shape}, dtype={dtype}, device=device)"
        if not is_marker:
            return text
        self.keep += [name] if _is_float(example) else []
        marker = self._source.expression(lowest if _is_float(example) else int(lowest))
        return f"({text}).masked_fill(torch.rand({shape}, device=device) < {marked.double().mean():.2g}, {marker})"

    def _indexed_axis(self, name: str, example: torch.Tensor, *, ends: bool) -> str | None:
        """Returns the shortest axis that the values could index (or slice, if `ends`), preferring other tensors'."""
        if example.dtype not in (torch.int32, torch.int64):
            return None
        own = {axis for (owner, _), axis in self._axes.of_slot.items() if owner == name}
        sizes, highest = self._axes.sizes, int(example.max())
        fitting = [axis for axis, size in sizes.items() if size > highest - ends]
        return min(fitting, key=lambda axis: (axis in own, sizes[axis]), default=None)


def _is_float(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point()


def _is_offsets(example: torch.Tensor) -> bool:
    """Returns whether a tensor looks like offsets, as of packed sequences, which random numbers cannot replace."""
    if example.dtype not in (torch.int32, torch.int64) or example.dim() != 1 or example.is_meta:
        return False
    return (
        1 < len(example) <= MAX_WRITTEN_VALUES
        and int(example[0]) == 0 < int(example[-1])
        and bool((example.diff() >= 0).all())
    )


def _has_one_negative(example: torch.Tensor, values: torch.Tensor) -> bool:
    return example.itemsize >= 4 and len(values[values < 0].unique()) == 1 and bool(values.max() > 0)


def _floats(values: torch.Tensor, shape: str, actual: torch.dtype, dtype: str) -> str:
    values = values[values.abs() < 1e30]  # An example from torch.empty may hold huge values or NaN.
    kind, scale, offset = "randn", 1.0, 0.0
    if len(values) and values.min() >= 0:  # It may be a variance or a probability.
        kind, low, high = "rand", values.min().item(), values.max().item()
        scale, offset = (high - low, low) if high > low else (high or 1.0, high / 2)
    elif len(values) > 1:
        scale, offset = values.std().item() or 1.0, values.mean().item()
    made = f"torch.{kind}({shape}, dtype={dtype if actual.itemsize > 1 else 'torch.float32'}, device=device)"
    made += f" * {scale:.2g}" if abs(scale - 1) > 0.1 else ""
    made += f" + {offset:.2g}" if abs(offset) > 0.1 * scale else ""
    return made if actual.itemsize > 1 else f"({made}).to({dtype})"
