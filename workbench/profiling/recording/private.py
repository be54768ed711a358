"""The private interfaces of PyTorch that recording needs. test_profile.py fails if one moves."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch


def mark(name: str) -> None:
    """Emits an instant event into the trace or NVTX, at a tenth of the cost of record_function."""
    with torch._C._profiler._RecordFunctionFast(name):
        pass


def is_profiling() -> bool:
    return torch.autograd._profiler_enabled()


def has_compiled() -> bool:
    dynamo = sys.modules.get("torch._dynamo.utils")
    return bool(dynamo and dynamo.counters["stats"]["unique_graphs"])


def uncompiled(function: Callable) -> Callable:
    """Works like torch.compiler.disable, but does not import the compiler before the first call."""
    return torch._disable_dynamo(functools.partial(function))  # It sets an attribute; a bound method allows none.


def hide_from_compiler(*functions: Callable) -> None:
    """Makes Dynamo skip these functions. It would compile a trace function that is called in a compiled region."""
    if "torch._dynamo" in sys.modules:
        for function in functions:
            torch._dynamo.eval_frame.skip_code(function.__code__)


def unwatched() -> Any:
    return torch._C.DisableTorchFunction()


def has_storage(tensor: torch.Tensor) -> bool:
    """Returns whether the tensor has storage. The tensors inside vmap and grad have none."""
    return torch._C._has_storage(tensor)


def version_of(tensor: torch.Tensor) -> int:
    """Returns the tensor's version counter, which rises with each write, or 0 for an inference tensor."""
    return 0 if tensor.is_inference() else tensor._version


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


MODULE_CALL = torch.nn.Module._call_impl.__code__
