"""Computes a launch's results on the CPU, from the IR that the real compiler's front end made of the kernel.

Triton's own interpreter runs the kernel's Python source, and differs from a GPU in bfloat16, TF32, casts, scalars
and libdevice. In the IR all of these are explicit, and NumPy can run many programs at once.
"""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.languages.faults import DeviceFault, Unsupported
from workbench.languages.schedule import Schedule
from workbench.languages.triton import access, boxes, formats
from workbench.languages.triton.arithmetic import Function, input_precision, keeps_fp8_accumulator, spread
from workbench.languages.triton.control import BARRIERS, IrMachine, Scope, Values
from workbench.languages.triton.ir import DOTS, IrModule, Op
from workbench.languages.triton.memory import Memory, as_array
from workbench.languages.triton.warp_races import Returns, Touch

BATCH_ELEMENTS = 2**16  # A batch this large hides Python's overhead and still fits in the CPU's cache.
MAX_SPINS = 20_000
_ATOMICS: dict[str, Any] = {
    **dict.fromkeys(["add", "fadd"], np.add),
    **dict.fromkeys(["max", "umax"], np.maximum),
    **dict.fromkeys(["min", "umin"], np.minimum),
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
_REDUCTIONS: dict[str, np.ufunc] = {"arith.addf": np.add, "arith.maxnumf": np.fmax, "arith.minnumf": np.fmin}


@dataclass
class Bound:
    """A launch with its arguments turned into the IR's values."""

    module: IrModule
    grid: tuple[int, int, int]
    arguments: Values
    memory: Memory

    @property
    def programs(self) -> int:
        return math.prod(self.grid)


def pointer_function(op: Op, memory: Memory) -> Function | None:
    """Returns the function for an op that makes a pointer, an address or a descriptor, or None for any other op."""
    if op.name == "tt.make_tensor_descriptor":
        nan = "nan" in op.text.rpartition("]")[2] or op.attribute("padding") == "2"
        return lambda base, *geometry: access.make_descriptor(base, list(geometry), pads_with_nan=nan)
    if op.name == "ttng.tensormap_create":
        return functools.partial(_tensor_map, op)
    if op.name in ("ttg.global_scratch_alloc", "ttng.reinterpret_tensor_descriptor"):
        return lambda *made: made[0] if made else np.zeros(1, np.int64)
    return {"tt.ptr_to_int": memory.to_addresses, "tt.int_to_ptr": memory.from_addresses}.get(op.name)


def _tensor_map(op: Op, _: np.ndarray, base: np.ndarray, *fields: np.ndarray) -> np.ndarray:
    """Gluon's descriptor lists the box, the sizes and the strides in bytes, each from the innermost axis outwards."""
    rank, item_bytes = (len(fields) + 1) // 4, formats.dtype(op.types[1].element).itemsize
    sizes, strides = fields[rank : 2 * rank], [stride // item_bytes for stride in fields[2 * rank : 3 * rank - 1]]
    geometry = [*sizes[::-1], *strides[::-1], np.ones(1, np.int64)]
    return access.make_descriptor(base, geometry, pads_with_nan=op.attribute("fill_mode") == "1")


class Interpreter(IrMachine):
    def __init__(self, launch: Bound, schedule: Schedule) -> None:
        super().__init__(launch.module, launch.grid)
        self.launch, self.schedule = launch, schedule
        self.undefined_lines: set[int] = set()
        """The lines of masked loads that gave undefined lanes."""
        self.returns = Returns()
        ops = list(self.module.walk())
        self._used = {name for op in ops for name in op.operands}
        self._spin_loops = {op for op in ops if op.name == "scf.while" and any(map(_can_wait, op.walk()))}
        self._largest = max((of.size for op in ops for of in op.types), default=1)

    def batches(self, order: np.ndarray) -> Iterable[np.ndarray]:
        """Groups the programs that are to run in lockstep."""
        size = max(2, BATCH_ELEMENTS // self._largest)
        return (order[first : first + size] for first in range(0, len(order), size))

    def execute(self) -> None:
        order = np.arange(self.launch.programs)
        # A program that waits for another must find it finished.
        is_serial = self._spin_loops or self.schedule.order == "serial"
        step = -1 if self.schedule.order == "reverse" else 1
        for programs in order[:, None] if is_serial else self.batches(order[::step]):
            self.returns.forget()
            self.run(programs, self.launch.arguments)

    def function(self, op: Op) -> Function:
        if boxes.applies_to(op):
            memory, dtype = self.launch.memory, formats.dtype(access.tile(op).element)
            return lambda *values: boxes.copy(op, values, self.active, len(self.programs), memory, dtype)
        if op.name in access.ACCESSES:
            perform = (
                self._load if op.name in access.LOADS else self._store if op.name in access.STORES else self._atomic
            )
            dtype = formats.dtype(access.tile(op).element)
            return lambda *values: perform(
                op, access.resolve(op, values, self.active, len(self.programs)), dtype, values
            )
        if op.name in BARRIERS:
            return self.returns.forget
        if op.name == "tt.assert":
            return lambda condition: self._assert(op, condition)
        return pointer_function(op, self.launch.memory) or super().function(op)

    def _assert(self, op: Op, condition: np.ndarray) -> None:
        if (self.active & ~condition.reshape(len(condition), -1).all(1)).any():
            raise DeviceFault(f"a device assertion failed: {op.text}")

    def _load(self, op: Op, at: access.Access, dtype: np.dtype, values: Values) -> np.ndarray:
        if at.mask is not None and at.value is None:
            if len(values) > 1:
                self.undefined_lines.add(op.line)
            at.value = np.full(dtype.itemsize, self.schedule.undefined_byte, np.uint8).view(dtype)
        loaded = None
        if at.mask is not None:
            loaded = np.empty((max(len(at.pointers), len(np.atleast_1d(at.value))), *at.pointers.shape[1:]), dtype)
            loaded[...] = at.value
            at.pointers, at.mask = np.broadcast_to(at.pointers, loaded.shape), np.broadcast_to(at.mask, loaded.shape)
        for buffer, indices, lanes in self.launch.memory.locate(at.pointers, at.mask, dtype, "reads"):
            if op.name == "tt.load":
                self.returns.see(Touch(op, buffer, indices, lanes))
            data = as_array(buffer, dtype).take(indices, mode="wrap")
            if lanes is None:
                return data
            loaded = np.empty(at.pointers.shape, dtype) if loaded is None else loaded
            loaded[lanes] = data
        assert loaded is not None
        return loaded

    def _store(self, op: Op, at: access.Access, dtype: np.dtype, values: Values) -> None:
        value = np.broadcast_to(at.value, at.pointers.shape)
        for buffer, indices, lanes in self.launch.memory.locate(at.pointers, at.mask, dtype, "writes"):
            data, new = as_array(buffer, dtype), value if lanes is None else value[lanes]
            if op.name == "tt.store":
                self.returns.see(Touch(op, buffer, indices, lanes), new)
            data[indices] = new

    def _atomic(self, op: Op, at: access.Access, dtype: np.dtype, values: Values) -> np.ndarray:
        kind = "cas" if op.name == "tt.atomic_cas" else op.keyword
        if kind not in (*_ATOMICS, "cas", "exch"):
            raise Unsupported(f"the interpreter has no atomic operation {kind}")
        working = np.dtype(f"u{dtype.itemsize}") if kind in ("umax", "umin") else dtype
        value = np.broadcast_to(at.value.view(working), at.pointers.shape)
        expected = np.broadcast_to(values[1], value.shape) if kind == "cas" else value
        before = np.zeros(at.pointers.shape, working)
        for buffer, indices, lanes in self.launch.memory.locate(at.pointers, at.mask, dtype, "writes"):
            data = as_array(buffer, working)
            places = np.arange(value.size) if lanes is None else np.flatnonzero(lanes)
            if kind in _ATOMICS and not self._used.intersection(op.results):
                _ATOMICS[kind].at(data, indices.ravel(), value.ravel()[places])
                continue
            for index, place in zip(indices.ravel(), places, strict=True):
                before.flat[place] = old = data[index]
                if kind in _ATOMICS:
                    data[index] = _ATOMICS[kind](old, value.flat[place])
                elif kind == "exch" or old == expected.flat[place]:
                    data[index] = value.flat[place]
        return before.view(dtype)

    def goes_on(self, op: Op, condition: Any, trip: int) -> bool:
        if trip > MAX_SPINS and op in self._spin_loops:
            raise Unsupported("a program waits for one that starts later, and the interpreter runs them in turn")
        return super().goes_on(op, condition, trip)

    def reduction(self, op: Op, scope: Scope, values: Values) -> Values:
        axis = int(op.attribute("axis") or 0) + 1
        parts = [spread(value, op.types[0]) for value in values]
        simple = len(op.body.ops) == 2 and len(parts) == 1 and parts[0].dtype == np.float32
        if op.name == "tt.reduce" and simple and op.body.ops[0].name in _REDUCTIONS:
            return [_REDUCTIONS[op.body.ops[0].name].reduce(parts[0], axis)]
        parts = [np.moveaxis(part, axis, -1) for part in np.broadcast_arrays(*parts)]

        def combine(left: slice, right: slice) -> list[np.ndarray]:
            operands = [part[..., side] for side in (left, right) for part in parts]
            # Scalars in the region have only the program axis, so move that axis last, where NumPy broadcasts it.
            results = self.block(op.body, [np.moveaxis(x, 0, -1) for x in operands], scope)
            like = np.moveaxis(operands[0], 0, -1)
            return [np.moveaxis(np.broadcast_arrays(x, like)[0], -1, 0) for x in results]

        if op.name == "tt.reduce":
            while parts[0].shape[-1] > 1:
                parts = combine(slice(0, None, 2), slice(1, None, 2))
            return [part[..., 0] for part in parts]
        direction = -1 if op.attribute("reverse") == "true" else 1
        parts = [part[..., ::direction] for part in parts]
        for step in (1 << bit for bit in range(parts[0].shape[-1].bit_length() - 1)):
            combined = combine(slice(None, -step), slice(step, None))
            parts = [np.concatenate([old[..., :step], new], -1) for old, new in zip(parts, combined, strict=True)]
        return [np.moveaxis(part[..., ::direction], -1, axis) for part in parts]


@functools.cache
def coarse_arithmetic(module: IrModule) -> list[str]:
    """Describes the lines that compute in low precision, the usual cause of a small error in a wrong kernel."""
    places = []
    for op in module.walk():
        if op.name in DOTS and op.types[0].element == "f32" and input_precision(op) == "tf32":
            places.append(f'line {op.line} rounds float32 operands to TF32 (tl.dot takes input_precision="ieee")')
        elif keeps_fp8_accumulator(op):
            places.append(f"line {op.line} adds FP8 products in 13 bits (tl.dot takes max_num_imprecise_acc=BLOCK_K)")
        elif op.name in (*DOTS, "arith.addf", "tt.atomic_rmw") and op.types[-1].element in ("bf16", "f16"):
            places.append(f"line {op.line} adds in {op.types[-1].element} (accumulate in float32)")
    return places


def _can_wait(op: Op) -> bool:
    return op.name in access.ATOMICS or op.attribute("isVolatile") == "true"
