"""Runs the operations that Gluon adds to Triton's IR, and checks how they are ordered.

An asynchronous operation moves its data as it is issued. That gives the GPU's result whenever there is no race, and
races are found from the clocks, not from the values.
"""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.languages.faults import BadAccess, DeviceFault
from workbench.languages.gluon.lowering import Lowering
from workbench.languages.gluon.mbarrier import Mbarrier
from workbench.languages.gluon.ordering import Action
from workbench.languages.gluon.partitions import BarrierWait, Partition, Partitions
from workbench.languages.gluon.shared_memory import SharedSpace, SharedView
from workbench.languages.triton import access, ir
from workbench.languages.triton.arithmetic import Function
from workbench.languages.triton.control import IrMachine, Scope, Values
from workbench.languages.triton.ir import Op, Type

_SCRATCH = Type((1,), "i8")
"""The compiler says where an op's scratch space begins, and not how long it is."""


class Undecided(Exception):
    """Synchronisation depends on a value that is not known, or that differs between programs in lockstep."""


@dataclass
class _Accumulator:
    """The result of a wgmma that no wait has covered yet."""

    value: Any
    action: Action


def is_explicit(op: Op) -> bool:
    return op.name in _OPERATIONS or op.name == ir.WARP_SPECIALIZE


class ExplicitMachine(IrMachine):
    """A mixin for a machine that runs Triton's own operations. A tile that the machine does not know is None."""

    def prepare(self, lowering: Lowering, programs: int = 1) -> None:
        self._lowering, self._shared = lowering, SharedSpace(lowering.shared_bytes, self.module.aliases, programs)
        self._views: dict[Op, SharedView] = {}
        self.warnings: set[str] = set()
        self.depths: dict[Op, int] = defaultdict(int)
        """For each asynchronous load, the most of its buffers that were being filled or multiplied at once."""
        self._destinations: dict[Op, set[int]] = defaultdict(set)

    def clear(self, view: SharedView) -> None:
        """Gives a new buffer undefined contents."""

    def run(self, programs: np.ndarray, arguments: Values) -> None:
        self._partitions = Partitions(self.module.warps)
        self._barriers: dict[int, Mbarrier] = {}
        self._loads: dict[Op, list[Action]] = defaultdict(list)
        self._shared.forget()
        super().run(programs, arguments)
        stores = (each.last_store for each in self._partitions.all if each.last_store)
        loads = (action for each in self._loads.values() for action in each if action.actor.kind == "TMA load")
        if late := next((action for action in (*stores, *loads) if not self._own.clock.knows(action)), None):
            remedy = "tma.store_wait(0)" if late.actor.kind == "TMA store" else f"a wait on {late.actor.name}"
            fault = BadAccess(
                f"the program may end while this {late.actor.kind} still uses its shared memory, which the next "
                f"program then gets: a race. Put {remedy} before the end."
            )
            fault.line, fault.caller, fault.file = late.op.line, late.op.caller, self.module.file
            raise fault

    @property
    def _own(self) -> Partition:
        return self._partitions.current

    def step(self, op: Op) -> Function:
        inner = super().step(op)
        fences = op.row in self._lowering.fenced and op.name != "ttng.fence_async_shared"
        has_scratch = op.row in self._lowering.offsets and op.name != "ttg.local_alloc"
        passes_on = op.name.startswith(("scf.", "cf.", "ttg.warp_", "ttng.warp_group_dot_wait")) or ir.ends_a_block(op)
        if not (fences or has_scratch or (any(of.shape for of in op.types) and not passes_on)):
            return inner

        def checked(*given: Any) -> Any:
            values = list(given[2] if op.regions else given)
            for place, value in enumerate(values):
                if type(value) is _Accumulator and (op.name, place) != (ir.WGMMA, 2):
                    values[place] = self._read_early(op, value)
            if fences:
                self._fence(op)
            if has_scratch:
                self._touch(
                    self._view(op, f"the scratch space of line {op.line}", _SCRATCH), op, writes=True, is_data=False
                )
            return inner(*given[:2], values) if op.regions else inner(*values)

        return checked

    def function(self, op: Op) -> Function:
        if op.name == "arith.select" and "memdesc" in op.text:
            return lambda condition, yes, no: yes if _number(condition) else no
        if op.name not in _OPERATIONS:
            return super().function(op)
        perform = getattr(self, _OPERATIONS[op.name])
        if op.name in (*access.ACCESSES, ir.WGMMA):
            compute = super().function(op)
            return lambda *values: perform(op, compute, *values)
        return lambda *values: perform(op, *values)

    def specialise(self, op: Op, scope: Scope, values: Values) -> Values:
        default, *workers = (region[0] for region in op.regions)
        bodies: list[Function] = [lambda: self.block(default, [], scope)]
        bodies += [lambda worker=worker: self.block(worker, values, {}) for worker in workers]
        return self._partitions.run_together(bodies, [worker.warps for worker in workers])

    @staticmethod
    def merge(condition: np.ndarray, new: Values, old: Values) -> list[Any]:
        if not condition.all():
            raise Undecided
        return list(new)

    def _touch(self, view: SharedView, by: Op | Action, *, writes: bool, is_data: bool = True) -> None:
        own = self._own
        action = by if isinstance(by, Action) else own.act(by)
        try:
            self._shared.touch(_known(view), action, own.clock, writes=writes, is_data=is_data)
        except BadAccess as fault:
            if wait := own.last_wait:
                raise BadAccess(f"{fault} The latest wait before it is for {wait}, at line {wait.op.line}.") from None
            raise

    # Shared memory

    def _view(self, op: Op, name: str, of: Type) -> SharedView:
        if op not in self._views:
            self._views[op] = self._shared.view(op, self._lowering.offsets[op.row], name, of, op)
        return self._views[op]

    def _allocate(self, op: Op, *initial: Any) -> SharedView | None:
        if op.row not in self._lowering.offsets:  # Nothing uses it.
            return None
        name = re.sub(r"(_\d+)+$", "", op.results[0][1:])
        owner = f"line {op.caller}'s " * (op.caller != op.line)  # A helper gives all that it allocates one name.
        name = f"the buffer of line {op.caller}" if name.isdigit() else f"{owner}`{name}`"
        view = self._view(op, name, op.types[-1])
        self.clear(view)
        if initial:
            self._store_tile(op, initial[0], view)
        return view

    def _index(self, op: Op, view: SharedView, at: Any) -> SharedView:
        return _known(view).index(_number(at))

    def _slice(self, op: Op, view: SharedView) -> SharedView:
        starts = map(int, re.findall(r"\[([\d, ]+)\]", op.text)[0].split(","))
        ranges = zip(starts, op.types[-1].shape, strict=True)
        return view.derive(view.array[:, *(slice(start, start + size) for start, size in ranges)])

    def _transpose(self, op: Op, view: SharedView) -> SharedView:
        return view.derive(view.array.transpose(0, *(axis + 1 for axis in op.order)))

    def _reshape(self, op: Op, view: SharedView) -> SharedView:
        return view.derive(view.array.reshape(-1, *op.types[-1].shape))

    def _reinterpret(self, op: Op, view: SharedView) -> SharedView:
        new = self._shared.view(op, self._shared.offset(view), view.name, op.types[-1], view.allocation)
        new.flaw = view.flaw
        return new

    def _load_tile(self, op: Op, view: SharedView, *_: Any) -> np.ndarray | None:
        self._touch(view, op, writes=False)
        return self.contents(view)

    def contents(self, view: SharedView) -> np.ndarray | None:
        return self._tiles(view).copy()

    def _tiles(self, view: SharedView) -> np.ndarray:
        return view.array[: len(self.programs)]

    def _put(self, view: SharedView, value: Any) -> None:
        if value is not None:
            self._tiles(view)[...] = value

    def _store_tile(self, op: Op, value: Any, view: SharedView) -> None:
        self._touch(view, op, writes=True)
        self._put(view, value)

    def _gather(self, op: Op, view: SharedView, indices: Any) -> np.ndarray | None:
        tile = self._load_tile(op, view)
        return None if tile is None else tile[_along(op, tile, view.name, indices)]

    def _scatter(self, op: Op, view: SharedView, indices: Any, value: Any) -> None:
        self._touch(view, op, writes=True)
        if indices is not None and value is not None:
            self._tiles(view)[_along(op, self._tiles(view), view.name, indices)] = value

    def _nothing(self, op: Op, *_: Any) -> None:
        pass

    def _fence(self, op: Op) -> None:
        self._own.clock.fence()
        self._own.tick()

    # Barriers

    def _initialise(self, op: Op, view: SharedView) -> None:
        self._touch(view, op, writes=True, is_data=False)
        self._barriers[self._shared.offset(view)] = Mbarrier(view.name, _literal(op), op)

    def _invalidate(self, op: Op, view: SharedView) -> None:
        self._touch(view, op, writes=True, is_data=False)
        self._barriers.pop(self._shared.offset(view), None)

    def _barrier(self, op: Op, view: SharedView) -> Mbarrier:
        self._touch(view, op, writes=False, is_data=False)
        if (barrier := self._barriers.get(self._shared.offset(view))) is None:
            raise DeviceFault(f"uses the barrier {view.name} before mbarrier.init, or after mbarrier.invalidate.")
        return barrier

    def _arrive(self, op: Op, view: SharedView, *predicate: Any) -> None:
        if all(map(_number, predicate)):
            counts = (1, _literal(op)) if op.name == "ttng.barrier_expect" else (_literal(op), 0)
            self._barrier(op, view).arrive(self._own.act(op), self._own.clock, *counts)
            self._own.tick()

    def _wait(self, op: Op, view: SharedView, phase: Any, *more: Any) -> None:
        if len(re.findall("%", op.text.partition(" deps ")[0])) > 2 and not _number(more[0]):
            return
        own, barrier, parity = self._own, self._barrier(op, view), _number(phase)
        if parity not in (0, 1):
            raise DeviceFault(f"waits for phase {parity} of {view.name}: a wrong phase. Pass its parity, 0 or 1.")
        wait = BarrierWait(op, barrier, parity, barrier.target(own.clock, parity))
        self._partitions.wait(wait)
        barrier.pass_wait(own.act(op), own.clock, parity, wait.phases)

    # Copies

    def _load_by_tma(self, op: Op, load: Function, *values: Any) -> None:
        *_, view, signalled, predicate = values
        if _number(predicate):
            barrier = self._barrier(op, signalled)
            action = Action(barrier.loads, barrier.ended + 1, op)
            barrier.copy(op, self._own.clock, _known(view).array[0].nbytes)
            self._touch(signalled, action, writes=False, is_data=False)
            self._fill(view, action, load(*values))
            self._own.tick()

    def _load_by_threads(self, op: Op, load: Function, *values: Any) -> None:
        self._fill(values[1], self._own.issue(self._own.copies, op), load(*values))

    def _fill(self, view: SharedView, action: Action, value: Any) -> None:
        self._touch(view, action, writes=True)
        self._put(view, value)
        op, everyone = action.op, self._partitions.all
        self._loads[op] = [each for each in self._loads[op] if not self._own.clock.knows(each)] + [action]
        self._destinations[op].add(self._shared.offset(view))
        in_flight = sum(not any(other.clock.knows(each) for other in everyone) for each in self._loads[op])
        multiplies = any(each.clock.get(each.products, 0) < each.products.time for each in everyone)
        self.depths[op] = max(self.depths[op], min(in_flight + multiplies, len(self._destinations[op])))

    def _store_by_tma(self, op: Op, store: Function, *values: Any) -> None:
        action = self._own.last_store = self._own.issue(self._own.stores, op)
        self._touch(values[-1], action, writes=False)
        store(*values[:-1], self.contents(values[-1]))

    def _wait_for_stores(self, op: Op) -> None:
        self._own.clock.learn(self._own.stores, self._own.stores.time - int(op.attribute("pendings") or 0))

    def _commit(self, op: Op, *_: Any) -> None:
        self._own.copy_groups.append(self._own.copies.time)

    def _wait_for_copies(self, op: Op, *_: Any) -> None:
        own, left = self._own, int(op.attribute("num") or 0)
        if len(own.copy_groups) > left:
            own.clock.learn(own.copies, own.copy_groups[-1 - left])

    def _arrive_after_copies(self, op: Op, view: SharedView) -> None:
        """Each thread arrives when its copies have landed. Unless told not to, it first adds one to the count."""
        own = self._own
        count = 32 * own.warps if "noIncrement" in op.text else 0
        self._barrier(op, view).arrive(Action(own.copies, own.copies.time, op), own.clock, count)
        own.tick()

    # Products

    def _multiply(self, op: Op, dot: Function, a: Any, b: Any, total: Any, *adds: Any) -> Any:
        own = self._own
        action, operands = own.issue(own.products, op), []
        for each in (a, b):
            if isinstance(each, SharedView):
                self._touch(each, action, writes=False)
            operands.append(self._tiles(each) if isinstance(each, SharedView) else each)
        total = total.value if type(total) is _Accumulator else total
        if total is not None and adds and adds[0] is not None and not adds[0].all():
            total = np.zeros((1, 1, 1), total.dtype)
        result = dot(*operands, total)
        if op.attribute("isAsync") == "true":
            return _Accumulator(result, action)
        own.clock.learn(own.products, action.time)
        return result

    def _wait_for_products(self, op: Op, *values: Any) -> Any:
        own = self._own
        own.clock.learn(own.products, own.products.time - int(op.attribute("pendings") or 0))
        results = [
            each.value if type(each) is _Accumulator and own.clock.knows(each.action) else each for each in values
        ]
        return results[0] if len(results) == 1 else results

    def _read_early(self, op: Op, total: _Accumulator) -> Any:
        """ptxas keeps a wgmma's registers from being read early, by adding a wait or by serialising the wgmmas."""
        if not self._own.clock.knows(total.action):
            self.warnings.add(
                f"Line {op.line} reads the result of the wgmma at line {total.action.op.line} before a "
                "warpgroup_mma_wait covers it. PTX leaves that undefined. ptxas mends it by waiting, which may cost "
                "the overlap."
            )
            self._own.clock.learn(total.action.actor, total.action.time)
        return total.value


_OPERATIONS = {
    "ttg.local_alloc": "_allocate",
    "ttg.local_dealloc": "_nothing",
    "ttg.memdesc_index": "_index",
    "ttg.memdesc_subslice": "_slice",
    "ttg.memdesc_trans": "_transpose",
    "ttg.memdesc_reshape": "_reshape",
    "ttg.memdesc_reinterpret": "_reinterpret",
    "ttg.local_load": "_load_tile",
    "ttg.local_store": "_store_tile",
    "ttg.local_gather": "_gather",
    "ttg.local_scatter": "_scatter",
    "ttng.fence_async_shared": "_fence",
    "ttng.init_barrier": "_initialise",
    "ttng.inval_barrier": "_invalidate",
    "ttng.barrier_expect": "_arrive",
    "ttng.arrive_barrier": "_arrive",
    "ttng.wait_barrier": "_wait",
    access.TMA_LOAD: "_load_by_tma",
    access.TMA_STORE: "_store_by_tma",
    access.TMA_REDUCE: "_store_by_tma",
    "ttng.async_tma_store_wait": "_wait_for_stores",
    access.ASYNC_LOAD: "_load_by_threads",
    "ttg.async_commit_group": "_commit",
    "ttg.async_wait": "_wait_for_copies",
    "ttng.async_copy_mbarrier_arrive": "_arrive_after_copies",
    ir.WGMMA: "_multiply",
    "ttng.warp_group_dot_wait": "_wait_for_products",
}


def _known(value: Any) -> Any:
    if value is None:
        raise Undecided
    return value


def _number(value: Any) -> int:
    if _known(value).size > 1 and value.min() != value.max():
        raise Undecided
    return int(value.item(0))


def _literal(op: Op) -> int:
    """Returns the number that follows an op's first operand: a count of arrivals or of bytes."""
    return int(re.findall(r", (\d+)", op.text)[0])


def _along(op: Op, tiles: np.ndarray, name: str, indices: np.ndarray) -> tuple:
    """Returns the NumPy index of a gather or a scatter along the op's axis."""
    axis = int(op.attribute("axis") or 0)
    index = list(np.indices((len(tiles), *op.types[1].shape), sparse=True))
    if indices.min() < 0 or indices.max() >= tiles.shape[axis + 1]:
        raise BadAccess(f"indexes {name} out of bounds: axis {axis} has {tiles.shape[axis + 1]} elements.")
    index[axis + 1] = np.broadcast_to(indices, (len(tiles), *op.types[1].shape))
    return tuple(index)
