"""Runs a definition's reference, and makes its inputs.

It imports nothing from the workbench, so that an export can carry it.
"""

import math
import re
from typing import Any

import torch

Shape = dict[str, int]
_DRAWN_INTEGERS = 128


def sizes_of(axes: dict[str, Any], shape: Shape) -> Shape:
    """Returns the size of every axis, those that are expressions of the others included."""
    sizes = {name: axis["value"] for name, axis in axes.items() if axis["type"] == "const"} | shape
    for name, axis in axes.items():
        if axis["type"] == "expr":
            sizes[name] = int(eval(axis["expression"], {"__builtins__": {}}, sizes))
    return sizes


def dims_of(operand: dict[str, Any], sizes: Shape) -> list[int]:
    return [int(name) if name.isdigit() else sizes[name] for name in operand.get("shape", [])]


def dtype_of(operand: dict[str, Any]) -> torch.dtype:
    if not isinstance(dtype := getattr(torch, operand["dtype"], None), torch.dtype) or "float4" in operand["dtype"]:
        raise TypeError(f"the workbench cannot judge tensors of {operand['dtype']}")
    return dtype


def in_order(result: Any, outputs: dict[str, Any], device: torch.device) -> Any:
    """Returns a result as a tensor or a tuple of them. A definition also allows a dict by name, and Python numbers."""
    if isinstance(result, dict):
        result = [result.get(name) for name in outputs]
    values = list(result) if isinstance(result, tuple | list) else [result]
    for place, (value, operand) in enumerate(zip(values, outputs.values(), strict=False)):
        if isinstance(value, int | float):
            values[place] = torch.full((), value, dtype=dtype_of(operand), device=device)
    return values[0] if len(values) == 1 else tuple(values)


class DefinitionScript:
    def __init__(self, source: str, file_name: str) -> None:
        self._names: dict[str, Any] = {"__name__": "workbench_problem"}
        exec(compile(source, file_name, "exec"), self._names)
        if not callable(self._names.get("run")):
            raise TypeError("the definition's reference must define `run`.")
        self.definition, self.workloads = self._names["DEFINITION"], self._names["WORKLOADS"]
        axes = self.definition["axes"]
        self.constants = {
            name: axis["value"] for name, axis in axes.items() if axis["type"] == "const" and axis["value"]
        }
        variable = [name for name, axis in axes.items() if axis["type"] == "var"]
        self.shapes = [{name: each["axes"][name] for name in variable} | self.constants for each in self.workloads]

    def reference(self, *arguments: Any) -> Any:
        device = next(each.device for each in arguments if isinstance(each, torch.Tensor))
        return in_order(self._names["run"](*arguments), self.definition["outputs"], device)

    def inputs(self, *, dtype: torch.dtype, device: str, **shape: int) -> list[Any]:
        definition, sizes = self.definition, sizes_of(self.definition["axes"], shape)
        given = dict(self.workloads[self.shapes.index(shape) if shape in self.shapes else 0]["values"])
        if entry := definition.get("custom_inputs_entrypoint"):
            given |= self._names[entry](sizes | given, torch.device(device))
        values = []
        for name, operand in definition["inputs"].items():
            value = given[name] if name in given else _drawn(name, operand, dims_of(operand, sizes), device)
            if isinstance(value, list):
                value = torch.tensor(value, dtype=dtype_of(operand), device=device)
            values.append(value.item() if "shape" not in operand and isinstance(value, torch.Tensor) else value)
        return values


def _drawn(name: str, operand: dict[str, Any], dims: list[int], device: str) -> torch.Tensor:
    """Draws an input. Where its name says that it is a weight, a spread or a distribution, it is drawn as one."""
    dtype, device = dtype_of(operand), device if "shape" in operand else "cpu"
    if not dtype.is_floating_point:
        high = 2 if dtype == torch.bool else _DRAWN_INTEGERS
        return torch.randint(-high * dtype.is_signed, high, dims, device=device).to(dtype)
    values = torch.randn(dims, device=device)
    if re.search(r"(^|_)(r?std|var|variance|eps|epsilon)\d*$", name):
        values = values.abs_().add_(0.1)
    elif re.search(r"(^|_)probs$", name):
        values = values.softmax(-1)
    elif len(dims) > 1 and dtype.itemsize > 1 and re.search(r"(^|_)(weights?|projs?)\d*$", name):
        values = values.div_(math.sqrt(dims[-1]))
    return values.to(dtype)
