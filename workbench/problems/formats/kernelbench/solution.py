"""Calls a KernelBench solution, a class `ModelNew`, as if it were a candidate's `run`."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map

from workbench.fault_attribution import on_behalf
from workbench.problems.formats.kernelbench import model
from workbench.problems.formats.kernelbench.script import TaskScript
from workbench.problems.formats.kernelbench.task import ModelRecipe
from workbench.problems.modes import Mode
from workbench.problems.problem import to_meta
from workbench.problems.task_format import Misfit


class _WithoutValues(Mode):
    """Runs every op on meta tensors, so that a solution's constructor may initialise its parameters in any way."""

    def __init__(self, pause: Callable[[], Any]) -> None:
        super().__init__()
        self._pause = pause

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        with self._pause():
            args, kwargs = tree_map(to_meta, (args, kwargs or {}))
            return func(*args, **(kwargs | {"device": torch.device("meta")} if "device" in kwargs else kwargs))


class Solution:
    def __init__(self, model_class: Any, recipe: dict, pause: Callable[[], Any]) -> None:
        self._class, self._recipe, self._pause = model_class, ModelRecipe.model_validate(recipe), pause
        self._script = TaskScript(self._recipe.source, "task.py")
        self._built: dict[str, tuple[torch.nn.Module, dict[str, int], dict[str, torch.Tensor]]] = {}

    def __call__(self, *arguments: Any) -> Any:
        shape = {axis: arguments[position].shape[dim] for axis, (position, dim) in self._recipe.places.items()}
        count = len(arguments) - len(self._recipe.state_names)
        if repr(shape) not in self._built:
            self._built[repr(shape)] = self._build(shape, arguments[count:])
        module, places, own = self._built[repr(shape)]
        on_behalf(inspect.signature(module.forward).bind, *arguments[:count])
        first = next(each for each in arguments if isinstance(each, torch.Tensor))
        state = {name: arguments[count + place].view(own[name].shape) for name, place in places.items()}
        for name in own.keys() - places.keys():
            dtype = first.dtype if own[name].is_floating_point() else own[name].dtype
            state[name] = first.new_full(own[name].shape, model.RUNNING_STATISTICS[_leaf(name)], dtype=dtype)
        return model.call(module, list(state), [*arguments[:count], *state.values()])

    def _build(self, shape: dict[str, int], given: tuple) -> tuple[torch.nn.Module, dict[str, int], dict]:
        with _WithoutValues(self._pause):
            module = on_behalf(self._class, *self._script.run(shape)["get_init_inputs"]())
        if not isinstance(module, torch.nn.Module):
            raise Misfit("`ModelNew` must be a subclass of torch.nn.Module")
        if getattr(module.forward, "__func__", None) is torch.nn.Module.forward:
            raise Misfit("`ModelNew` defines no method `forward`")
        model.without_dropout(module)
        own = model.state_of(module)
        return module, _pair(own, dict(zip(self._recipe.state_names, given, strict=True))), own


def _pair(own: dict[str, torch.Tensor], given: dict[str, torch.Tensor]) -> dict[str, int]:
    """Returns the position of the task's tensor that takes the place of each of the solution's.

    They are matched by name, and the rest in order: KernelBench gives both models equal weights only through the seed.
    """
    places = {name: list(given).index(name) for name in own if name in given}
    spare = (place for place, name in enumerate(given) if name not in own)
    tensors = list(given.values())
    for name, tensor in own.items():
        if name not in places and _leaf(name) in model.RUNNING_STATISTICS:
            continue
        place = places[name] if name in places else next(spare, None)
        if place is None or _long_sizes(tensors[place]) != _long_sizes(tensor):
            theirs = ", ".join(f"{each} {tuple(value.shape)}" for each, value in given.items()) or "none"
            raise Misfit(
                f"ModelNew holds `{name}` {tuple(tensor.shape)}, which matches none of the task's tensors ({theirs}). "
                "Keep the task's parameters, and derive anything else from them in `forward`."
            )
        places[name] = place
    return places


def _leaf(name: str) -> str:
    return name.rpartition(".")[2]


def _long_sizes(tensor: torch.Tensor) -> list[int]:
    return [size for size in tensor.shape if size != 1]
