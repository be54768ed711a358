"""A minimal `Problem` for exported packages, which keeps a problem file's fields and makes inputs at any shape."""

import contextlib
import random
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

Shape = dict[str, int]


class Problem:
    def __init__(
        self,
        *,
        reference: Callable[..., Any],
        inputs: Callable[..., Any],
        dtype: torch.dtype = torch.float32,
        valid: Callable[..., bool] | None = None,
        multiple_of: dict[str, int] | None = None,
        at_least: dict[str, int] | None = None,
        at_most: dict[str, int | str] | None = None,
        **others: Any,
    ) -> None:
        self.reference, self.inputs, self.dtype = reference, inputs, dtype
        self.valid, self.multiple_of, self.at_least = valid, multiple_of or {}, at_least or {}
        self.at_most = at_most or {}
        vars(self).update(others)

    def allows(self, shape: Shape) -> bool:
        aligned = all(size % self.multiple_of.get(axis, 1) == 0 for axis, size in shape.items())
        large_enough = all(size >= self.at_least.get(axis, 1) for axis, size in shape.items())
        bounds = {axis: shape[bound] if isinstance(bound, str) else bound for axis, bound in self.at_most.items()}
        small_enough = all(shape[axis] <= bound for axis, bound in bounds.items())
        return aligned and large_enough and small_enough and (self.valid is None or bool(self.valid(**shape)))

    def make_inputs(self, shape: Shape, device: str) -> list[Any]:
        made = self.inputs(**shape, dtype=self.dtype, device=device)
        return [_placed(value, device) for value in (made if isinstance(made, tuple | list) else [made])]

    def sketch(self, shape: Shape) -> list[Any]:
        """Returns inputs for their layouts only, with as little memory as possible and the RNG states unchanged."""
        state = random.getstate()
        live = torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing()
        try:
            with torch.random.fork_rng(devices=range(torch.cuda.device_count()) if live else []):
                with contextlib.suppress(Exception), torch.device("meta"):
                    return self.make_inputs(shape, "meta")
                with contextlib.suppress(Exception), _LargeFloatsOnMeta():
                    return self.make_inputs(shape, "cpu")
                return self.make_inputs(shape, "cpu")
        finally:
            random.setstate(state)


def _placed(value: Any, device: str) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return value.detach() if value.is_meta else value.detach().to(device)


class _LargeFloatsOnMeta(TorchDispatchMode):
    """Puts only large float tensors on the meta device, for an `inputs` that reads small tensors such as lengths."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        on_meta = kwargs | ({"device": torch.device("meta")} if "device" in kwargs else {})
        if any(each.is_meta for each in tensors):
            args, on_meta = tree_map(lambda x: x.to("meta") if isinstance(x, torch.Tensor) else x, (args, on_meta))
            return func(*args, **on_meta)
        if "device" in kwargs and not tensors:
            shaped = func(*args, **on_meta)
            if shaped.is_floating_point() and shaped.numel() > 4096:
                return shaped
        return func(*args, **kwargs)


def as_list(result: Any) -> list[torch.Tensor]:
    return [] if result is None else list(result) if isinstance(result, tuple | list) else [result]
