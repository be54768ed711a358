"""Reduces every memory operation of the IR, through pointers or through a descriptor, to pointers and a mask."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.languages.faults import DeviceFault
from workbench.languages.triton import formats
from workbench.languages.triton.arithmetic import spread
from workbench.languages.triton.ir import Op, Type

# Gluon's copies between global and shared memory.
TMA_LOAD, TMA_STORE = "ttng.async_tma_copy_global_to_local", "ttng.async_tma_copy_local_to_global"
TMA_REDUCE, ASYNC_LOAD = "ttng.async_tma_reduce", "ttg.async_copy_global_to_local"
LOADS = ("tt.load", "tt.descriptor_load", "tt.descriptor_gather", TMA_LOAD, ASYNC_LOAD)
STORES = ("tt.store", "tt.descriptor_store", "tt.descriptor_scatter", TMA_STORE)
ATOMICS = ("tt.atomic_rmw", "tt.atomic_cas", "tt.descriptor_reduce", TMA_REDUCE)
ACCESSES = LOADS + STORES + ATOMICS


@dataclass
class Access:
    pointers: np.ndarray
    mask: np.ndarray | None
    value: Any
    """The value that is written. For a load, the value of the masked lanes, or None where that is undefined."""


def tile(op: Op) -> Type:
    """Returns the shape and element type of the tile that one program loads or stores."""
    return op.types[-1]


def has_descriptor(op: Op) -> bool:
    return op.name in ACCESSES and op.types[0].descriptor


def item_bytes(op: Op) -> int:
    return formats.dtype(tile(op).element).itemsize


def make_descriptor(base: np.ndarray, geometry: list[np.ndarray], *, pads_with_nan: bool) -> np.ndarray:
    """Returns a tensor descriptor as a row of integers: its base, its padding mode, then its sizes and strides."""
    return np.stack(np.broadcast_arrays(base, np.array([pads_with_nan]), *geometry), -1).astype(np.int64)


def address_operands(op: Op) -> list[int]:
    """Returns the positions of the operands that decide which addresses an access touches."""
    count = len(op.operands)
    if op.name == TMA_LOAD:  # Its buffer and its barrier come before its predicate.
        return [*range(count - 3), count - 1]
    if has_descriptor(op):
        return list(range(count if op.name in LOADS else count - 1))
    mask = {"tt.load": 1, "tt.atomic_cas": count}.get(op.name, 2)
    return [0, mask] if mask < count else [0]


def resolve(op: Op, values: tuple[Any, ...], active: np.ndarray, programs: int) -> Access:
    """Returns an op's pointers and mask at full shape. A load that is the same in all programs is made only once."""
    if op.name == TMA_LOAD:
        active = active & values[-1]
    if has_descriptor(op):
        access = _through_descriptor(op, values, active)
    else:
        where = address_operands(op)
        value = values[2:] if op.name in ("tt.load", "tt.atomic_cas") else values[1:]
        if op.name == ASYNC_LOAD:
            value = (np.zeros((), formats.dtype(tile(op).element)),)
        access = Access(values[0], values[where[1]] if len(where) > 1 else None, value[0] if value else None)
    mask = active.reshape(-1, *[1] * len(tile(op).shape))
    mask = mask if access.mask is None else mask & access.mask
    access.mask = None if mask.all() else mask
    if op.name in LOADS:
        programs = max(len(access.pointers), 1 if access.mask is None else len(mask))
    shape = (programs, *tile(op).shape)
    if access.pointers.shape != shape:
        access.pointers = np.broadcast_to(access.pointers, shape)
    if access.mask is not None and mask.shape != shape:
        access.mask = np.broadcast_to(mask, shape)
    return access


def misaligned_descriptor() -> DeviceFault:
    return DeviceFault("a tensor descriptor needs its base, its strides and its last offset in multiples of 16 bytes")


def _through_descriptor(op: Op, values: tuple[Any, ...], active: np.ndarray) -> Access:
    descriptor, block, dtype = values[0], op.types[0].shape, formats.dtype(tile(op).element)
    rank = len(block)
    starts = values[1 : 1 + rank]
    if op.name.endswith(("gather", "scatter")):
        block = tile(op).shape
    base, padding, *geometry = (column.reshape(-1, *[1] * rank) for column in descriptor.T)
    sizes, strides = geometry[:rank], geometry[rank:]
    misaligned = base % 16 | starts[-1].reshape(-1, *[1] * rank) * dtype.itemsize % 16
    for stride in strides[:-1]:
        misaligned = misaligned | stride * dtype.itemsize % 16
    if (active & (misaligned.ravel() != 0)).any():
        raise misaligned_descriptor()
    pointers, mask = base, np.ones_like(base, np.bool_)
    for axis, (start, size, stride) in enumerate(zip(starts, sizes, strides, strict=True)):
        along = start if start.ndim == 2 else start[:, None] + np.arange(block[axis])
        along = along.reshape(len(along), *[-1 if other == axis else 1 for other in range(rank)])
        pointers = pointers + along * (stride * dtype.itemsize)
        mask = mask & (along >= 0) & (along < size)
    # The compiler may drop leading axes of length 1 from the tile.
    pointers, mask = (spread(x, Type(block, "")).reshape(-1, *tile(op).shape) for x in (pointers, mask))
    if op.name not in LOADS:
        return Access(pointers, mask, values[-1])
    return Access(pointers, mask, np.array(np.nan if padding.any() else 0).astype(dtype))
