"""Gives the work of one of PyTorch's operators, as the cost model takes it."""

from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from workbench.costmodel.cost_model import Workload
from workbench.costmodel.library import LibraryCall
from workbench.problems.outline import matrix_flops

_GATHERS = ("embedding", "index", "index_select", "gather")


def of(
    func: Any, args: tuple, kwargs: dict[str, Any], read: list[torch.Tensor], result: Any, *, tf32: bool
) -> Workload:
    def size(tensor: torch.Tensor) -> int:
        return min(tensor.nbytes, tensor.untyped_storage().nbytes()) if tensor.layout == torch.strided else 0

    name, call = func.overloadpacket.__name__, None
    made = sum(size(each) for each in tree_leaves(result) if isinstance(each, torch.Tensor))
    sizes = [min(size(each), made) if name in _GATHERS else size(each) for each in read]
    if flops := matrix_flops(func, args, kwargs, result):
        bits = matrix_bits(min(each.itemsize for each in read if each.dim() and each.dtype != torch.bool), tf32=tf32)
        call = _library_call(name, args, result, flops, bits)
    return Workload(0, 0, 0, made + sum(sizes), written_bytes=made, library=call)


def matrix_bits(item_bytes: int, *, tf32: bool) -> int | None:
    return 8 * item_bytes if item_bytes < 4 or (item_bytes == 4 and tf32) else None


def has_tf32_on(func: Any) -> bool:
    """Whether PyTorch's settings let this operator use TF32."""
    backend = torch.backends.cudnn.conv if "conv" in func.__name__ else torch.backends.cuda.matmul  # type: ignore[attr-defined]
    return backend.fp32_precision == "tf32"


def _library_call(name: str, args: tuple, result: Any, flops: float, bits: int | None) -> LibraryCall:
    """Returns the shape of a product or a convolution. A backward convolution is taken for a wide one."""
    if name == "convolution":
        x, weight, _, strides, _, _, is_transposed, _, groups = args
        channels, columns = x.shape[1] // groups, result.shape[1] // groups
        reordered = sum(each.nbytes for each in (x, result) if each.stride(1) != 1) / (
            x.nbytes + result.nbytes + weight.nbytes
        )
        is_scattered = is_transposed and (max(strides) > 1 or x.ndim == 5)
        return LibraryCall("convolution", flops, bits, 0, columns, 0, channels, is_scattered, reordered)
    if "convolution" in name:
        return LibraryCall("convolution", flops, bits, columns=128, channels=128, reordered=1.0)
    if "mm" in name and isinstance(result, torch.Tensor):
        rows, columns = sorted(result.shape[-2:])
        return LibraryCall("product", flops, bits, rows, columns, round(flops / 2 / result.numel()))
    return LibraryCall("attention" if "attention" in name else "product", flops, bits)
