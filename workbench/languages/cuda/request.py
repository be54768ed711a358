"""One launch of a compiled kernel, checked against the GPU's limits."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from workbench.hardware.occupancy import SCHEDULERS
from workbench.languages.cuda import nvrtc, signature
from workbench.languages.cuda.source import CudaSource
from workbench.languages.faults import DoesNotFit

MAX_GRID = (2**31 - 1, 65535, 65535)
MAX_BLOCK = (1024, 1024, 64)
MAX_THREADS = 1024
REGISTERS_PER_BLOCK = 65536
Sizes = tuple[int, int, int]


@dataclass(frozen=True)
class CudaRequest:
    kernel: nvrtc.Compiled
    grid: Sizes
    block: Sizes
    arguments: list[signature.Argument]
    dynamic_shared_bytes: int
    stream: int

    @property
    def threads(self) -> int:
        return math.prod(self.block)

    @property
    def warps(self) -> int:
        return math.ceil(self.threads / 32)

    @property
    def shared_bytes(self) -> int:
        return self.kernel.static_shared_bytes + self.dynamic_shared_bytes

    @property
    def tensors(self) -> list[tuple[str, torch.Tensor]]:
        named = zip(self.kernel.parameters, self.arguments, strict=True)
        return [
            (parameter.name, value if isinstance(value, torch.Tensor) else value.tensor)
            for parameter, value in named
            if not isinstance(value, bytes)
        ]


@dataclass(frozen=True)
class CudaCall:
    """The arguments of `CudaKernel.launch` as the candidate gave them, before compilation and checks."""

    source: CudaSource
    grid: int | Sequence[int]
    block: int | Sequence[int]
    args: Sequence[Any]
    shared_bytes: int

    def prepare(self, arch: int, max_shared_bytes: int) -> CudaRequest:
        if not (isinstance(self.args, Sequence) and hasattr(self.shared_bytes, "__index__")):
            raise signature.BadArguments("`args` must be a tuple or a list, and `shared_bytes` an integer.")
        kernel = nvrtc.compile_for(self.source, arch)
        request = CudaRequest(
            kernel,
            _sizes("grid", self.grid),
            _sizes("block", self.block),
            signature.convert(self.source.name, kernel.parameters, self.args),
            operator.index(self.shared_bytes),
            torch.cuda.current_stream().cuda_stream,
        )
        if excess := _excess(request, max_shared_bytes):
            raise DoesNotFit(f"does not fit the GPU: {excess}")
        return request


def _sizes(name: str, given: Any) -> Sizes:
    try:
        x, y, z = map(
            operator.index, (*given, 1, 1)[: max(3, len(given))] if hasattr(given, "__len__") else (given, 1, 1)
        )
    except (TypeError, ValueError):
        raise signature.BadArguments(f"`{name}` must be one to three integers, and is {given!r}.") from None
    return x, y, z


def _excess(request: CudaRequest, max_shared_bytes: int) -> str:
    kernel, threads = request.kernel, request.threads
    if not all(0 <= size <= most for size, most in zip(request.grid, MAX_GRID, strict=True)):
        return f"the grid {request.grid} is outside the limits, {MAX_GRID}. Put large sizes on axis 0."
    if threads > MAX_THREADS or not all(0 < size <= most for size, most in zip(request.block, MAX_BLOCK, strict=True)):
        return f"the block is {request.block}, and may have 1 to {MAX_THREADS} threads, within {MAX_BLOCK}."
    if threads > kernel.max_threads:
        return f"the block has {threads} threads, and the kernel's __launch_bounds__ allow {kernel.max_threads}."
    # Registers are allocated in multiples of eight per thread, and equally on all the warp schedulers.
    registers = math.ceil(kernel.registers / 8) * 8 * 32 * math.ceil(request.warps / SCHEDULERS) * SCHEDULERS
    if registers > REGISTERS_PER_BLOCK:
        return (
            f"{threads} threads of {kernel.registers} registers need {registers}, and a block may have "
            f"{REGISTERS_PER_BLOCK}. Use fewer threads, or declare __launch_bounds__({threads})."
        )
    if request.dynamic_shared_bytes < 0 or request.shared_bytes > max_shared_bytes:
        return (
            f"the kernel needs {request.shared_bytes} bytes of shared memory and the GPU allows {max_shared_bytes}. "
            "Use smaller tiles."
        )
    return ""
