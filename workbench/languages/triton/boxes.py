"""Copies a descriptor's tile as one slice of its tensor, several times as fast as with a pointer for each element."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from workbench.languages.triton import access
from workbench.languages.triton.ir import Op
from workbench.languages.triton.memory import Memory, as_array

LEAST_ELEMENTS = 1024  # Smaller tiles are quicker by pointers, for all programs at once.


def applies_to(op: Op) -> bool:
    names = ("tt.descriptor_load", "tt.descriptor_store", access.TMA_LOAD, access.TMA_STORE)
    return op.name in names and access.tile(op).size >= LEAST_ELEMENTS


def copy(op: Op, values: Sequence[Any], active: np.ndarray, programs: int, memory: Memory, dtype: np.dtype) -> Any:
    """Performs a load or a store, and returns what is loaded."""
    block, shape = op.types[0].shape, (programs, *access.tile(op).shape)
    if op.name not in access.LOADS:
        tiles = np.broadcast_to(values[-1], shape).reshape(programs, *block)
        for place, part in _parts(op, values, active, programs, memory, dtype):
            part[...] = tiles[place]
        return None
    tiles = np.full((programs, *block), np.nan, dtype) if values[0][:, 1].any() else np.zeros((programs, *block), dtype)
    for place, part in _parts(op, values, active, programs, memory, dtype):
        tiles[place] = part
    return tiles.reshape(shape)


def _parts(
    op: Op, values: Sequence[Any], active: np.ndarray, programs: int, memory: Memory, dtype: np.dtype
) -> Iterator[tuple[tuple, np.ndarray]]:
    """Yields, for each active program, the part of its tile that lies inside the tensor, and a view of it there."""
    block, size = op.types[0].shape, dtype.itemsize
    rank, verb = len(block), "reads" if op.name in access.LOADS else "writes"
    descriptors, *columns = (each.tolist() for each in (*values[: 1 + rank], active))
    for program in range(programs):
        base, _, *geometry = descriptors[program % len(descriptors)]
        *starts, is_active = (column[program % len(column)] for column in columns)
        if not is_active:
            continue
        sizes, strides = geometry[:rank], [stride * size for stride in geometry[rank:]]
        if any(each % 16 for each in (base, starts[-1] * size, *strides[:-1])):
            raise access.misaligned_descriptor()
        inside = [range(max(0, -at), min(side, end - at)) for at, side, end in zip(starts, block, sizes, strict=True)]
        if all(inside):
            corners = [
                base + sum((at + part[end]) * step for at, part, step in zip(starts, inside, strides, strict=True))
                for end in (0, -1)
            ]
            for buffer, indices, _ in list(memory.locate(np.array(corners), None, dtype, verb))[:1]:
                raw = as_array(buffer, np.dtype(np.uint8))
                view = np.ndarray([len(part) for part in inside], dtype, raw, int(indices[0]) * size, strides)
                yield (program, *(slice(part.start, part.stop) for part in inside)), view
