"""Traces a launch at its full shape without floating-point data, to find its trip counts and memory accesses."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from workbench.hardware.gpus import SECTOR_BYTES
from workbench.languages.faults import Unsupported
from workbench.languages.triton import access, formats
from workbench.languages.triton.arithmetic import Function
from workbench.languages.triton.control import IrMachine, Scope, Values
from workbench.languages.triton.interpreter import Bound, pointer_function
from workbench.languages.triton.ir import Block, Op
from workbench.languages.triton.memory import as_array

MAX_COUNTED_PROGRAMS = 2**15
MAX_COUNTED_TRIPS = 128
MOST_PERSISTENT = 1024
SAMPLES = 16
SAMPLES_IF_UNEVEN = 128


def unknown(*_: Any) -> None:
    return None


class Tracer(IrMachine):
    def __init__(self, launch: Bound) -> None:
        super().__init__(launch.module, launch.grid)
        self.launch = launch
        self.guessed = False
        """Whether control flow depended on data that does not exist at this shape."""

    def function(self, op: Op) -> Function:
        if op.name in access.ACCESSES:
            return lambda *values: self.check_access(op, values)
        if (
            op.types
            and formats.is_float(op.types[-1].element)
            and not (op.types[-1].pointer or "descriptor" in op.name)
        ):
            return unknown
        try:
            known = pointer_function(op, self.launch.memory) or super().function(op)
        except Unsupported:
            return unknown
        return lambda *values: None if any(value is None for value in values) else known(*values)

    def check_access(self, op: Op, values: tuple[Any, ...]) -> np.ndarray | None:
        """Checks an access's bounds. Returns the loaded values if it reads an integer tensor that has data."""
        if any(values[position] is None for position in access.address_operands(op)):
            return None
        at = access.resolve(op, values, self.active, len(self.programs))
        element = access.tile(op).element
        dtype, verb = formats.dtype(element), "reads" if op.name in access.LOADS else "writes"
        touched = list(self.launch.memory.locate(at.pointers, at.mask, dtype, verb))
        self.touch(op, at, touched)
        if op.name not in access.LOADS or formats.is_float(element) or not all(t[0].has_data for t in touched):
            return None
        loaded = np.zeros(at.pointers.shape, dtype)
        loaded = loaded if at.value is None or at.mask is None else np.where(at.mask, loaded, at.value)
        for buffer, indices, lanes in touched:
            loaded[... if lanes is None else np.broadcast_to(lanes, loaded.shape)] = as_array(buffer, dtype)[indices]
        return loaded

    def touch(self, op: Op, at: access.Access, touched: list[Any]) -> None:
        pass

    def reduction(self, op: Op, scope: Scope, values: Values) -> Values:
        return [None] * len(values)

    def branch(self, condition: Any, then: Function, otherwise: Function) -> Values:
        return self.guess(then, otherwise) if condition is None else super().branch(condition, then, otherwise)

    def for_loop(self, op: Op, scope: Scope, values: Values) -> Values:
        if all(value is not None for value in values[:3]):
            return super().for_loop(op, scope, values)
        self.guess(lambda: self.block(op.body, [None] * len(op.body.arguments), scope))
        return [None] * len(op.results)

    def goes_on(self, op: Op, condition: Any, trip: int) -> bool:
        if condition is None:
            self.guessed = True
            return False
        return super().goes_on(op, condition, trip)

    def guess(self, *paths: Function) -> Values:
        """Skips code behind an unknown condition. Its accesses may never happen, so they are not checked."""
        self.guessed = True
        return []


class ScalarTracer(Tracer):
    def function(self, op: Op) -> Function:
        tensor = op.types and op.types[-1].shape and not op.name.startswith("tt.make_tensor")
        return unknown if tensor else super().function(op)


class Counter(ScalarTracer):
    """Counts how often every program runs every block. It computes scalars only, so it can take a whole grid."""

    def __init__(self, launch: Bound) -> None:
        super().__init__(launch)
        programs = np.arange(launch.programs) if launch.programs <= MAX_COUNTED_PROGRAMS else _sample(launch.programs)
        self.counts: dict[Block, np.ndarray] = defaultdict(lambda: np.zeros(len(programs)))
        self._guessing, self._weight = False, 1.0
        self.run(programs, launch.arguments)

    def check_access(self, op: Op, values: tuple[Any, ...]) -> np.ndarray | None:
        return None if self._guessing else super().check_access(op, values)

    def block(self, block: Block, arguments: Values, scope: Scope) -> Values:
        self.counts[block] += self._weight * self.active
        return super().block(block, arguments, scope)

    def for_loop(self, op: Op, scope: Scope, values: Values) -> Values:
        inner = [each for each in op.walk() if each.name.startswith(("scf.for", "scf.if", "scf.while", "tt.call"))]
        if any(value is None for value in values[:3]):
            return super().for_loop(op, scope, values)
        trips = self.trips(values)
        if len(inner) > 1:
            # Around another loop it may be a persistent program's, whose second tile must be tested at some size.
            is_outer = any(each.name == "scf.for" for each in inner[1:])
            self.lines.add(-op.line if is_outer and self.launch.programs <= MOST_PERSISTENT else 0)
            is_sampled = trips.max() > MAX_COUNTED_TRIPS and all(value is None for value in values[3:])
            return self._sample_trips(op, scope, values) if is_sampled else super().for_loop(op, scope, values)
        self.counts[op.body] += self._weight * trips
        if trips.any():
            self.lines.update(each.line for each in op.body.ops)
        return _counters_after(op, scope, values[3:], trips)

    def _sample_trips(self, op: Op, scope: Scope, values: Values) -> Values:
        """Counts a long loop whose trips are independent: the first, each program's last, and some in between."""
        (start, _, step, *carried), trips, outer = values, self.trips(values), (self.active, self._weight)
        middle, count = int(trips.max()) - 2, MAX_COUNTED_TRIPS // 4
        self.lines.add(-op.line)
        picked = 1 + np.random.default_rng(0).choice(middle, count, replace=False)
        plan = [
            (0, trips > 0, 1.0),
            (trips - 1, trips > 1, 1.0),
            *((at, at < trips - 1, middle / count) for at in picked),
        ]
        for trip, active, weight in plan:
            self.active, self._weight = active, outer[1] * weight
            self.block(op.body, [(start + trip * step.astype(np.int64)).astype(start.dtype), *carried], scope)
        self.active, self._weight = outer
        return carried

    def guess(self, *paths: Function) -> Values:
        """Counts each path behind an unknown condition once, without checking its accesses."""
        self.guessed, before = True, self._guessing
        self._guessing = True
        results = [path() for path in paths]
        self._guessing = before
        return [None] * len(results[0])


class Probe(Tracer):
    """Runs the address arithmetic of a few programs, and notes how many bytes of which buffer each access moves."""

    def __init__(self, launch: Bound, *, max_trips: int, resamples: bool = True) -> None:
        super().__init__(launch)
        self._max_trips = max_trips
        self.moved: dict[Op, list[tuple[int, int, int]]] = defaultdict(list)
        """Samples of each access, as (the buffer's address, the bytes requested, the bytes moved in whole sectors)."""
        self._follow(sorted({0, launch.programs // 2, launch.programs - 1}) if launch.programs else [], SAMPLES)
        # Among those three, a partial last block would weigh a third.
        if resamples and launch.programs > 3 and any(len(set(samples)) > 1 for samples in self.moved.values()):
            loops = sum(op.name in ("scf.for", "scf.while") for op in self.module.walk())
            count = min(launch.programs, SAMPLES_IF_UNEVEN // (max_trips * 2 * loops or 1))
            first, self.moved = self.moved, defaultdict(list)
            self._follow(np.random.default_rng(0).choice(launch.programs, count, replace=False), SAMPLES_IF_UNEVEN)
            self.moved = first | self.moved

    def _follow(self, programs: Iterable[int], samples: int) -> None:
        self._samples = samples
        for program in programs:
            self.run(np.array([program]), self.launch.arguments)

    def trips(self, values: Values) -> np.ndarray:
        return np.minimum(super().trips(values), self._max_trips)

    def for_loop(self, op: Op, scope: Scope, values: Values) -> Values:
        results = super().for_loop(op, scope, values)
        cut = all(value is not None for value in values[:3]) and super().trips(values).max() > self._max_trips
        return [None] * len(results) if cut else results

    def goes_on(self, op: Op, condition: Any, trip: int) -> bool:
        if trip >= self._max_trips:
            raise _Enough
        return super().goes_on(op, condition, trip)

    def run(self, programs: np.ndarray, arguments: Values) -> None:
        try:
            super().run(programs, arguments)
        except _Enough:
            self.guessed = True

    def touch(self, op: Op, at: access.Access, touched: list[Any]) -> None:
        if len(self.moved[op]) >= self._samples:
            return
        item_bytes = access.item_bytes(op)
        for buffer, indices, _ in touched:
            ordered = np.sort(indices, axis=None)
            elements = 1 + np.count_nonzero(np.diff(ordered))
            sectors = 1 + np.count_nonzero(np.diff(ordered * item_bytes // SECTOR_BYTES))
            self.moved[op].append((buffer.address, int(elements) * item_bytes, int(sectors) * SECTOR_BYTES))
        if not touched:
            self.moved[op].append((0, 0, 0))


class _Enough(Exception):
    """A probe has followed a `while` loop for long enough."""


def _counters_after(loop: Op, scope: Scope, initial: Values, trips: np.ndarray) -> Values:
    """Returns a loop's results where each trip only adds a fixed amount, as to the position in a ring of buffers."""
    inner = {name: op for op in loop.body.ops for name in op.results}
    results = []
    for name, yielded, value in zip(loop.body.arguments[1:], loop.body.ops[-1].operands, initial, strict=False):
        op = inner.get(yielded)
        others = [each for each in op.operands if each != name] if op and op.name == "arith.addi" else []
        is_fixed = len(others) == 1 and others[0] not in (*inner, *loop.body.arguments)
        amount = scope.get(others[0]) if is_fixed else None
        results.append(None if value is None or amount is None else (value + trips * amount).astype(value.dtype))
    return results


def _sample(programs: int) -> np.ndarray:
    """Picks the programs to count at random, because a fixed stride could alias with the tiling."""
    return np.sort(np.random.default_rng(0).integers(programs, size=MAX_COUNTED_PROGRAMS))
