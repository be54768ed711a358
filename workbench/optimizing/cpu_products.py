"""Takes 16-bit matrix products in float32 on the CPU, where they can otherwise be 15 times slower."""

import contextlib
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_aten = torch.ops.aten
_PRODUCTS = (_aten.mm.default, _aten.addmm.default, _aten.bmm.default, _aten.baddbmm.default)


class WideProducts(TorchDispatchMode):
    """The result is rounded once, as after a GPU's float32 accumulator. A mode entered later sees the 16-bit call."""

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        is_narrow = func in _PRODUCTS and args[0].is_cpu and args[0].dtype in (torch.bfloat16, torch.float16)
        if is_narrow and all(each.dtype == args[0].dtype for each in args):
            return func(*(each.float() for each in args), **(kwargs or {})).to(args[0].dtype)
        return func(*args, **(kwargs or {}))


def on(device: torch.device) -> Any:
    """Returns the mode for a CPU. On a GPU it would slow down the steps that are timed."""
    return WideProducts() if device.type == "cpu" else contextlib.nullcontext()
