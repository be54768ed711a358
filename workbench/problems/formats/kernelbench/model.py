"""Builds a task's model and inputs on any device, and calls a model as a function of its tensors.

It imports nothing from the workbench, so that an export can carry it.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

RUNNING_STATISTICS = {"running_mean": 0, "running_var": 1, "num_batches_tracked": 0}
"""The names of a norm layer's running statistics, with their initial values."""
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)
_INSTANCE_NORMS = {nn.InstanceNorm1d: 1, nn.InstanceNorm2d: 2, nn.InstanceNorm3d: 3}


class _Redirected(TorchFunctionMode):
    """Redirects tensors to one device, because some tasks name a device themselves."""

    def __init__(self, device: str) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = {**kwargs, "device": self._device} if kwargs and kwargs.get("device") else kwargs or {}
        if func in (torch.Tensor.cuda, torch.Tensor.cpu):
            return args[0]
        if func is torch.Tensor.to and len(args) > 1 and isinstance(args[1], str | torch.device):
            args = (args[0], args[0].device, *args[2:])
        return func(*args, **kwargs)


@dataclass(frozen=True)
class Built:
    model: nn.Module
    init_inputs: list[Any]
    inputs: list[Any]
    state: dict[str, torch.Tensor]

    @property
    def arguments(self) -> list[Any]:
        return [*self.inputs, *self.state.values()]

    @property
    def sizes(self) -> list[tuple[int, ...]]:
        return [tuple(getattr(each, "shape", ())) for each in self.arguments]


def build(run_file: Callable[[], dict[str, Any]], device: str) -> Built:
    """Builds the task's model and inputs on `device`. `run_file` returns the names that the task defines."""
    with torch.device(device), _Redirected(device), warnings.catch_warnings(action="ignore"):
        names = run_file()
        init_inputs, inputs = _listed(names, "get_init_inputs"), _listed(names, "get_inputs")
        model = names["Model"](*init_inputs)
    if not isinstance(model, nn.Module):
        raise TypeError("`Model` must be a subclass of torch.nn.Module.")
    without_dropout(model)
    for module in model.modules():
        # In training mode the running statistics are only written, so they are no part of the result.
        if module.training and getattr(module, "track_running_stats", False):
            for name, value in ({"track_running_stats": False} | dict.fromkeys(RUNNING_STATISTICS)).items():
                setattr(module, name, value)
    return Built(model, init_inputs, inputs, state_of(model))


def _listed(names: dict[str, Any], function: str) -> list[Any]:
    if not callable(names.get(function)):
        raise TypeError(f"a KernelBench task must define `{function}()`, which returns a list.")
    values = names[function]()
    if not isinstance(values, list | tuple):
        raise TypeError(f"`{function}()` returns a {type(values).__name__}. Return a list.")
    return list(values)


def without_dropout(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, _DROPOUTS):
            module.eval().p = 0.0
        elif isinstance(module, nn.MultiheadAttention | nn.RNNBase):
            module.dropout = 0.0


def state_of(model: nn.Module) -> dict[str, torch.Tensor]:
    """Returns a model's tensors by name: parameters, then buffers, then tensors that are plain attributes."""
    plain = {
        f"{prefix}.{name}".lstrip("."): value
        for prefix, module in model.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, torch.Tensor)
    }
    return {**dict(model.named_parameters()), **dict(model.named_buffers()), **plain}


def at_any_size(model: nn.Module) -> nn.Module:
    """Makes the norm layers that remember their constructor's sizes take them from their inputs, as others do."""
    for module in model.modules():
        if isinstance(module, nn.LayerNorm | nn.RMSNorm) or type(module) in _INSTANCE_NORMS:
            module.register_forward_pre_hook(_follow_the_input)
    return model


def _follow_the_input(module: Any, inputs: tuple) -> None:
    if type(module) in _INSTANCE_NORMS:
        module.num_features = inputs[0].shape[-_INSTANCE_NORMS[type(module)] - 1]
    else:
        module.normalized_shape = tuple(inputs[0].shape[-len(module.normalized_shape) :])


def call(model: nn.Module, state_names: list[str], arguments: Any) -> Any:
    """Calls the model as a function. `arguments` are its inputs, then the tensors that `state_names` lists."""
    count = len(arguments) - len(state_names)
    state = {name: arguments[count + place] for place, name in enumerate(state_names)}
    return torch.func.functional_call(model, state, tuple(arguments[:count]))
