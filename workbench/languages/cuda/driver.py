"""Loads a cubin through CuPy and launches it. This is the part of the CUDA support that needs a GPU."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from workbench.languages.cuda.nvrtc import Compiled
from workbench.languages.cuda.request import CudaRequest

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
    # CuPy passes a NumPy scalar as its bytes, and would widen a Python number to 64 bits.
    arguments = tuple(
        np.uint64(value.data_ptr()) if isinstance(value, torch.Tensor) else np.frombuffer(value, f"u{len(value)}")[0]
        for value in request.arguments
    )
    stream = cupy.cuda.Stream.from_external(_Stream(request.stream))
    function.handle(request.grid, request.block, arguments, request.dynamic_shared_bytes, stream)


@functools.cache
def _load(kernel: Compiled, device: int) -> _Function:
    import cupy

    module = cupy.cuda.Module()
    with cupy.cuda.Device(device):
        module.load(kernel.cubin)
    return _Function(module.get_function(kernel.symbol), max(DEFAULT_SHARED_BYTES - kernel.static_shared_bytes, 0))
