"""Runs a GPU MODE task's reference.py on any device, as functions of the tensors and numbers in its `data`.

It imports nothing from the workbench, so that an export can carry it.
"""

import ast
import inspect
import re
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

_DEVICE = "__device__"


class _AnyDevice(ast.NodeTransformer):
    """Replaces "cuda" with a look-up, and .cuda() with a move to what that gives."""

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        is_cuda = isinstance(node.value, str) and re.fullmatch(r"cuda(:\d+)?", node.value)
        return ast.copy_location(self._device(), node) if is_cuda else node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if isinstance(node.func, ast.Attribute) and node.func.attr == "cuda" and not node.args:
            node.func.attr, node.args = "to", [self._device()]
        return self.generic_visit(node)

    def _device(self) -> ast.expr:
        return ast.Attribute(ast.Name(_DEVICE, ast.Load()), "name", ast.Load())


class _Place(threading.local):
    name = "cpu"


class ReferenceScript:
    def __init__(self, source: str, file_name: str, package: str | None = None) -> None:
        self._place = _Place()
        names: dict[str, Any] = {"__name__": "workbench_problem", "__package__": package, _DEVICE: self._place}
        exec(compile(ast.fix_missing_locations(_AnyDevice().visit(ast.parse(source))), file_name, "exec"), names)
        for name in ("generate_input", "ref_kernel"):
            if not callable(names.get(name)):
                raise TypeError(f"a GPU MODE task's reference.py must define `{name}`.")
        self._generate, self._reference = names["generate_input"], names["ref_kernel"]
        tests, benchmarks = ([dict(each) for each in names["GPU_MODE"][name]] for name in ("tests", "benchmarks"))
        self._has_seed = "seed" in inspect.signature(self._generate).parameters
        # A keyword that is no size, such as a flag, becomes an axis that counts its values from 1.
        values = {key: [each.get(key) for each in tests + benchmarks] for case in tests + benchmarks for key in case}
        self.choices = {
            key: list(dict.fromkeys(seen))
            for key, seen in values.items()
            if key != "seed" and not all(type(each) is int and each > 0 for each in seen)
        }
        self._axes = [key for key in values if key != "seed"]
        self.tests, self.benchmarks = (self._shapes(cases) for cases in (tests, benchmarks or tests))
        self.structure: Any = None
        self.buffers: list[int] = []
        self.dtypes: list[torch.dtype] = []
        """The dtypes in which solutions give the results."""

    def _shapes(self, cases: list[dict[str, Any]]) -> list[dict[str, int]]:
        shapes = (
            tuple(
                1 + self.choices[key].index(case.get(key)) if key in self.choices else case[key] for key in self._axes
            )
            for case in cases
        )
        return [dict(zip(self._axes, sizes, strict=True)) for sizes in dict.fromkeys(shapes)]

    def data(self, shape: dict[str, int], device: str) -> Any:
        keywords = {key: self.choices[key][size - 1] if key in self.choices else size for key, size in shape.items()}
        keywords = {key: value for key, value in keywords.items() if value is not None}
        self._place.name = device
        seed = {"seed": int(torch.randint(2**16, (), device="cpu"))} if self._has_seed else {}
        return self._generate(**keywords, **seed)

    def inputs(self, *, dtype: torch.dtype, device: str, **shape: int) -> list[Any]:
        values = pytree.tree_leaves(self.data(shape, device))
        for buffer in (values[position] for position in self.buffers):  # A solution may not count on what they hold.
            buffer.fill_(torch.nan if buffer.is_floating_point() else 123)
        return values

    def results(self, arguments: Sequence[Any]) -> list[torch.Tensor]:
        return pytree.tree_leaves(self._reference(pytree.tree_unflatten(arguments, self.structure)))

    def reference(self, *arguments: Any) -> Any:
        self._place.name = str(next(each.device for each in arguments if isinstance(each, torch.Tensor)))
        given = [torch.empty_like(each) if at in self.buffers else each for at, each in enumerate(arguments)]
        results = [each.to(dtype) for each, dtype in zip(self.results(given), self.dtypes, strict=True)]
        return results[0] if len(results) == 1 else tuple(results)
