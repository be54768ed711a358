"""Keeps a Python number, such as a learning rate, as a kernel argument. Inductor would bake it into the code.

The reference is traced with a `Scalar` in the number's place. Arithmetic on it is recorded, to be done on the host as
PyTorch would. Where it meets a tensor it becomes an element of a table, whose loads are later turned into arguments.
"""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

TABLE_SIZE = 64
_SAME_WITH_A_TENSOR = re.compile(
    r"_*[ri]?(add|sub|mul|(true)?div|addc(mul|div)|lerp|clamp(_min|_max)?|clip|where|masked_fill|[lg][te])_*"
)


def _operator(form: str) -> Callable[..., Any]:
    def method(self: "Scalar", other: Any = 0) -> Any:
        if not isinstance(other, Scalar | int | float):
            return NotImplemented
        theirs = other.code if isinstance(other, Scalar) else f"float('{other}')" if "n" in repr(other) else other
        return Scalar(form.format(f"({self.code})", f"({theirs})"), self._table, self._slots)

    return method


class Scalar:
    """Stands in for a Python number during tracing. Any operation that needs its value raises TypeError."""

    def __init__(self, code: str, table: torch.Tensor, slots: list[str]) -> None:
        """`code` is the number's Python expression, and `slots` collects the code for each element of `table`."""
        self.code, self._table, self._slots = code, table, slots

    __add__, __radd__ = _operator("{0} + {1}"), _operator("{1} + {0}")
    __sub__, __rsub__ = _operator("{0} - {1}"), _operator("{1} - {0}")
    __mul__, __rmul__ = _operator("{0} * {1}"), _operator("{1} * {0}")
    __truediv__, __rtruediv__ = _operator("{0} / {1}"), _operator("{1} / {0}")
    __pow__, __rpow__ = _operator("{0} ** {1}"), _operator("{1} ** {0}")
    __neg__ = _operator("-{0}")

    def __bool__(self) -> bool:
        raise TypeError("the reference branches on a number")

    def __eq__(self, _: object) -> bool:
        return bool(self)

    def _as_tensor(self) -> torch.Tensor:
        if self.code not in self._slots:
            self._slots.append(self.code)
        return self._table[self._slots.index(self.code)]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__, dict(kwargs or {})
        # A number takes the dtype of a float tensor that it meets. Allow only calls where the table's element does too.
        tensors = [each for each in tree_leaves(args) if isinstance(each, torch.Tensor)]
        floats = [each for each in tensors if each.is_floating_point()]
        if not _SAME_WITH_A_TENSOR.fullmatch(name) or not any(each.dim() or each.itemsize > 2 for each in floats):
            raise TypeError(f"{name} needs the number itself")
        factor = "value" if name.startswith("addc") else "alpha"
        if isinstance(kwargs.get(factor), Scalar):
            args = (args[0], args[1] * kwargs.pop(factor), *args[2:])
        args, kwargs = tree_map_only(Scalar, Scalar._as_tensor, (args, kwargs))
        return func(*args, **kwargs)
