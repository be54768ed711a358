"""Turns a KernelBench task into a Problem.

The arguments of the reference, and of a candidate's `run`, are what `get_inputs()` returns and then the model's
tensors, in the order of `state_names`: parameters, buffers, and tensors that are plain attributes. Parameters
are judged on other values like any input; the other two keep theirs.

The model is in training mode, as KernelBench leaves it, so a batch norm uses the batch's statistics. Its running
statistics are neither arguments nor results. Dropout is off.

The axes are the file's own constants, such as `batch_size`. The file is run again for every shape.
"""

import contextlib
import inspect
import keyword
import math
import threading
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from workbench.errors import ProblemError
from workbench.problems.formats.kernelbench import model as model_module
from workbench.problems.formats.kernelbench import model_new
from workbench.problems.formats.kernelbench import script as script_module
from workbench.problems.formats.kernelbench.axes import find_axes
from workbench.problems.formats.kernelbench.model import at_any_size, call
from workbench.problems.formats.kernelbench.script import TaskScript
from workbench.problems.locate import defined_in
from workbench.problems.modes import WholeRecurrence
from workbench.problems.problem import Problem
from workbench.problems.task_format import Recipe, Task, in_one_file, with_parameters
from workbench.records import Record, Shape
from workbench.templates import environment

MAX_SMALLEST_ELEMENTS = 2**24
"""The limit on the elements of a task's smallest case. The model is built anew for each case, and run in float64."""


class ModelRecipe(Record):
    """What a child process needs to build a solution's `ModelNew` for the arguments that it is given."""

    source: str
    state_names: list[str]
    places: dict[str, tuple[int, int]]


class KernelBenchTask(Task):
    def __init__(self, source: str, file: Path) -> None:
        self._script = TaskScript(source, str(file))
        self._timed = self._script.build({}, "meta")
        self.input_count, self.state_names = len(self._timed.inputs), list(self._timed.state)
        at_any_size(self._timed.model)
        self._axes = find_axes(self._script, self._timed)
        self.ties = self._script.ties
        self._source, recipe = (
            source,
            ModelRecipe(source=source, state_names=self.state_names, places=self._axes.places),
        )
        self.recipe = Recipe(format="kernelbench", fields=recipe.model_dump())

    def as_problem(self) -> Problem:
        self._require_a_small_case()
        model, state_names, lock = self._timed.model, self.state_names, threading.RLock()
        floats = [each for each in self._timed.inputs if isinstance(each, torch.Tensor) and each.is_floating_point()]
        native = floats[0].dtype if floats else torch.float32

        def reference(*arguments: Any) -> Any:
            # functional_call swaps the tensors into the one shared model during a call, hence the lock.
            with contextlib.nullcontext() if torch.compiler.is_compiling() else lock:
                return call(model, state_names, arguments)

        def inputs(*, dtype: torch.dtype, device: str, **shape: int) -> list[Any]:
            values = self._script.build(shape, device).arguments
            return [
                each.to(dtype) if getattr(each, "dtype", None) in (native, torch.float32) else each for each in values
            ]

        state = dict(enumerate(self._timed.state.values(), self.input_count))
        problem = Problem(
            reference=with_parameters(reference, self._argument_names()),
            inputs=inputs,
            shapes=[self._axes.sizes],
            dtype=native,
            multiple_of=self._axes.multiple_of,
            at_least=self._axes.at_least,
            at_most=self._axes.at_most,
            allow=["torch", "overwrite"] if self._writes_its_tensors() else ["torch"],
            keep=[position for position, each in state.items() if not isinstance(each, torch.nn.Parameter)],
        )
        problem.task = self
        return problem

    @property
    def note(self) -> str:
        """A comment that gives `run`'s arguments and axes to whoever reads the task in a run's folder or a prompt."""
        axes = self._axes
        rules = [f"{axis} >= {least}" for axis, least in axes.at_least.items()]
        rules += [f"{axis} <= {bound}" for axis, bound in axes.at_most.items()]
        rules += [f"{axis} % {unit} == 0" for axis, unit in axes.multiple_of.items()]
        return (
            f"\n\n# This KernelBench task is judged as run({', '.join(self._argument_names())}).\n"
            "# That is get_inputs(), then the model's tensors. The model is in training mode, with dropout off.\n"
            f"# Other sizes are tried for {', '.join(axes.sizes)}{''.join(f'; {each}' for each in rules)}.\n"
        )

    def carried_modules(self) -> list[ModuleType]:
        return [model_module, script_module]

    def exported_problem(self, problem: Problem) -> str:
        return environment([Path(__file__).parent]).get_template("problem.py.j2").render(problem=problem)

    def is_own_form(self, kernel: str) -> bool:
        return "ModelNew" in defined_in(kernel)

    def solution(self, kernel: str, about: list[str]) -> str:
        if self.is_own_form(kernel := in_one_file(kernel, about, "KernelBench")):
            return kernel
        return model_new.solution(kernel, self._source, self.input_count, self.state_names)

    def _argument_names(self) -> list[str]:
        forward = inspect.signature(self._timed.model.forward).parameters.values()
        given = [each.name for each in forward if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
        given += [f"input_{position}" for position in range(len(given), self.input_count)]
        names: list[str] = []
        for wanted in (*given[: self.input_count], *self.state_names):
            name = "".join(letter if letter.isalnum() else "_" for letter in wanted)
            while name in names or keyword.iskeyword(name) or not name.isidentifier():
                name = f"_{name}"
            names.append(name)
        return names

    def _writes_its_tensors(self) -> bool:
        """Whether the model changes an input or its own state, which KernelBench does not compare."""
        built = self._script.build(self._least, "meta")
        with contextlib.suppress(Exception), torch.no_grad(), WholeRecurrence():
            tensors = [each for each in built.arguments if isinstance(each, torch.Tensor)]
            before = [each._version for each in tensors]
            call(built.model, self.state_names, built.arguments)
            return before != [each._version for each in tensors]
        return False

    @property
    def _least(self) -> Shape:
        return {axis: self._axes.at_least.get(axis, self._axes.multiple_of.get(axis, 1)) for axis in self._axes.sizes}

    def _require_a_small_case(self) -> None:
        axes = self._axes
        if not axes.sizes:
            raise ProblemError(
                "none of the task's sizes can be changed, and the judge needs other sizes. Write them as constants "
                "at the top of the file, as in `batch_size = 16`, and let `forward` take them from its tensors."
            )
        elements = sum(map(math.prod, self._script.build(self._least, "meta").sizes))
        if elements > MAX_SMALLEST_ELEMENTS:
            raise ProblemError(
                f"the task cannot be made small enough to judge: with {', '.join(axes.sizes)} at their least, its "
                f"tensors still hold {elements:,} values, and the limit is {MAX_SMALLEST_ELEMENTS:,}. Its other "
                "sizes are built into the model. Make them smaller, or write it as a Problem (docs/problems.md)."
            )
