"""`Problem`, with which a user describes an operator. docs/problems.md has examples."""

import copy
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch

from workbench.errors import ProblemError
from workbench.problems import gradients
from workbench.problems.task_format import Task
from workbench.records import ALLOWS, Allow, Shape


@dataclass(kw_only=True)
class Problem:
    """An operator to optimise: its PyTorch reference, its inputs, and the shapes at which kernels are timed.

    Args:
        reference: The operator in plain PyTorch. It returns a tensor or a tuple of tensors.
        inputs: Returns the reference's arguments. It takes one keyword for each axis, `dtype` and `device`.
        shapes: The shapes to time, such as `[{"rows": 8192, "cols": 4096}]`. The judge checks other sizes too.
        fixed: The axes that only ever have their sizes from `shapes`.
        dtype: The dtype that is passed to `inputs`.
        tf32: Whether float32 matrix products may use TF32, in candidates and baselines alike.
        valid: A function of the axes that says whether a shape is legal.
        multiple_of: The number that an axis's size must be a multiple of, such as `{"cols": 8}`.
        at_least: The smallest legal size of an axis, such as `{"length": 5}`. The default is 1.
        at_most: The largest legal size of an axis, or the axis that bounds it, such as `{"length": "capacity"}`.
        check_shapes: More shapes to check correctness on, whatever they cost.
        keep: Names or positions of floating-point arguments, such as masks, whose values the judge must not vary.
        mutates: Names or positions of arguments that are written in place. They are compared like outputs.
        buffers: Names or positions of arguments that are only room for results, which a candidate may write.
        backward: Whether the backward pass is checked and timed too.
        allow: What a candidate may do beyond the strict rules: any of `library`, `torch` and `overwrite`.
        baselines: More implementations to time, by name, beside eager PyTorch and `torch.compile`.
        flops: A function of the axes that gives the least FLOPs, for the roofline. By default, the matrix FLOPs.
        bytes: A function of the axes that gives the least bytes moved. By default, each input and output once.
        weights: How much each shape counts in the geometric mean. By default all count equally.
        cache: `cold` flushes L2 before each timed call, and `warm` does not.
        tolerance: A factor on the error budget. Any value but 1 is shown as a warning in every report.
    """

    reference: Callable[..., Any]
    inputs: Callable[..., Any]
    shapes: list[Shape]
    fixed: Sequence[str] = ()
    dtype: torch.dtype = torch.float32
    tf32: bool = False
    valid: Callable[..., bool] | None = None
    multiple_of: dict[str, int] = field(default_factory=dict)
    at_least: dict[str, int] = field(default_factory=dict)
    at_most: dict[str, int | str] = field(default_factory=dict)
    check_shapes: Sequence[Shape] = ()
    keep: Sequence[str | int] = ()
    mutates: Sequence[str | int] = ()
    buffers: Sequence[str | int] = ()
    backward: bool = False
    allow: Sequence[Allow] = ()
    baselines: dict[str, Callable[..., Any]] = field(default_factory=dict)
    flops: Callable[..., float] | None = None
    bytes: Callable[..., float] | None = None
    weights: Sequence[float] = ()
    cache: Literal["cold", "warm"] = "cold"
    tolerance: float = 1.0

    file: Path | None = field(default=None, init=False)
    """The file that the problem was loaded from."""
    task: Task | None = field(default=None, init=False)
    """The task in another project's format, such as KernelBench's, that the problem was made from."""

    def __post_init__(self) -> None:
        _require(callable(self.reference) and callable(self.inputs), "`reference` and `inputs` must be functions")
        example = '`shapes` must be a list such as [{"rows": 8192, "cols": 4096}]'
        _require(isinstance(self.shapes, list | tuple) and len(self.shapes) > 0, example)
        for shape in (*self.shapes, *self.check_shapes):
            _require(
                isinstance(shape, dict) and all(type(n) is int and n > 0 for n in shape.values()),
                f"{example}, with whole sizes of 1 or more",
            )
            _require(shape.keys() == self.shapes[0].keys(), f"every shape must have the same axes, and {shape} differs")
        for name in ("fixed", "keep", "mutates", "buffers", "allow"):
            _require(not isinstance(getattr(self, name), str), f"`{name}` must be a list of names")
        for name in self.allow:
            _require(name in ALLOWS, f"`allow` names {name!r}, and may name {', '.join(ALLOWS)}")
        bounds = [bound for bound in self.at_most.values() if not isinstance(bound, int)]
        for axis in (*self.fixed, *self.multiple_of, *self.at_least, *self.at_most, *bounds):
            _require(axis in self.shapes[0], f"{axis!r} is not an axis; the axes are {', '.join(self.shapes[0])}")
        for name in ("multiple_of", "at_least"):
            _require(
                all(type(n) is int and n > 0 for n in getattr(self, name).values()), f"`{name}` needs whole numbers"
            )
        for shape in (*self.shapes, *self.check_shapes):
            for axis, least in self.at_least.items():
                _require(shape[axis] >= least, f"the shape {shape} is too small: {axis} must be at least {least}")
            _require(self.allows(shape), f"the shape {shape} breaks `valid`, `multiple_of` or `at_most`")
        self.weights = list(self.weights) or [1.0] * len(self.shapes)
        _require(
            len(self.weights) == len(self.shapes) and min(self.weights) > 0,
            "`weights` needs one positive number per shape",
        )
        _require(isinstance(self.dtype, torch.dtype), "`dtype` must be one of PyTorch's, such as torch.bfloat16")
        _require(self.cache in ("cold", "warm"), '`cache` must be "cold" or "warm"')
        _require(self.tolerance > 0, "`tolerance` must be a positive factor")
        _require(
            isinstance(self.baselines, dict) and all(map(callable, self.baselines.values())),
            "`baselines` must map names to functions",
        )
        _require(
            all(each is None or callable(each) for each in (self.flops, self.bytes)),
            "`flops` and `bytes` must be functions of the axes",
        )
        self.positions([*self.keep, *self.mutates, *self.buffers])

    @property
    def argument_names(self) -> list[str]:
        try:
            return list(inspect.signature(self.reference).parameters)
        except ValueError:  # PyTorch's built-in functions have no signature.
            return []

    def name_of(self, position: int) -> str:
        names = self.argument_names
        return f"argument {position}" + (f" (`{names[position]}`)" if position < len(names) else "")

    def positions(self, arguments: Sequence[str | int]) -> list[int]:
        names = self.argument_names
        for each in arguments:
            _require(
                isinstance(each, int) or each in names,
                f"{each!r} is not an argument of the reference ({', '.join(names)})",
            )
        return [each if isinstance(each, int) else names.index(each) for each in arguments]

    def allows(self, shape: Shape) -> bool:
        aligned = all(shape[axis] % unit == 0 for axis, unit in self.multiple_of.items())
        large_enough = all(shape[axis] >= least for axis, least in self.at_least.items())
        small_enough = all(shape[axis] <= self.most(axis, shape) for axis in self.at_most)
        return aligned and large_enough and small_enough and (self.valid is None or bool(self.valid(**shape)))

    def most(self, axis: str, shape: Shape) -> int:
        """Returns the largest size that `at_most` allows for an axis, given the others' sizes."""
        return shape[bound] if isinstance(bound := self.at_most[axis], str) else bound

    def step(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Returns the reference or a baseline as it is judged and timed: a function of what `make_inputs` returns."""
        return gradients.forward_and_backward(function, self.positions(self.mutates)) if self.backward else function

    def arguments_in(self, values: list[Any]) -> list[Any]:
        """Returns the values from `make_inputs` that `run` is given, without the upstream gradients."""
        return gradients.arguments_of(values) if self.backward else values

    def make_inputs(self, shape: Shape, device: str) -> list[Any]:
        arguments = self._make_arguments(shape, device)
        if not self.backward:
            return arguments
        try:
            outputs = as_outputs(self.reference(*(given := list(map(to_meta, arguments)))))
        except Exception:  # The reference may need real values.
            outputs = as_outputs(self.reference(*(given := copy.deepcopy(arguments))))
        kept, mutates = self.positions([*self.keep, *self.buffers]), self.positions(self.mutates)
        values = gradients.with_upstream(
            arguments, outputs, [given[at] for at in mutates if at not in kept], kept, device
        )
        _require(bool(gradients.wanted_of(values)), "`backward=True` needs a floating-point argument outside `keep`")
        return values

    def _make_arguments(self, shape: Shape, device: str) -> list[Any]:
        made = self.inputs(**shape, dtype=self.dtype, device=device)
        values = list(made) if isinstance(made, tuple | list) else [made]
        for position, value in enumerate(values):
            parts = value if isinstance(value, tuple | list) else [value]
            plain = all(part is None or isinstance(part, bool | int | float | str) for part in parts)
            _require(
                plain or isinstance(value, torch.Tensor),
                f"argument {position} from `inputs` is a {type(value).__name__}; give tensors and plain Python values",
            )
        return [value.detach() if isinstance(value, torch.Tensor) else value for value in values]


def as_outputs(result: Any) -> list[torch.Tensor]:
    outputs = [] if result is None else list(result) if isinstance(result, tuple | list) else [result]
    _require(
        all(isinstance(each, torch.Tensor) for each in outputs),
        "the reference must return a tensor or a tuple of tensors",
    )
    return outputs


def to_meta(value: Any) -> Any:
    return value.to("meta") if isinstance(value, torch.Tensor) else value


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise ProblemError(f"{message}.")
