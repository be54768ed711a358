"""Turns a GPU MODE task into a Problem, and calls its solutions.

The arguments of a candidate's `run` are the tensors and numbers in the task's `data`, in order. The task's benchmarks
are the timed shapes, and its tests are the judge's. No other size is tried, since a solution need work at no other.
"""

import ast
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch.utils import _pytree as pytree

from workbench import bundle
from workbench.errors import ProblemError
from workbench.fault_attribution import on_behalf
from workbench.problems.formats.gpumode import script as script_module
from workbench.problems.formats.gpumode.script import ReferenceScript
from workbench.problems.locate import defined_in
from workbench.problems.modes import Mode
from workbench.problems.problem import Problem
from workbench.problems.task_format import Recipe, Task, in_one_file, with_parameters
from workbench.templates import environment
from workbench.text import read_source


class _Unwritten(Mode):
    """Follows the tensors that come from torch.empty, until something writes them."""

    def __init__(self) -> None:
        super().__init__()
        self.tensors: dict[int, torch.Tensor] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if "empty" in func.__name__:
            self.tensors[result.data_ptr()] = result
        elif func._schema.is_mutable and isinstance(result, torch.Tensor):
            self.tensors.pop(result.untyped_storage().data_ptr(), None)
        return result


class GpuModeTask(Task):
    def __init__(self, source: str, file: Path) -> None:
        self._script = script = ReferenceScript(source, str(file))
        smallest = min(script.tests or script.benchmarks, key=lambda shape: torch.Size(shape.values()).numel())
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            with _Unwritten() as unwritten:
                values, script.structure = pytree.tree_flatten(script.data(smallest, "cpu"))
            tensors = {at: each for at, each in enumerate(values) if isinstance(each, torch.Tensor)}
            script.buffers = [at for at, each in tensors.items() if each.data_ptr() in unwritten.tensors]
            results = script.results(values)
        if not results or not all(isinstance(each, torch.Tensor) for each in results):
            raise ProblemError("`ref_kernel` must return a tensor or a tuple of tensors")
        # GPU MODE compares values alone, and a solution that fills the task's buffer has that buffer's dtype.
        rooms = [tensors[at] for at in script.buffers] if len(script.buffers) == len(results) else results
        script.dtypes = [
            room.dtype if room.numel() == each.numel() else each.dtype
            for room, each in zip(rooms, results, strict=True)
        ]
        self._dtype = next((each.dtype for each in tensors.values() if each.is_floating_point()), torch.float32)
        self._names, self.input_count = _names(source, len(values)), len(values)

        def beside(name: str) -> str | None:
            return read_source(file.parent / name) if (file.parent / name).is_file() else None

        modules = bundle.part(bundle.join("import task, utils\n" + source, beside))[1] | {"reference.py": source}
        fields = {"structure": pytree.treespec_dumps(script.structure), "dtypes": list(map(str, script.dtypes))}
        self.recipe = Recipe(format="gpumode", fields=fields, modules=modules)

    def as_problem(self) -> Problem:
        script = self._script
        problem = Problem(
            reference=with_parameters(script.reference, self._names),
            inputs=script.inputs,
            shapes=script.benchmarks,
            check_shapes=script.tests,
            fixed=list(script.benchmarks[0]),
            dtype=self._dtype,
            buffers=script.buffers,
            allow=["torch"],
        )
        problem.task = self
        return problem

    @property
    def note(self) -> str:
        buffers = ", ".join(self._names[at] for at in self._script.buffers)
        return (
            f"\n\n# This GPU MODE task is judged as run({', '.join(self._names)}): the tensors and numbers in `data`.\n"
            + f"# `run` may write its results into {buffers}, which hold nothing, and must return them.\n"
            * bool(buffers)
            + "# Only the sizes of the tests and benchmarks are tried.\n"
        )

    def carried_modules(self) -> list[ModuleType]:
        return [script_module]

    def exported_problem(self, problem: Problem) -> str:
        template = environment([Path(__file__).parent]).get_template("problem.py.j2")
        return template.render(script=self._script, structure=repr(self.recipe.fields["structure"]))

    def is_own_form(self, kernel: str) -> bool:
        return "custom_kernel" in defined_in(kernel)

    def solution(self, kernel: str, about: list[str]) -> str:
        main, helpers = bundle.part(kernel)
        own = {name: text for name, text in helpers.items() if name not in self.recipe.modules}
        text = in_one_file(bundle.join(main, own.get), about, "GPU MODE")
        if self.is_own_form(text):
            return text
        return (
            f"{text.rstrip()}\n\n\ndef custom_kernel(data):\n"
            "    from torch.utils._pytree import tree_leaves\n\n    return run(*tree_leaves(data))\n"
        )


def as_run(custom_kernel: Callable[..., Any], fields: dict[str, Any]) -> Callable[..., Any]:
    structure = pytree.treespec_loads(fields["structure"])
    dtypes = [getattr(torch, name.removeprefix("torch.")) for name in fields["dtypes"]]

    def run(*arguments: Any) -> Any:
        results = pytree.tree_leaves(on_behalf(custom_kernel, pytree.tree_unflatten(arguments, structure)))
        if len(results) != len(dtypes) or not all(type(each) is torch.Tensor for each in results):
            return results
        return [each.to(dtype) for each, dtype in zip(results, dtypes, strict=True)]

    return run


def _names(source: str, count: int) -> list[str]:
    """Returns the names into which `ref_kernel` unpacks its `data`, or else numbered ones."""
    functions = [node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef)]
    for node in (node for each in functions if each.name == "ref_kernel" for node in ast.walk(each)):
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.Name) and isinstance(node.targets[0], ast.Tuple):
            names = [ast.unparse(each) for each in node.targets[0].elts]
            if len(set(names)) == len(names) == count and all(map(str.isidentifier, names)):
                return names
    return [f"data_{position}" for position in range(count)]
