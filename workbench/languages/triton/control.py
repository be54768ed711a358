"""Runs the IR's control flow for a batch of programs in lockstep, much as a warp runs its threads.

Programs that leave a loop early or take the other branch are masked off: their arithmetic goes on, on values that
are thrown away, and their memory accesses do not happen.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from workbench.languages.faults import LaunchFault, Unsupported
from workbench.languages.triton import arithmetic, ir
from workbench.languages.triton.arithmetic import Function, choose
from workbench.languages.triton.ir import Block, IrModule, Op

Values = Sequence[Any]
Scope = dict[str, Any]
EVERYONE = np.ones(1, np.bool_)
BARRIERS = ("ttg.barrier", "gpu.barrier")
_NO_EFFECT = (*BARRIERS, "tt.print", "llvm.intr.assume", "ttng.tensormap_fenceproxy_acquire")


class IrMachine:
    """Runs the IR's control flow, and leaves memory to subclasses. None is an unknown value, and propagates."""

    def __init__(self, module: IrModule, grid: tuple[int, int, int]) -> None:
        self.module = module
        self.grid = grid
        self.programs = np.zeros(1, np.int64)
        self.active = EVERYONE
        self.lines: set[int] = set()
        """The lines of the candidate that have run, and the negated line of each loop that has made a second trip."""
        self._steps: dict[Block, list[tuple[Op, Function]]] = {}

    def run(self, programs: np.ndarray, arguments: Values) -> None:
        self.programs, self.active = programs, EVERYONE
        with np.errstate(all="ignore"):
            self._region(self.module.entry.regions[0], 0, arguments, {})

    def function(self, op: Op) -> Function:
        """Returns the function that computes an op without regions from its operands."""
        if op.name in _NO_EFFECT:
            return lambda *_: None
        if op.name in ("tt.get_program_id", "tt.get_num_programs"):
            axis = "xyz".index(op.keyword)
            stride, size = int(np.prod(self.grid[:axis])), self.grid[axis]
            if op.name == "tt.get_num_programs":
                return lambda: np.array([size], np.int32)
            return lambda: (self.programs // stride % size).astype(np.int32)
        return arithmetic.function(op)

    def reduction(self, op: Op, scope: Scope, values: Values) -> Values:
        raise NotImplementedError

    def specialise(self, op: Op, scope: Scope, values: Values) -> Values:
        """Runs the partitions one after the other, which is enough where shared memory is not followed."""
        for worker, *_ in op.regions[1:]:
            self.block(worker, values, {})
        return self.block(op.body, [], scope)

    def block(self, block: Block, arguments: Values, scope: Scope) -> Values:
        """Runs a block and returns the operands of its terminator."""
        op = block.ops[0] if block.ops else None
        try:
            if block not in self._steps:
                steps = []
                for op in block.ops:
                    steps.append((op, self.step(op)))
                self._steps[block] = steps
                self.lines.update(op.line for op in block.ops)
            scope.update(zip(block.arguments, arguments, strict=True))
            for op, step in self._steps[block]:
                values = [scope[name] for name in op.operands]
                if step is _end:
                    return values
                result = step(op, scope, values) if op.regions else step(*values)
                if len(op.results) == 1 and not op.regions:
                    scope[op.results[0]] = result
                elif op.results:
                    scope.update(zip(op.results, result or [None] * len(op.results), strict=True))
        except LaunchFault as fault:
            fault.caller = fault.caller if fault.line or not op else op.caller
            fault.line, fault.file = fault.line or (op.line if op else 0), self.module.file
            raise
        return []

    def step(self, op: Op) -> Function:
        """Returns the function that runs an op. One for an op with regions also takes the op and the scope."""
        if ir.ends_a_block(op):
            return _end
        if op.name == "tt.call":
            region = self.module.functions[ir.symbol(op)].regions[0]
            if len(op.results) == 1:
                return lambda *values: self._region(region, 0, values, {})[0]
            return lambda *values: self._region(region, 0, values, {})
        if not op.regions:
            return self.function(op)
        structured: dict[str, Function] = {
            "scf.for": self.for_loop,
            "scf.while": self.while_loop,
            "scf.if": self._if,
            "tt.reduce": self.reduction,
            "tt.scan": self.reduction,
            ir.WARP_SPECIALIZE: self.specialise,
        }
        if op.name not in structured:
            raise Unsupported(f"the interpreter cannot run the operation {op.name}")
        return structured[op.name]

    def _region(self, region: list[Block], index: int, arguments: Values, scope: Scope) -> Values:
        """Runs a region from its block `index`. Early returns give a function several blocks, but never a loop."""
        values = self.block(region[index], arguments, scope)
        last = region[index].ops[-1]
        if not last.name.startswith("cf."):
            return values
        labels = [block.label for block in region]
        targets, offset = [], len(last.operands)
        for text in reversed(last.text.split("^")[1:]):
            target = labels.index("^" + text.split("(")[0].strip(", "))
            count = len(region[target].arguments)
            offset -= count
            targets.append(
                lambda t=target, given=values[offset : offset + count]: self._region(region, t, given, scope)
            )
        return targets[0]() if last.name == "cf.br" else self.branch(values[0], targets[1], targets[0])

    def _if(self, op: Op, scope: Scope, values: Values) -> Values:
        return self.branch(
            values[0],
            lambda: self.block(op.body, [], scope),
            lambda: self.block(op.regions[1][0], [], scope) if len(op.regions) > 1 else [],
        )

    def branch(self, condition: Any, then: Function, otherwise: Function) -> Values:
        outer = self.active
        if not (outer & ~condition).any():
            return then()
        if not (outer & condition).any():
            return otherwise()
        self.active = outer & condition
        taken = then()
        self.active = outer & ~condition
        results = self.merge(condition, taken, otherwise())
        self.active = outer
        return results

    def for_loop(self, op: Op, scope: Scope, values: Values) -> Values:
        start, _, step, *carried = values
        trips = self.trips(values)
        together = int(np.where(self.active, trips, trips.max()).min())
        outer = self.active
        self.lines.add(-op.line if trips.max() > 1 else 0)
        for trip in range(int(trips.max())):
            index = (start + trip * step.astype(np.int64)).astype(start.dtype)
            if trip >= together:
                self.active = trip < trips
            results = self.block(op.body, [index, *carried], scope)
            carried = list(results if trip < together else self.merge(self.active, results, carried))
        self.active = outer
        return carried

    def trips(self, values: Values) -> np.ndarray:
        """Returns each program's trip count for a `for` loop."""
        start, stop, step = (value.astype(np.int64) for value in values[:3])
        # A step of zero or less never reaches the end.
        trips = np.where(step > 0, -((start - stop) // np.maximum(step, 1)), 2**62)
        return np.where(self.active & (start < stop), trips, 0)

    def while_loop(self, op: Op, scope: Scope, values: Values) -> Values:
        outer, results, trip = self.active, None, 0
        while True:
            condition, *passed = self.block(op.body, values, scope)
            results = passed if results is None else self.merge(self.active, passed, results)
            if not self.goes_on(op, condition, trip):
                self.active = outer
                return results if condition is not None else [None] * len(results)
            self.active = self.active if condition is None else self.active & condition
            values, trip = self.block(op.regions[1][0], passed, scope), trip + 1

    def goes_on(self, op: Op, condition: Any, trip: int) -> bool:
        return bool((self.active & condition).any())

    @staticmethod
    def merge(condition: np.ndarray, new: Values, old: Values) -> list[Any]:
        return [None if x is None or y is None else choose(condition, x, y) for x, y in zip(new, old, strict=True)]


def _end() -> None:
    """Marks a block's terminator."""
