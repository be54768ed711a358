"""Turns a launch's Python arguments into the values that its IR expects."""

import functools
from typing import Any

import numpy as np

from workbench.languages.faults import DoesNotFit
from workbench.languages.launch import Buffer, Buffers
from workbench.languages.triton import access, formats, ir
from workbench.languages.triton.hooks import TritonRequest, first_ir
from workbench.languages.triton.interpreter import Bound
from workbench.languages.triton.memory import Memory

MAX_GRID = (2**31 - 1, 65535, 65535)
_parse = functools.cache(ir.parse)


def bind(launch: TritonRequest, buffers: Buffers) -> Bound:
    if not all(0 <= size <= most for size, most in zip(launch.grid, MAX_GRID, strict=True)):
        raise DoesNotFit(f"the grid {launch.grid} is outside the GPU's limits, {MAX_GRID}. Put large sizes on axis 0.")
    module, memory = _parse(launch.kernel.asm[first_ir(launch.kernel.src)]), Memory()

    def pointer(name: str, value: Any) -> np.ndarray:
        tensor = getattr(value, "base", value)
        address = tensor.untyped_storage().data_ptr()
        buffer = buffers.get(address) or Buffer("", address, 0, has_data=False)
        named = Buffer(f"`{name}`", address, buffer.size_bytes, buffer.has_data)
        return np.array([memory.add(named) + tensor.storage_offset() * tensor.element_size()])

    types = module.entry.types
    values: list[Any] = []
    for name, value in launch.arguments:
        if not hasattr(value, "block_shape"):
            values.append(pointer(name, value) if types[len(values)].pointer else value)
            continue
        geometry, pads_with_nan = [*value.shape, *value.strides], value.padding == "nan"
        if types[len(values)].descriptor:
            sizes = [np.array([size]) for size in geometry]
            values.append(access.make_descriptor(pointer(name, value), sizes, pads_with_nan=pads_with_nan))
        else:  # Before Hopper, the compiler passes a descriptor's fields as separate arguments.
            flags = [pads_with_nan, *([value.round_f32_to_tf32] if hasattr(value, "round_f32_to_tf32") else [])]
            values += [pointer(name, value), *geometry, *flags]
        values += geometry
    for buffer in buffers.values():  # A kernel can reach any of them through a table of addresses.
        memory.add(buffer)
    arguments = [
        value if isinstance(value, np.ndarray) else np.array([value]).astype(formats.dtype(of.element))
        for value, of in zip(values, types, strict=True)
    ]
    return Bound(module, launch.grid, arguments, memory)
