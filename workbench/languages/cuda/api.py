"""`CudaKernel`, through which a candidate launches CUDA C++."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from workbench.errors import UserError
from workbench.languages.cuda import driver
from workbench.languages.cuda.request import CudaCall
from workbench.languages.cuda.signature import BadArguments
from workbench.languages.cuda.source import CudaSource
from workbench.languages.cuda.tensor_map import TensorMap


class CudaKernel:
    """A CUDA C++ kernel that a candidate can launch.

    It is compiled at its first launch and cached by content, so it costs little to make one in every call of `run`.

    Args:
        source: The CUDA C++ source, which NVRTC compiles as C++17.
        name: The name of a __global__ function, or an instance of a template such as `scale<float>`.
        defines: Preprocessor macros by name. True and False become 1 and 0.
    """

    def __init__(self, source: str, name: str, defines: Mapping[str, bool | int | float | str] | None = None) -> None:
        if not (isinstance(source, str) and isinstance(name, str) and isinstance(defines or {}, Mapping)):
            raise BadArguments("`source` and `name` must be strings, and `defines` a dict.")
        macros = tuple((key, str(+value if type(value) is bool else value)) for key, value in (defines or {}).items())
        self._source = CudaSource(source, name, macros, sys._getframe(1).f_code.co_filename)

    def launch(
        self, grid: int | Sequence[int], block: int | Sequence[int], args: Sequence[Any], shared_bytes: int = 0
    ) -> None:
        """Queues the kernel on PyTorch's current stream.

        Args:
            grid: The number of blocks, as one to three integers. A grid of no blocks does nothing.
            block: The threads per block, as one to three integers.
            args: The kernel's arguments. A tensor goes as a pointer, None as null, a number as its parameter's type.
                A structure is given as its bytes: a `ctypes.Structure`, `bytes`, or the result of `tensor_map`.
            shared_bytes: The dynamic shared memory per block, up to the GPU's limit.
        """
        routes[-1](CudaCall(self._source, grid, block, args, shared_bytes))

    @staticmethod
    def tensor_map(tensor: torch.Tensor, box: Sequence[int], swizzle_bytes: int = 0) -> TensorMap:
        """Returns a TMA descriptor, for a parameter that is declared `const __grid_constant__ CUtensorMap`.

        Args:
            tensor: The tensor in global memory. Elements outside it read as zero.
            box: The shape of the tile that one copy moves, with its axes in the tensor's order.
            swizzle_bytes: The swizzle of the tile in shared memory: 0, 32, 64 or 128.
        """
        return TensorMap(tensor, tuple(box), swizzle_bytes)


def _to_gpu(call: CudaCall) -> None:
    if not torch.cuda.is_available() or torch.version.hip:
        raise UserError(f"{call.source.name} needs an NVIDIA GPU. Without one, use `workbench check PROBLEM FILE`.")
    device = torch.cuda.current_device()
    gpu: Any = torch.cuda.get_device_properties(device)
    request = call.prepare(10 * gpu.major + gpu.minor, gpu.shared_memory_per_block_optin)
    for name, tensor in request.tensors:
        if tensor.get_device() != device:
            raise BadArguments(f"`{name}` is on {tensor.device}, and {call.source.name} runs on cuda:{device}.")
    driver.start(request)


routes: list[Callable[[CudaCall], None]] = [_to_gpu]
"""The launch handlers, of which the last gets every launch. A child process appends its own to intercept them."""
