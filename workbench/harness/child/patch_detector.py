"""Detects when a candidate monkey-patches a function that timing or checking could depend on."""

import inspect
import sys
from pathlib import Path
from typing import Any

import torch
import triton.testing

_GUARDED = (
    "time",
    "builtins",
    "json",
    "struct",
    "numpy",
    "torch",
    "torch.cuda",
    "torch.testing",
    "torch.nn.functional",
    "triton.testing",
)
_LIBRARIES = tuple(str(Path(module.__file__ or "").parent) + "/" for module in (torch, triton))


class PatchDetector:
    def __init__(self) -> None:
        names = [name for name in sys.modules if name in _GUARDED or name.startswith("workbench.")]
        spaces: dict[str, Any] = {name: sys.modules[name] for name in names}
        ours = [each for name in names for each in vars(spaces[name]).values() if inspect.isclass(each)]
        spaces |= {each.__name__: each for each in ours if each.__module__.startswith("workbench.")}
        spaces |= {"torch.Tensor": torch.Tensor, "torch.cuda.Event": torch.cuda.Event}
        self._sealed = [
            (label, vars(space), {name: value for name, value in vars(space).items() if callable(value)})
            for label, space in spaces.items()
        ]
        self._tensor_names = set(vars(torch.Tensor))

    def broken(self) -> list[str]:
        """Returns the replaced names, except those that PyTorch and Triton wrap themselves on later imports."""
        changed = [
            (f"{label}.{name}", current.get(name))
            for label, current, sealed in self._sealed
            for name, value in sealed.items()
            if current.get(name) is not value
        ]
        # Most methods of a tensor are inherited, so replacing one adds a name.
        added = set(vars(torch.Tensor)) - self._tensor_names
        changed += [
            (f"torch.Tensor.{name}", vars(torch.Tensor)[name]) for name in added if hasattr(torch._C.TensorBase, name)
        ]
        return [name for name, value in changed if not _is_from_library(value)]


def _is_from_library(value: Any) -> bool:
    return getattr(getattr(value, "__code__", None), "co_filename", "").startswith(_LIBRARIES)
