"""Loads a cubin through CuPy and launches it. This is the part of the CUDA support that needs a GPU."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from workbench.languages.cuda.nvrtc import Compiled
from workbench.languages.cuda.request import CudaRequest
from workbench.languages.cuda.signature import Argument

DEFAULT_SHARED_BYTES = 48 * 1024
_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8  # The value in the CUDA driver's enum CUfunction_attribute.


@dataclass
class _Function:
    handle: Any
    allowed_shared_bytes: int


@dataclass
class _Stream:
    """Wraps a raw stream handle in the CUDA stream protocol (`__cuda_stream__`), which CuPy accepts."""

    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


def start(request: CudaRequest) -> None:
    import cupy

    if 0 in request.grid:
        return
    function = _load(request.kernel, torch.cuda.current_device())
    if request.dynamic_shared_bytes > function.allowed_shared_bytes:
        size = request.dynamic_shared_bytes
        cupy.cuda.driver.funcSetAttribute(function.handle.ptr, _MAX_DYNAMIC_SHARED_SIZE_BYTES, size)
        function.allowed_shared_bytes = size
    arguments = tuple(map(_for_cupy, request.arguments))
    stream = cupy.cuda.Stream.from_external(_Stream(request.stream))
    function.handle(request.grid, request.block, arguments, request.dynamic_shared_bytes, stream)


def _for_cupy(value: Argument) -> Any:
    """CuPy passes a NumPy scalar, or an array of one element, as its bytes. It would widen a Python number."""
    if isinstance(value, torch.Tensor):
        return np.uint64(value.data_ptr())
    data = value if isinstance(value, bytes) else value.encode()
    return (
        np.frombuffer(data, f"u{len(data)}")[0] if len(data) in (1, 2, 4, 8) else np.frombuffer(data, f"V{len(data)}")
    )


@functools.cache
def _load(kernel: Compiled, device: int) -> _Function:
    import cupy

    module = cupy.cuda.Module()
    with cupy.cuda.Device(device):
        module.load(kernel.cubin)
    return _Function(module.get_function(kernel.symbol), max(DEFAULT_SHARED_BYTES - kernel.static_shared_bytes, 0))
