"""Puts off a model's output projection, so that a cross-entropy of it never needs all the logits at once."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map_only

from .kernels import Kernel

IGNORED = -100
KEEPS_ROWS = {"float", "to", "contiguous", "view", "reshape", "flatten", "__getitem__"}
"""The methods that may come between the projection and the loss, if they leave each row of logits whole."""
_ABOUT = {"shape", "dtype", "device", "ndim", "is_cuda", "requires_grad", "size", "dim", "numel", "is_floating_point"}
_LOSS = inspect.signature(F.cross_entropy)


class _Placeholder(torch.autograd.Function):
    """Has the logits' sizes and their gradient, but one element of memory."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        ctx.save_for_backward(x, weight)
        return x.new_empty((), dtype=dtype).expand(*x.shape[:-1], len(weight))

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple:
        (x, weight), gradient = ctx.saved_tensors, gradient.to(ctx.saved_tensors[0].dtype)
        return gradient @ weight, gradient.flatten(0, -2).T @ x.flatten(0, -2), None


class Logits(torch.Tensor):
    """The product of `x` and `weight`. It is computed when anything but a reshape or a cross-entropy needs it."""

    x: torch.Tensor
    weight: torch.Tensor
    kernel: Kernel
    computed: torch.Tensor | None = None

    @staticmethod
    def of(x: torch.Tensor, weight: torch.Tensor, kernel: Kernel, dtype: torch.dtype) -> "Logits":
        made = _Placeholder.apply(x, weight, dtype).as_subclass(Logits)
        made.x, made.weight, made.kernel = x, weight, kernel
        return made

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func.__self__ if func.__name__ == "__get__" else func, "__name__", "")
        with torch._C.DisableTorchFunctionSubclass():
            if name in _ABOUT:
                return func(*args, **kwargs)
            if args and isinstance(args[0], Logits) and args[0].computed is None:
                follow = (
                    args[0]._loss if func is F.cross_entropy else args[0]._rearranged if name in KEEPS_ROWS else None
                )
                if follow and (result := follow(func, args[1:], kwargs)) is not None:
                    return result
            args, kwargs = tree_map_only(Logits, Logits._compute, (args, kwargs))
            return func(*args, **kwargs)

    def _compute(self) -> torch.Tensor:
        if self.computed is None:
            with torch.set_grad_enabled(self.requires_grad), torch.autocast(self.device.type, enabled=False):
                self.computed = F.linear(self.x, self.weight).to(self.dtype)
        return self.computed

    def _rearranged(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> "Logits | None":
        if func.__name__ == "to" and any(
            torch.is_tensor(each) or (isinstance(each, str | torch.device) and torch.device(each) != self.device)
            for each in (*args, *kwargs.values())
        ):
            return None
        if func.__name__ == "__getitem__":
            index = args[0] if isinstance(args[0], tuple) else args
            reaches_the_last = len(index) == self.dim() or any(each is ... for each in index)
            if not all(each is ... or type(each) in (slice, int) for each in index) or (
                reaches_the_last and index[-1] != slice(None)
            ):
                return None
            x = self.x[index]
            return Logits.of(x, self.weight, self.kernel, self.dtype) if x.dim() > 1 else None
        like = func(
            torch.empty(self.shape, dtype=self.dtype, device="meta"),
            *(each for each in args if not isinstance(each, str | torch.device)),
            **{k: v for k, v in kwargs.items() if k != "device"},
        )
        if like.dim() < 2 or like.shape[-1] != self.shape[-1] or like.dtype not in (self.dtype, torch.float32):
            return None
        return Logits.of(self.x.reshape(*like.shape[:-1], -1), self.weight, self.kernel, like.dtype)

    def _loss(self, _: Any, args: tuple, kwargs: dict[str, Any]) -> torch.Tensor | None:
        call = _LOSS.bind(self, *args, **kwargs)
        call.apply_defaults()
        given, target = call.arguments, call.arguments["target"]
        is_plain = (
            all(given[name] is None for name in ("weight", "size_average", "reduce")) and not given["label_smoothing"]
        )
        if not (
            is_plain
            and given["reduction"] != "none"
            and self.dim() == 2
            and target.shape == self.shape[:1]
            and target.dtype == torch.int64
        ):
            return self.kernel.decline("the loss has class weights, smoothing, no reduction or other targets")  # type: ignore[func-returns-value]
        if given["ignore_index"] != IGNORED:
            target = target.masked_fill(target == given["ignore_index"], IGNORED)
        tensors = [self.x, self.weight, target]
        if reason := self.kernel.why_not(tensors):
            return self.kernel.decline(reason)  # type: ignore[func-returns-value]
        if (results := self.kernel(tensors)) is None:
            return None
        loss = results[0]
        if given["reduction"] == "mean":  # As in PyTorch, a mean over no tokens is NaN, and its gradients are 0.
            counted = (target != IGNORED).sum()
            loss = torch.where(counted > 0, loss / counted.clamp(min=1), torch.nan)
        return loss if torch.is_autocast_enabled(self.device.type) else loss.to(self.dtype)


def deferring(kernel: Kernel) -> Callable[..., torch.Tensor]:
    """Returns a `forward` for the output projection. It is the usual one without gradients, and under torch.compile."""
    tuned, sizes = getattr(torch, kernel.spec["arguments"][0]["dtype"]), kernel.spec["arguments"][1]["sizes"]

    def forward(self: torch.nn.Linear, input: torch.Tensor) -> torch.Tensor:
        if torch.compiler.is_compiling() or not torch.is_grad_enabled() or input.dim() < 2:
            return F.linear(input, self.weight)
        place = input.device.type
        dtype = torch.get_autocast_dtype(place) if torch.is_autocast_enabled(place) else input.dtype
        if dtype != tuned or type(self.weight) is not torch.nn.Parameter or list(self.weight.shape) != sizes:
            kernel.decline("a tensor has another type, dtype or size than was tuned")
            return F.linear(input, self.weight)
        # The logits may be first read after the optimizer's step, so they keep the weight as it is now.
        return Logits.of(input.to(dtype), self.weight.to(dtype, copy=self.weight.requires_grad), kernel, dtype)

    return forward
