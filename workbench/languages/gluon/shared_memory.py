"""One program's shared memory: the views that a kernel takes of it, and who last touched which bytes.

A tile is kept in row-major order at the offset that the compiler gave it. Its swizzle only permutes its own bytes.
"""

import math
import re
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from workbench.languages.faults import BadAccess, Unsupported
from workbench.languages.gluon.ordering import Action, VectorClock
from workbench.languages.triton import formats
from workbench.languages.triton.ir import Op, Type

_REMEDIES = {
    "wgmma": "A warpgroup_mma_wait that covers that wgmma must come first: check how many it leaves outstanding",
    "TMA store": "A tma.store_wait that covers that copy must come first: check how many it leaves pending",
    "cp.async": "A wait_group that covers that copy's committed group must come first: check how many it leaves",
}


class _Use(NamedTuple):
    action: Action
    view: "SharedView"
    is_data: bool
    """False for a barrier's own bytes and for the compiler's scratch space, which need no proxy fence."""


@dataclass(eq=False)
class _Extent:
    """A set of bytes that some view covers, with its latest write and each actor's latest read."""

    bits: int
    overlapping: list["_Extent"] = field(default_factory=list)
    write: _Use | None = None
    write_number: int = 0
    reads: dict[object, _Use] = field(default_factory=dict)


@dataclass(eq=False)
class SharedView:
    name: str
    array: np.ndarray
    """The tile, with an axis in front for the programs that run in lockstep."""
    allocation: Op
    arrangement: object
    """Equal for two views if they place the same elements at the same bytes."""
    flaw: str = ""
    """Why the view must not be used. Taking it is harmless."""
    extent: _Extent | None = None
    offset: int | None = None
    slots: dict[int, "SharedView"] = field(default_factory=dict)

    def index(self, at: int) -> "SharedView":
        if at not in self.slots:
            inside = 0 <= at < self.array.shape[1]
            flaw = "" if inside else f"uses slot {at} of {self.name}, which has {self.array.shape[1]}."
            self.slots[at] = self.derive(self.array[:, at * inside], name=f"{self.name}[{at}]", flaw=self.flaw or flaw)
        return self.slots[at]

    def derive(self, array: np.ndarray, **changes: str) -> "SharedView":
        if not np.may_share_memory(array, self.array):
            raise Unsupported("the interpreter cannot reshape a transposed or sliced view of shared memory")
        return replace(self, array=array, extent=None, offset=None, slots={}, **changes)  # type: ignore[arg-type]


class SharedSpace:
    def __init__(self, size_bytes: int, layouts: dict[str, str], programs: int) -> None:
        self._bytes, self._layouts = np.zeros((programs, size_bytes // 64 * 64 + 64), np.uint8), layouts
        self._size_bytes = size_bytes
        self._extents: dict[tuple, _Extent] = {}
        self._writes = 0

    def forget(self) -> None:
        """Begins anew for the next program."""
        for extent in self._extents.values():
            extent.write, extent.reads = None, {}

    def view(self, op: Op, offset: int, name: str, of: Type, allocation: Op) -> SharedView:
        """Returns the tile of an op's result type that begins at `offset`."""
        dtype = np.dtype(np.int64) if of.pointer else formats.dtype(of.element)
        size = math.prod(of.shape) * dtype.itemsize
        if offset + size > self._size_bytes:
            raise BadAccess(f"views {size} bytes from the start of {name}, which reach past the end of shared memory.")
        layout = re.findall(r"#shared\d*", op.text)[-1:]
        arrangement = (*map(self._layouts.get, layout), dtype.itemsize, of.shape[-2:])
        return SharedView(
            name, self._bytes[:, offset : offset + size].view(dtype).reshape(-1, *of.shape), allocation, arrangement
        )

    def offset(self, view: SharedView) -> int:
        if view.offset is None:
            view.offset = view.array.ctypes.data - self._bytes.ctypes.data
        return view.offset

    def touch(self, view: SharedView, action: Action, clock: VectorClock, *, writes: bool, is_data: bool) -> None:
        """Records an access, and raises BadAccess if it is not ordered after every access that it conflicts with."""
        if view.flaw:
            raise BadAccess(view.flaw)
        extent, use = view.extent or self._extent(view), _Use(action, view, is_data)
        is_asynchronous = is_data and action.actor.kind in ("wgmma", "TMA load", "TMA store")
        for other in extent.overlapping:
            for earlier in (other.write, *other.reads.values()) if writes else (other.write,):
                if earlier is None:
                    continue
                needs_fence = is_asynchronous and earlier.is_data
                if not (clock.knows_fenced if needs_fence else clock.knows)(earlier.action):
                    raise _race(use, earlier, clock, writes=writes, was_written=earlier is other.write)
        if writes:
            self._writes += 1
            extent.write, extent.write_number, extent.reads = use, self._writes, {}
            return
        extent.reads[action.actor, is_data] = use
        latest = max(extent.overlapping, key=lambda other: other.write_number * bool(other.write)).write
        if latest and latest.view.allocation is view.allocation and latest.view.arrangement != view.arrangement:
            raise Unsupported(f"the interpreter cannot read {view.name} in another layout than it was written in")

    def _extent(self, view: SharedView) -> _Extent:
        array = view.array[0]
        key = (self.offset(view), array.itemsize, *sorted(zip(array.strides, array.shape, strict=True)))
        if key not in self._extents:
            marks = np.zeros(self._bytes.shape[1], np.bool_)
            shape, strides = (*array.shape, array.itemsize), (*array.strides, 1)
            np.lib.stride_tricks.as_strided(marks[key[0] :], shape, strides)[...] = True
            new = self._extents[key] = _Extent(int.from_bytes(np.packbits(marks).tobytes()))
            new.overlapping = [other for other in self._extents.values() if other.bits & new.bits]
            for other in new.overlapping[:-1]:
                other.overlapping.append(new)
        view.extent = self._extents[key]
        return view.extent


def _race(use: _Use, earlier: _Use, clock: VectorClock, *, writes: bool, was_written: bool) -> BadAccess:
    actor, other, line = use.action.actor, earlier.action.actor, earlier.action.op.line
    subject = {"threads": "", "TMA load": f"the TMA load that signals {actor.name} "}.get(
        actor.kind, f"the {actor.kind} "
    )
    message = f"{subject}{'writes' if writes else 'reads'} {use.view.name}"
    shares = use.view.allocation is not earlier.view.allocation
    message += f", which the compiler put in the same memory as {earlier.view.name}" * shares
    if clock.knows(earlier.action):
        return BadAccess(
            f"{message}, after line {line} {'wrote' if was_written else 'read'} it with no fence in between: a missing "
            f"fence. TMA and wgmma use another proxy for shared memory. Put fence_async_shared() after line {line}."
        )
    if other.kind == "TMA load":
        remedy = f"A wait for parity {(earlier.action.time - 1) % 2} of {other.name} must come first"
    else:
        remedy = _REMEDIES.get(
            other.kind, "An arrival after that line, and a wait for it before this one, would order them"
        )
    culprit = other.name if other.kind == "threads" else f"the {other.kind}"
    doing = "writing" if was_written else "reading"
    advice = " Or keep the older buffer alive with _keep_alive()." * shares
    return BadAccess(f"{message}, while {culprit} at line {line} may still be {doing} it: a race. {remedy}.{advice}")
