"""Finds which of a task's integers are sizes that may vary, by changing each one on meta tensors."""

import warnings
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from workbench.problems.formats.kernelbench.model import Built, call
from workbench.problems.formats.kernelbench.script import LARGEST_SETTING, TaskScript
from workbench.problems.modes import WholeRecurrence
from workbench.records import Shape


@dataclass
class TaskAxes:
    sizes: Shape = field(default_factory=dict)
    multiple_of: Shape = field(default_factory=dict)
    at_least: Shape = field(default_factory=dict)
    at_most: dict[str, int | str] = field(default_factory=dict)
    places: dict[str, tuple[int, int]] = field(default_factory=dict)
    """The (argument, dimension) that gives each axis's size. Every axis that the model's constructor sees has one."""


class _Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[str] = []

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if (name := getattr(func, "__name__", "")) != "__get__":
            self.calls.append(repr((name, tree_map_only(torch.Tensor, lambda each: each.shape, (args, kwargs)))))
        return func(*args, **(kwargs or {}))


def _trace(model: torch.nn.Module, built: Built) -> tuple[list[str], bool]:
    """Returns the PyTorch calls that the model makes on meta tensors, and whether it finishes without real values."""
    quietly = warnings.catch_warnings(action="ignore")
    with torch.no_grad(), torch.device("meta"), WholeRecurrence(), _Recorder() as recorder, quietly:
        try:
            call(model, list(built.state), built.arguments)
        except Exception:
            return recorder.calls, False
    return recorder.calls, True


def find_axes(script: TaskScript, timed: Built, bounds: dict[str, str] | None = None) -> TaskAxes:
    """Finds the integers that resize a tensor, and after whose change the model acts just as a rebuilt one would.
    The second condition is needed because the reference is a single model, built at the timed sizes.
    `bounds` maps a number to another that it may not pass, such as a length to the size of a table."""
    axes, finishes, bounds = TaskAxes(), _trace(timed.model, timed)[1], bounds or {}

    def attempt(name: str, size: int, also: str = "") -> Built | None:
        sizes = {name: size} | ({also: size} if also else {})
        sizes |= {each: min(size, script.numbers[each]) for each, bound in bounds.items() if bound == name}
        sizes |= {bounds[name]: max(size, script.numbers[bounds[name]])} if name in bounds else {}
        try:
            built = script.build(sizes, "meta")
        except Exception:
            return None
        if list(built.state) != list(timed.state) or len(built.inputs) != len(timed.inputs):
            return None
        if built.sizes == timed.sizes:
            return built
        trace = _trace(timed.model, built)
        if trace[1] != finishes:
            return None
        is_same_model = repr(built.init_inputs) == repr(timed.init_inputs) and not script.model_reads(sizes)
        return built if is_same_model or trace == _trace(built.model, built) else None

    def tie(name: str, size: int) -> None:
        """Ties a number that cannot change alone to a later one of the same value, if they can change together."""
        for other in [each for each, value in script.numbers.items() if value == size and each != name]:
            if other not in axes.sizes and other not in script.ties and not attempt(name, 2 * size):
                script.ties[other] = name
                if not attempt(name, 2 * size):
                    del script.ties[other]

    for name, size in script.numbers.items():
        if name in script.ties:
            continue
        if size > LARGEST_SETTING:
            tie(name, size)
        units = sorted({1, 2, *(each for each in script.numbers.values() if each < size)})
        tries = ((unit, attempt(name, 2 * size + unit)) for unit in units if size % unit == 0)
        unit, changed = next(((unit, built) for unit, built in tries if built), (1, timed))
        count = len(timed.inputs) if size <= LARGEST_SETTING else None
        if changed.sizes[:count] == timed.sizes[:count]:
            continue
        places = [
            (position, dimension)
            for position, both in enumerate(zip(timed.sizes, changed.sizes, strict=True))
            for dimension, pair in enumerate(zip(*both, strict=False))
            if pair == (size, 2 * size + unit)
        ]
        if places:
            followers = [each for each, leader in script.ties.items() if leader == name]
            axes.places |= dict.fromkeys([name, *followers], places[0])
        elif repr(changed.init_inputs) != repr(timed.init_inputs):
            continue
        axes.sizes[name] = size
        if unit > 1:
            axes.multiple_of[name] = unit
        # A size of 1 may work only because it broadcasts.
        if too_few := next((steps for steps in (1, 2) if steps * unit < size and not attempt(name, steps * unit)), 0):
            enough = size // unit
            while enough - too_few > 1:
                middle = min(2 * too_few, (too_few + enough) // 2)
                too_few, enough = (too_few, middle) if attempt(name, middle * unit) else (middle, enough)
            axes.at_least[name] = least = enough * unit
            for other, value in script.numbers.items():
                is_new = other != name and other not in bounds and other not in script.ties and value > LARGEST_SETTING
                if is_new and value == least and attempt(name, least // 2 // unit * unit, other):
                    return find_axes(script, timed, bounds | {other: name})
    axes.at_most = {
        each: bound if bound in axes.sizes else script.numbers[bound]
        for each, bound in bounds.items()
        if each in axes.sizes
    }
    return axes
