"""Finds a warp that reads or overwrites, in global memory, what another warp of its program stored with no barrier.

The interpreter's IR has no warps. So it only notes where a program returns to an address through another element of a
tile. For those few, the compiler's layouts say which warps hold the two, and its PTX whether a barrier lies between.
"""

import functools
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.languages.faults import BadAccess
from workbench.languages.launch import Buffer
from workbench.languages.triton import access
from workbench.languages.triton.ir import IrModule, Locations, Op
from workbench.languages.triton.memory import as_array

_LANE_BITS, _OP_BITS = 21, 14
_BARRIER = re.compile(r"\b(bar|barrier)\.(sync|red|cta)")


@dataclass(frozen=True)
class Touch:
    """One access of a batch of programs to one buffer."""

    op: Op
    buffer: Buffer
    indices: np.ndarray
    lanes: np.ndarray | None
    """The mask of the elements that `indices` belong to, with the program axis first. None stands for all."""

    @property
    def places(self) -> tuple[np.ndarray, np.ndarray]:
        """Each index's program within the batch, and its element of the tile."""
        flat = np.arange(self.indices.size) if self.lanes is None else np.flatnonzero(self.lanes)
        return np.divmod(flat, access.tile(self.op).size)


class Returns:
    """Collects the pairs of a store and a later access of the same program to the same address."""

    def __init__(self) -> None:
        self.pairs: dict[tuple[Op, Op], tuple[str, np.ndarray]] = {}
        """For each pair, the buffer's name, and the distinct pairs of the two tiles' elements."""
        self._numbers: dict[Op, int] = {}
        self.forget()

    def forget(self) -> None:
        """Begins anew, after a barrier or for other programs."""
        self._stores: dict[tuple, list[Touch]] = defaultdict(list)
        self._ops: dict[tuple, set[Op]] = defaultdict(set)
        self._stamps: dict[tuple, np.ndarray] = {}

    def see(self, touch: Touch, written: np.ndarray | None = None) -> None:
        """Notes an access. A store gives the values that it is about to write: the same ones again do no harm."""
        item_bytes = access.item_bytes(touch.op)
        key = (touch.buffer.address, item_bytes)
        if key in self._ops and self._ops[key] != {touch.op}:
            if key not in self._stamps:
                self._stamps[key] = np.zeros(touch.buffer.size_bytes // item_bytes, np.int64)
            for store in self._stores.pop(key, []):
                program, lane = store.places
                number = self._numbers.setdefault(store.op, len(self._numbers) + 1)
                self._stamps[key][store.indices.ravel()] = (program << _OP_BITS | number) << _LANE_BITS | lane
            changes = None if written is None else as_array(touch.buffer, written.dtype)[touch.indices] != written
            self._compare(touch, self._stamps[key][touch.indices.ravel()], changes)
        if touch.op.name == "tt.store":
            self._stores[key].append(touch)
            self._ops[key].add(touch.op)

    def _compare(self, touch: Touch, stamps: np.ndarray, changes: np.ndarray | None) -> None:
        if not stamps.any():
            return
        (program, lane), their_lane = touch.places, stamps & (1 << _LANE_BITS) - 1
        same_program = (stamps >> _LANE_BITS + _OP_BITS == program) & (True if changes is None else changes.ravel())
        for store, number in self._numbers.items():
            hit = same_program & (stamps >> _LANE_BITS & (1 << _OP_BITS) - 1 == number)
            if access.tile(store).shape == access.tile(touch.op).shape and access.tile(store).shape:
                hit &= their_lane != lane  # Tiles that are alike get the same layout.
            if hit.any():
                known = self.pairs.get((store, touch.op), ("", np.zeros(0, np.int64)))[1]
                lanes = np.union1d(known, their_lane[hit] << _LANE_BITS | lane[hit])
                self.pairs[store, touch.op] = touch.buffer.name, lanes


def check(returns: Returns, module: IrModule, stages: dict[str, Any]) -> None:
    """Raises BadAccess for a pair whose elements belong to different warps, with no barrier in the PTX between them."""
    file = Locations(stages["ttgir"]).file  # A cached kernel names the file that it was first compiled from.
    for (store, later), (name, lanes) in returns.pairs.items():
        writers = _warps(stages["ttgir"], store, lanes >> _LANE_BITS)
        others = _warps(stages["ttgir"], later, lanes & (1 << _LANE_BITS) - 1)
        if writers is None or others is None:
            continue
        if not access.tile(later).shape and _reaches_a_tile(later, module):  # Every warp loads a scalar for itself.
            others = np.full_like(writers, _warp_count(stages["ttgir"]) - 1) * (writers == 0)
        if (differ := np.flatnonzero(writers != others)).size and _no_barrier(stages["ptx"], file, store, later):
            verb = "reads" if later.name == "tt.load" else "writes over"
            fault = BadAccess(
                f"warp {others[differ[0]]} {verb} an element of {name} that warp {writers[differ[0]]} of the same "
                f"program stores at line {store.line}, with no barrier in between: a race. Put tl.debug_barrier() "
                "between the two, or keep the value in registers."
            )
            fault.line, fault.file = later.line, module.file
            raise fault


def _warp_count(ttgir: str) -> int:
    return int(re.findall(r'"ttg.num-warps" = (\d+)', ttgir)[0])


def _warps(ttgir: str, op: Op, lanes: np.ndarray) -> np.ndarray | None:
    """Returns the first warp that holds each element of an access's tile, or None if its layout is not known."""
    shape = access.tile(op).shape
    if not shape:
        return np.zeros_like(lanes)
    if len(layouts := set(_layouts(ttgir, op.name, op.line, shape))) != 1:
        return None
    found = re.search(rf"^{layouts.pop()} = #ttg.blocked<(.*)", ttgir, re.MULTILINE)
    if found is None:
        return None
    fields = {key: list(map(int, text.split(", "))) for key, text in re.findall(r"(\w+) = \[([\d, ]+)\]", found[1])}
    index, warps, order = np.unravel_index(lanes, shape), fields["warpsPerCTA"], fields["order"]
    return sum(  # type: ignore[return-value]
        index[dim]
        // (fields["sizePerThread"][dim] * fields["threadsPerWarp"][dim])
        % warps[dim]
        * math.prod(warps[faster] for faster in order[:place])
        for place, dim in enumerate(order)
    )


def _layouts(ttgir: str, name: str, line: int, shape: tuple[int, ...]) -> Iterator[str]:
    locations, sizes = Locations(ttgir), "x".join(map(str, shape))
    for layout, location in re.findall(rf"{name} .*tensor<{sizes}x!tt.ptr<\w+>, (#\w+)>.* loc\((.*)", ttgir):
        if locations.line(location) == line:
            yield layout


@functools.cache
def _reaches_a_tile(load: Op, module: IrModule) -> bool:
    """Whether a loaded scalar goes into a tile. If it is only stored again, the first thread's copy alone matters."""
    derived = set(load.results)
    for op in module.walk():
        if derived.intersection(op.operands):
            if op.name == "tt.splat":
                return True
            derived.update(op.results)
    return False


def _no_barrier(ptx: str, file: str, store: Op, later: Op) -> bool:
    """Whether the PTX surely has no barrier from the store to the later access, within a loop if that comes first."""
    numbers = [number for number, name in re.findall(r'\.file\s+(\d+)\s+"([^"]*)"', ptx) if name == file]
    lines, place, column = ptx.split("\n"), None, None
    found: dict[Op, list[int]] = {store: [], later: []}
    for at, text in enumerate(lines):
        if located := re.match(r"\s*\.loc\s+(\d+) (\d+) (\d+)", text):
            # Triton moves a load's instruction to the next line, if it shares its place with other instructions.
            if not (place and (int(located[2]), located[3]) == (place + 1, column) and "ld." in lines[at + 1]):
                place = int(located[2]) if located[1] in numbers else None
            column = located[3]
        for op in found:
            if op.line == place and re.search(rf"\b{'ld' if op.name == 'tt.load' else 'st'}\.(\w+\.)*global", text):
                found[op].append(at)
    if not all(found.values()):
        return False
    first, last = min(found[store] + found[later]), max(found[store] + found[later])
    if min(found[later]) <= min(found[store]):
        labels = {text.split(":")[0]: at for at, text in enumerate(lines[:first]) if re.match(r"\$\w+:", text)}
        jumps = ((at, re.findall(r"bra(?:\.uni)?\s+(\$\w+)", lines[at])) for at in range(last, len(lines)))
        first, last = next(((labels[to[0]], at) for at, to in jumps if to and to[0] in labels), (first, last))
    return not any(map(_BARRIER.search, lines[first:last]))
