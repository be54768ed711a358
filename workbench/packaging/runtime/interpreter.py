"""Runs Triton kernels on CPU tensors in Triton's own interpreter, mended where that differs from a GPU."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

_RENAMED = {"nearbyint": "round", "rint": "round", "fast_expf": "exp", "fast_dividef": "div", "fast_tanhf": "tanh"}


@contextlib.contextmanager
def interpreting() -> Iterator[None]:
    """Within it kernels are interpreted, even if Triton was imported without TRITON_INTERPRET."""
    from triton.language.extra import libdevice
    from triton.runtime.autotuner import Autotuner
    from triton.runtime.jit import JITFunction

    _mend()
    as_interpreted: dict[str, Any] = {
        "run": lambda kernel, *args, **kwargs: _interpreted(kernel.fn).run(*args, **kwargs),
        "__call__": lambda kernel, *args, **kwargs: _interpreted(kernel.fn)(*args, **kwargs),
    }
    with (
        mock.patch.multiple(JITFunction, **as_interpreted),
        mock.patch.dict(vars(libdevice), _libdevice()),
        mock.patch.object(Autotuner, "_bench", lambda *_, **__: [0.0] * 3),  # It cannot time configs.
    ):
        yield


@functools.cache
def _interpreted(function: Any) -> Any:
    from triton.runtime.interpreter import InterpretedFunction

    return InterpretedFunction(function)


@functools.cache
def _libdevice() -> dict[str, Any]:
    """Returns PyTorch's functions in the place of libdevice's, which the interpreter lacks."""
    import triton.language as tl
    from triton.language.extra import libdevice
    from triton.runtime.interpreter import TensorHandle

    def from_pytorch(function: Any, *args: Any) -> Any:
        args = tuple(x.to(tl.float32) if isinstance(x, tl.tensor) and x.dtype == tl.bfloat16 else x for x in args)
        result = function(
            *(torch.tensor(x.handle.data) if isinstance(x, tl.tensor) else getattr(x, "value", x) for x in args)
        )
        like = max((x for x in args if isinstance(x, tl.tensor)), key=lambda x: x.handle.data.size)
        dtype = {torch.bool: tl.int1, torch.float64: tl.float64}.get(result.dtype, tl.float32)
        data = (result.float() if dtype == tl.float32 else result).numpy()
        return tl.tensor(TensorHandle(data, dtype), tl.block_type(dtype, like.type.shape) if like.shape else dtype)

    found = {name: getattr(torch, _RENAMED.get(name, name), None) for name in vars(libdevice) if name[0] != "_"}
    found["round"] = lambda x: (x.abs() + 0.5).floor().copysign(x)
    return {name: functools.partial(from_pytorch, each) for name, each in found.items() if callable(each)}


@functools.cache
def _mend() -> None:
    import numpy as np
    import triton.language as tl
    from triton.runtime import interpreter
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    # It holds bfloat16 as uint16, on which it would do its arithmetic.
    def wide(value: Any) -> Any:
        if isinstance(value, TensorHandle) and value.dtype.scalar == tl.bfloat16:
            return TensorHandle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
        return value

    def narrow(data: Any) -> Any:
        rounded = torch.from_numpy(np.array(data, np.float32)).bfloat16()
        return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    def in_float32(method: Any, typed_by: int) -> Any:
        def repaired(builder: Any, *args: Any) -> Any:
            result = method(builder, *map(wide, args))
            is_narrow = args[typed_by].dtype.scalar == tl.bfloat16 and result.data.dtype != bool
            return narrow(result.data) if is_narrow else result

        return repaired

    for name, typed_by in {"unary_op": 0, "binary_op": 0, "ternary_op": 2, "create_fma": 2, "create_dot": 2}.items():
        setattr(InterpreterBuilder, name, in_float32(getattr(InterpreterBuilder, name), typed_by))
    cast = InterpreterBuilder.cast_impl
    InterpreterBuilder.get_bf16 = lambda builder, value: narrow([value])
    InterpreterBuilder.cast_impl = lambda builder, value, to: (
        narrow(wide(value).data) if to.scalar == tl.bfloat16 else cast(builder, wide(value), to)
    )

    # In Triton 3.6 with NumPy 2.4, it cannot loop up to a run-time bound.
    patch_tensor = interpreter._patch_lang_tensor

    def with_index(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = with_index
