"""One step of a model as a script ran it, which can be run again: its calls, and what made a loss of their results."""

import contextlib
import copy
import functools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from workbench.optimizing import cpu_products

SMALL_BATCH, SMALL_LENGTH = 2, 8


class Earlier(NamedTuple):
    """Stands for a tensor among the model's results and those of the operators after it."""

    number: int


class TorchDefaults(NamedTuple):
    """What a script may set for its whole process. Its model needs these, and the judge must not get them."""

    dtype: torch.dtype
    device: torch.device
    has_gradients: bool
    precisions: tuple[str, str]

    @classmethod
    def now(cls) -> "TorchDefaults":
        precisions = (torch.backends.cuda.matmul.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision)  # type: ignore[attr-defined]
        return cls(torch.get_default_dtype(), torch.get_default_device(), torch.is_grad_enabled(), precisions)

    def restore(self) -> None:
        torch.set_default_dtype(self.dtype)
        torch.set_grad_enabled(self.has_gradients)
        torch.backends.cuda.matmul.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision = self.precisions  # type: ignore[attr-defined]
        if self.device != torch.get_default_device():
            torch.set_default_device(None if self.device.type == "cpu" else self.device)


@dataclass
class ModelCall:
    args: tuple
    kwargs: dict[str, Any]
    autocast: torch.dtype | None = None
    has_gradients: bool = False
    tail: list[tuple[Any, Any, torch.dtype | None]] = field(default_factory=list)
    """The operators between the model's results and the loss: each one's function, arguments and autocast."""
    loss: int | None = None
    """The number of the tensor whose backward pass was taken."""


@dataclass
class ModelStep:
    model: torch.nn.Module
    calls: list[ModelCall]
    defaults: TorchDefaults = field(default_factory=TorchDefaults.now)

    @property
    def trains(self) -> bool:
        return any(call.loss is not None for call in self.calls)

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters(), torch.empty(0)).device

    def run(self, forward: Any = None, *, wide: torch.dtype | None = None) -> list[torch.Tensor]:
        """Returns the model's results and the losses. With `wide`, inputs get that dtype, and there is no autocast."""
        found = []
        for call in self.calls:
            found += self._call(call, self.model if forward is None else forward, wide)
        return found

    def _call(self, call: ModelCall, forward: Any, wide: torch.dtype | None) -> list[torch.Tensor]:
        def cast(dtype: torch.dtype | None) -> Any:
            return torch.autocast(self.device.type, dtype, enabled=dtype is not None and not wide)

        def given(value: Any) -> Any:
            if isinstance(value, Earlier):
                return tensors[value.number]
            return value.to(wide) if wide and torch.is_tensor(value) and value.is_floating_point() else value

        with torch.utils._python_dispatch._disable_current_modes():
            args, kwargs = tree_map(given, snapshot((call.args, call.kwargs)))
        with torch.set_grad_enabled(call.has_gradients):
            with cast(call.autocast):
                tensors = tensors_in(forward(*args, **kwargs))
            results = list(tensors)
            for function, arguments, autocast in call.tail:
                args, kwargs = tree_map(given, arguments, is_leaf=lambda each: isinstance(each, Earlier))
                with cast(autocast):
                    tensors += tensors_in(function(*args, **kwargs))
            if call.loss is not None:
                tensors[call.loss].backward()
                results.append(tensors[call.loss])
        return results

    def smaller(self) -> Iterator["ModelStep"]:
        """Yields the step with its batch cut down, the smallest first and the whole last. Some may not run."""
        first = next(iter(tensors_in((self.calls[0].args, self.calls[0].kwargs))), torch.empty(0))
        is_tokens = first.dim() == 2 and not first.is_floating_point()

        def cut(tensor: torch.Tensor, axes: int) -> torch.Tensor:
            if tensor.dim() == 1 and axes == 2 and len(tensor) == first.shape[:2].numel():  # Flattened targets.
                return cut(tensor.view(first.shape[:2]), axes).flatten()
            for axis, size in enumerate((SMALL_BATCH, SMALL_LENGTH)[:axes]):
                if tensor.dim() > axis and tensor.shape[axis] == first.shape[axis] > size and not tensor.requires_grad:
                    tensor = tensor.narrow(axis, 0, size).contiguous()
            return tensor

        for axes in (2, 1)[not (is_tokens or first.dim() == 3) :] if first.dim() else ():
            call = self.calls[0]
            args, kwargs, tail = tree_map_only(
                torch.Tensor, functools.partial(cut, axes=axes), (call.args, call.kwargs, call.tail)
            )
            yield replace(self, calls=[replace(call, args=args, kwargs=kwargs, tail=tail), *self.calls[1:]])
        yield self

    @contextlib.contextmanager
    def leaving_no_trace(self) -> Iterator[None]:
        """Restores the gradients, the buffers, the modes and the random state. Within it, gradients start as None."""
        parameters, modules = list(self.model.parameters()), list(self.model.modules())
        gradients, modes = [each.grad for each in parameters], [each.training for each in modules]
        buffers = [(each, each.clone()) for each in self.model.buffers()]
        self.model.zero_grad(set_to_none=True)
        ours = TorchDefaults.now()
        try:
            self.defaults.restore()
            gpus = [self.device] if self.device.type == "cuda" else []
            with torch.random.fork_rng(devices=gpus), cpu_products.on(self.device):
                yield
        finally:
            ours.restore()
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = gradient
            for module, mode in zip(modules, modes, strict=True):
                module.training = mode
            with torch.inference_mode():
                for buffer, saved in buffers:
                    buffer.copy_(saved)


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [each for each in tree_leaves(value) if isinstance(each, torch.Tensor)]


def snapshot(value: Any) -> Any:
    """Copies a call's arguments, since a model may change them, as it does a cache of keys and values."""

    def copied(each: Any) -> Any:
        return each.detach().clone() if isinstance(each, torch.Tensor) else copy.deepcopy(each)

    with torch.inference_mode(False):
        return tree_map(copied, value)
