"""Describes a tensor to the TMA unit. Its limits and numbers are those of cuTensorMapEncodeTiled in cuda.h."""

import ctypes
from dataclasses import dataclass

import torch

from workbench.languages.faults import DoesNotCompile

SIZE_BYTES = 128
_SWIZZLES = (0, 32, 64, 128)
_TYPES = {torch.int32: 3, torch.int64: 5, torch.float16: 6, torch.float32: 7, torch.float64: 8, torch.bfloat16: 9}
_UNSIGNED = {1: 0, 2: 1, 4: 2, 8: 4}
_L2_PROMOTION_128_BYTES = 2


@dataclass(frozen=True)
class TensorMap:
    tensor: torch.Tensor
    box: tuple[int, ...]
    swizzle_bytes: int

    def __post_init__(self) -> None:
        tensor, row_bytes = self.tensor, self.box[-1] * self.tensor.itemsize if self.box else 0
        rules = {
            "the tensor must have 1 to 5 axes, and the box as many": 1 <= tensor.ndim == len(self.box) <= 5,
            "no axis may be empty": tensor.numel() > 0,
            "the last axis must be contiguous": tensor.stride()[-1:] == (1,),
            "the tensor's address and other strides must be multiples of 16 bytes": not any(
                each * tensor.itemsize % 16 for each in (tensor.storage_offset(), *tensor.stride()[:-1])
            ),
            "each side of the box must be 1 to 256": all(1 <= each <= 256 for each in self.box),
            "a row of the box must be a multiple of 16 bytes": row_bytes % 16 == 0,
            f"the swizzle must be one of {_SWIZZLES}": self.swizzle_bytes in _SWIZZLES,
            "a row of the box must not be longer than the swizzle": row_bytes <= (self.swizzle_bytes or row_bytes),
        }
        if broken := next((rule for rule, holds in rules.items() if not holds), None):
            raise DoesNotCompile(f"no tensor map has the box {self.box} in a tensor {tuple(tensor.shape)}: {broken}.")

    def encode(self) -> bytes:
        """Asks the driver for the CUtensorMap. It lists the axes from the innermost outwards."""
        tensor, rank, room = self.tensor, len(self.box), ctypes.create_string_buffer(2 * SIZE_BYTES)
        address = -(-ctypes.addressof(room) // 64) * 64
        status = ctypes.CDLL("libcuda.so.1").cuTensorMapEncodeTiled(
            ctypes.c_void_p(address),
            _TYPES.get(tensor.dtype, _UNSIGNED[tensor.itemsize]),
            rank,
            ctypes.c_void_p(tensor.data_ptr()),
            (ctypes.c_uint64 * rank)(*tensor.shape[::-1]),
            (ctypes.c_uint64 * rank)(*(each * tensor.itemsize for each in tensor.stride()[-2::-1])),
            (ctypes.c_uint32 * rank)(*self.box[::-1]),
            (ctypes.c_uint32 * rank)(*[1] * rank),
            0,  # No interleaving.
            _SWIZZLES.index(self.swizzle_bytes),
            _L2_PROMOTION_128_BYTES,
            0,  # Elements outside the tensor read as zero.
        )
        if status:
            raise RuntimeError(f"cuTensorMapEncodeTiled returned {status}")
        return ctypes.string_at(address, SIZE_BYTES)
