"""Finds exactly which elements a launch writes at its full shape, by running only what decides the stores' addresses.

A schedule that skips or repeats tiles often does so only on a grid larger than any numerical case has.
"""

from typing import Any

import numpy as np

from workbench.languages.triton import access, formats
from workbench.languages.triton.arithmetic import Function
from workbench.languages.triton.control import Scope, Values
from workbench.languages.triton.interpreter import BATCH_ELEMENTS, Bound
from workbench.languages.triton.ir import IrModule, Op
from workbench.languages.triton.tracing import Tracer, unknown

WRITES = access.STORES + access.ATOMICS
LONG_ROW = 512
"""Consecutive elements are marked as a slice, several times as fast, if there are at least this many."""


def bytes_written(launch: Bound) -> float:
    """Returns the number of distinct bytes that a launch writes, or infinity if an address depends on data."""
    footprint = _Footprint(launch)
    largest = max((access.tile(op).size for op in launch.module.walk() if op.name in WRITES), default=1)
    batch = max(1, 2 * BATCH_ELEMENTS // largest)
    for first in range(0, launch.programs, batch):
        footprint.run(np.arange(first, min(first + batch, launch.programs)), launch.arguments)
        if footprint.guessed:
            return float("inf")
    return float(sum(np.count_nonzero(marks) * item_bytes for (_, item_bytes), marks in footprint.marks.items()))


class _Footprint(Tracer):
    def __init__(self, launch: Bound) -> None:
        super().__init__(launch)
        self.marks: dict[tuple[int, int], np.ndarray] = {}
        self._live = _deciding_ops(launch.module)

    def function(self, op: Op) -> Function:
        return super().function(op) if op in self._live else unknown

    def for_loop(self, op: Op, scope: Scope, values: Values) -> Values:
        return super().for_loop(op, scope, values) if op in self._live else []

    def check_access(self, op: Op, values: tuple[Any, ...]) -> np.ndarray | None:
        self.guessed |= op.name in WRITES and any(values[place] is None for place in access.address_operands(op))
        return super().check_access(op, values)

    def touch(self, op: Op, at: access.Access, touched: list[Any]) -> None:
        item_bytes = formats.dtype(access.tile(op).element).itemsize
        for buffer, indices, _ in touched if op.name in WRITES else []:
            if (buffer.address, item_bytes) not in self.marks:
                self.marks[buffer.address, item_bytes] = np.zeros(buffer.size_bytes // item_bytes, np.bool_)
            marks, rows = self.marks[buffer.address, item_bytes], indices.reshape(-1, (indices.shape or (1,))[-1])
            if rows.shape[1] >= LONG_ROW and (rows[:, 1:] - rows[:, :-1] == 1).all():
                for first in rows[:, 0].tolist():
                    marks[first : first + rows.shape[1]] = True
            else:
                marks[indices] = True


def _deciding_ops(module: IrModule) -> set[Op]:
    """Returns the writes, the control flow, and every op that their addresses and conditions are computed from."""
    ops = list(module.walk())
    live = {op for op in ops if any(each.name in (*WRITES, "tt.call") for each in op.walk())}
    live |= {op for op in ops if op.name.startswith(("cf.", "scf.if", "scf.while", "scf.condition", "tt.return"))}
    needed: set[str] = set()
    while True:
        before = len(needed), len(live)
        for op in reversed(ops):
            if needed.intersection(op.results):
                live.add(op)
            if op in live:
                needed.update(_inputs(op, needed))
        if before == (len(needed), len(live)):
            return live


def _inputs(op: Op, needed: set[str]) -> list[str]:
    if op.name in access.ACCESSES:
        return [op.operands[place] for place in access.address_operands(op)]
    ends = [region[-1].ops[-1] for region in op.regions if region[-1].ops]
    yields = [end.operands for end in ends if end.name == "scf.yield"]
    if op.name == "scf.for":
        carried = zip(op.results, op.body.arguments[1:], op.operands[3:], *yields, strict=True)
        return op.operands[:3] + [name for names in carried if needed.intersection(names[:2]) for name in names[2:]]
    return op.operands + [name for names in yields for name in names]
