"""Turns a FlashInfer-Bench or SOL-ExecBench definition into a Problem, and calls and writes its solutions.

Its workloads are the timed shapes, and its `const` axes are fixed. The `var` axes are judged at other sizes too, unless
the inputs depend on them in ways that only the workloads show: through constraints, recorded tensors or scalars.
"""

import ast
import inspect
import json
import keyword
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from workbench import bundle
from workbench.fault_attribution import on_behalf
from workbench.problems.formats.definition import script as script_module
from workbench.problems.formats.definition.reading import DESTINATION_PASSING
from workbench.problems.formats.definition.script import DefinitionScript, dims_of, dtype_of, in_order, sizes_of
from workbench.problems.problem import Problem
from workbench.problems.task_format import Recipe, Task, with_parameters
from workbench.text import read_source


class DefinitionTask(Task):
    def __init__(self, source: str, file: Path) -> None:
        self._script = script = DefinitionScript(source, str(file))
        names = list(script.definition["inputs"])
        self._names = [
            name if name.isidentifier() and not keyword.iskeyword(name) else f"input_{at}"
            for at, name in enumerate(names)
        ]
        self.input_count = len(names)
        self.recipe = Recipe(
            format="definition", fields={key: script.definition[key] for key in ("axes", "inputs", "outputs")}
        )
        values = [each["values"] for each in script.workloads]
        is_recorded = any(isinstance(value, list) for each in values for value in each.values())
        is_listed = is_recorded or script.definition.get("constraints") or any(each != values[0] for each in values)
        self._fixed = list(script.shapes[0] if is_listed else script.constants)

    def as_problem(self) -> Problem:
        script = self._script
        dtypes = [dtype_of(each) for each in script.definition["inputs"].values() if "shape" in each]
        problem = Problem(
            reference=with_parameters(script.reference, self._names),
            inputs=script.inputs,
            shapes=script.shapes,
            fixed=self._fixed,
            dtype=next((each for each in dtypes if each.is_floating_point), torch.float32),
            allow=["torch"],
        )
        problem.task = self
        return problem

    @property
    def note(self) -> str:
        free = [axis for axis in self._script.shapes[0] if axis not in self._fixed]
        sizes = f"Other sizes are tried for {', '.join(free)}." if free else "Only the workloads' sizes are tried."
        return (
            f"\n\n# This definition is judged as run({', '.join(self._names)}), which returns the outputs.\n# {sizes}\n"
        )

    def carried_modules(self) -> list[ModuleType]:
        return [script_module]

    def exported_problem(self, problem: Problem) -> str:
        return read_source(Path(__file__).with_name("problem.py.j2"))

    def is_own_form(self, kernel: str) -> bool:
        """Whether it is in destination-passing style."""
        runs = [node for node in ast.parse(kernel).body if isinstance(node, ast.FunctionDef) and node.name == "run"]
        needed = [len(each.args.posonlyargs + each.args.args) - len(each.args.defaults) for each in runs]
        return f"run.{DESTINATION_PASSING} = True" in kernel or any(count > self.input_count for count in needed)

    def solution(self, kernel: str, about: list[str]) -> str:
        """Writes JSON that both projects accept: each ignores the other's way of naming the language."""
        (main, helpers), name = bundle.part(kernel), self._script.definition["name"]
        entry = "kernel.py" if "kernel.py" not in helpers else "tuned_kernel.py"
        spec = {
            "language": "triton",
            "languages": ["triton"],
            "target_hardware": ["LOCAL"],
            "entry_point": f"{entry}::run",
            "dependencies": ["torch", "triton"],
            "destination_passing_style": self.is_own_form(main),
        }
        sources = [{"path": path, "content": text} for path, text in ({entry: main} | helpers).items() if text.strip()]
        head = {"name": f"{name}_workbench", "definition": name, "author": "Workbench", "description": " ".join(about)}
        return json.dumps(head | {"spec": spec, "sources": sources}, indent=2) + "\n"


def as_run(solution: Callable[..., Any], fields: dict[str, Any]) -> Callable[..., Any]:
    """Gives a solution in destination-passing style its outputs. Any other is a candidate's `run` as it is."""
    inputs, outputs = fields["inputs"], fields["outputs"]
    parameters = on_behalf(inspect.signature, solution).parameters.values()
    needed = [each for each in parameters if each.default is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD]
    if not (getattr(solution, DESTINATION_PASSING, False) or len(needed) == len(inputs) + len(outputs)):
        return solution

    def run(*arguments: Any) -> Any:
        tensors = [pair for pair in zip(inputs.values(), arguments, strict=True) if isinstance(pair[1], torch.Tensor)]
        shape = {
            axis: size for operand, each in tensors for axis, size in zip(operand["shape"], each.shape, strict=True)
        }
        sizes, device = sizes_of(fields["axes"], shape), tensors[0][1].device
        results = [torch.empty(dims_of(each, sizes), dtype=dtype_of(each), device=device) for each in outputs.values()]
        on_behalf(solution, *arguments, *results)
        return in_order(results, outputs, device)

    return run
