"""Finds the results that autocast rounds before every use, so that a kernel may write them rounded, and only once."""

from collections.abc import Hashable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from workbench.optimizing.steps import tensors_in

_SIZES = ("shape", "size", "dim", "ndim", "device")


class Consumers(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._origins, self._dtypes = WeakIdKeyDictionary(), dict[Hashable, set[torch.dtype | None]]()

    def follow(self, tensor: torch.Tensor, origin: Hashable) -> None:
        self._origins[tensor] = origin

    def note(self, tensors: list[torch.Tensor], dtype: torch.dtype | None = None) -> None:
        """Notes a use of these tensors, as they are or rounded to `dtype`."""
        for each in tensors:
            if (origin := self._origins.get(each)) is not None:
                self._dtypes.setdefault(origin, set()).add(dtype)

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func.__self__ if func.__name__ == "__get__" else func, "__name__", "") not in _SIZES:
            given = tensors_in((args, kwargs))
            is_rounded = func is torch.nn.functional.linear and result.itemsize < given[0].itemsize
            self.note(given[:is_rounded], result.dtype if is_rounded else None)
            self.note(given[is_rounded:])
        return result

    @property
    def rounded(self) -> dict[Hashable, torch.dtype]:
        return {origin: dtype for origin, each in self._dtypes.items() for dtype in each if dtype and len(each) == 1}
