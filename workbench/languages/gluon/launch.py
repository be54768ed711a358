"""Implements the Launch protocol for Gluon kernels, on top of Triton's."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from workbench.languages.faults import LaunchFault, Unsupported
from workbench.languages.gluon.lowering import Lowering, lower
from workbench.languages.gluon.machine import ExplicitMachine, Undecided, is_explicit
from workbench.languages.gluon.shared_memory import SharedView
from workbench.languages.launch import Buffers, Simulated
from workbench.languages.schedule import Schedule
from workbench.languages.triton.arithmetic import Function
from workbench.languages.triton.binding import bind
from workbench.languages.triton.control import Values
from workbench.languages.triton.interpreter import Bound, Interpreter
from workbench.languages.triton.ir import Block, Op
from workbench.languages.triton.launch import TritonLaunch
from workbench.languages.triton.memory import as_array
from workbench.languages.triton.tracing import Counter, ScalarTracer

IN_LOCKSTEP = 8
SAMPLED_BLOCKS = 200
CHECKED_BLOCKS = 6000
"""How many loop trips and branches of a program, in all its partitions, are followed at a timed shape."""


class GluonInterpreter(ExplicitMachine, Interpreter):
    def __init__(self, launch: Bound, schedule: Schedule, lowering: Lowering, together: int) -> None:
        super().__init__(launch, schedule)
        self._together = together
        self.prepare(lowering, together)

    def batches(self, order: np.ndarray) -> Iterable[np.ndarray]:
        """Only programs that make the same trips can share the checks of their synchronisation."""
        if self._together == 1:
            return order[:, None]
        paths, alike = np.array([*Counter(self.launch).counts.values()]).T, defaultdict(list)
        for program in order:
            alike[paths[program % len(paths)].tobytes()].append(program)
        size = self._together
        return (np.array(each[first : first + size]) for each in alike.values() for first in range(0, len(each), size))

    def clear(self, view: SharedView) -> None:
        self._tiles(view).view(np.uint8)[...] = self.schedule.undefined_byte


class ProtocolTracer(ExplicitMachine, ScalarTracer):
    """Follows a program's barriers and buffers at a timed shape, without data.

    Only there does a persistent program take many tiles, and a ring of buffers wrap around from one to the next.
    """

    def follow(self, program: int, blocks: int) -> None:
        self._blocks_left = blocks
        with contextlib.suppress(Undecided):
            self.run(np.array([program]), self.launch.arguments)

    def contents(self, view: SharedView) -> None:
        return None

    def block(self, block: Block, arguments: Values, scope: dict[str, Any]) -> Values:
        self._blocks_left -= 1
        if self._blocks_left < 0:
            raise Undecided
        return super().block(block, arguments, scope)

    def step(self, op: Op) -> Function:
        inner = super().step(op)
        if not op.regions or op.name not in ("scf.if", "scf.for") or not any(map(is_explicit, op.walk())):
            return inner

        def decided(op: Op, scope: dict[str, Any], values: Values) -> Values:
            if any(value is None for value in values[:3]):
                raise Undecided
            return inner(op, scope, values)

        return decided

    def goes_on(self, op: Op, condition: Any, trip: int) -> bool:
        if condition is None and any(map(is_explicit, op.walk())):
            raise Undecided
        return super().goes_on(op, condition, trip)

    def branch(self, condition: Any, then: Function, otherwise: Function) -> Values:
        if condition is None and len(self.module.entry.regions[0]) > 1:  # It may be an early return.
            raise Undecided
        return super().branch(condition, then, otherwise)


class GluonLaunch(TritonLaunch):
    language: ClassVar[str] = "gluon"

    def simulate(self, buffers: Buffers, schedule: Schedule) -> Simulated:
        lowering, bound = lower(self.request.kernel.asm["ttgir"]), bind(self.request, buffers)
        if not any(map(is_explicit, bound.module.walk())):
            return self.interpret(Interpreter(bound, schedule))

        def run(together: int) -> Simulated:
            interpreter = GluonInterpreter(bound, schedule, lowering, together)
            return replace(self.interpret(interpreter), warnings=sorted(interpreter.warnings))

        if bound.programs < IN_LOCKSTEP or schedule.order == "serial":
            return run(1)
        memory = [as_array(each, np.dtype(np.uint8)) for each in bound.memory.buffers.values() if each.size_bytes]
        before = [each.copy() for each in memory]
        with contextlib.suppress(Undecided, LaunchFault):  # A fault may only mean that the programs parted ways.
            return run(IN_LOCKSTEP)
        for each, saved in zip(memory, before, strict=True):
            each[:] = saved
        return run(1)

    def pipeline_depths(self, bound: Bound, *, check_bounds: bool) -> dict[Op, int]:
        tracer = ProtocolTracer(bound)
        tracer.prepare(lower(self.request.kernel.asm["ttgir"]))
        with contextlib.suppress(Unsupported):
            for program in sorted({0, bound.programs - 1}) if bound.programs else []:
                tracer.follow(program, CHECKED_BLOCKS if check_bounds else SAMPLED_BLOCKS)
        return tracer.depths
