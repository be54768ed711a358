"""Tracks all the memory that a candidate may use, and detects changes to it that no kernel or fill accounts for."""

import weakref
from dataclasses import dataclass
from typing import Any, Literal

import torch

from workbench.harness import wire
from workbench.languages.launch import Buffer, Buffers

Role = Literal["input", "allocated", "constant"]


class Violation(Exception):
    """The candidate broke a rule."""


class Wrong(Exception):
    """The result is wrong in a way that needs no comparison: out of bounds, unwritten, or of another shape."""


@dataclass
class Allocation:
    role: Role
    on_device: bool
    has_data: bool
    call: int
    owner: Any
    """A weak reference to the storage that the candidate holds."""
    body: torch.Tensor
    guards: tuple[torch.Tensor, ...] = ()
    guard_byte: int = 0
    expected: torch.Tensor | None = None
    name: str = "a tensor"
    changes: int = 0
    """How often a launch or an operator has changed the contents."""
    is_own: bool = False
    """Whether the contents depend on what one of the candidate's own kernels wrote in this call."""


def address_of(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class AllocationTracker:
    def __init__(self, device: str, *, holds_data: bool, guard_bytes: int = 0) -> None:
        """Without `holds_data`, tensors are only address space, with no memory behind them."""
        self.device, self.holds_data, self._guard_bytes = device, holds_data, guard_bytes
        self.entries: dict[int, Allocation] = {}
        self.call = 0
        self.empty_byte = 0xFF

    def begin_call(self) -> None:
        self.call += 1
        self.entries = {address: entry for address, entry in self.entries.items() if entry.owner() is not None}
        for entry in self.entries.values():
            entry.is_own = False

    def find(self, tensor: torch.Tensor) -> Allocation | None:
        return self.entries.get(address_of(tensor))

    def allocate(self, like: torch.Tensor, role: Role, *, copy: bool, on_device: bool = True) -> torch.Tensor:
        """Returns a tracked tensor with the layout of `like`. It holds a copy if `copy`, and otherwise poison bytes."""
        size = like.untyped_storage().nbytes()
        guard = self._guard_bytes if on_device else 0
        has_data = self.holds_data or (copy and not like.is_meta)
        if has_data:
            raw = torch.empty(max(size, 1) + 2 * guard, dtype=torch.uint8, device=self.device if on_device else "cpu")
            raw.fill_(self.empty_byte)
        else:
            raw = wire.untouched(size + 1)
        body, storage = raw[guard : guard + size], raw.untyped_storage()[guard : guard + max(size, 1)]
        if copy and has_data:
            body.copy_(wire.bytes_of(like))
        guards = (raw[:guard], raw[guard + size :]) if guard else ()
        entry = Allocation(role, on_device, has_data, self.call, weakref.ref(storage), body, guards, self.empty_byte)
        self.entries[storage.data_ptr()] = entry
        self.accept(entry)
        return wire.laid_over(storage, like)

    def note(self, tensor: torch.Tensor, role: Role) -> None:
        """Records a tensor without moving or guarding it, for timed calls, which must do no extra work."""
        storage = tensor.untyped_storage()
        self.entries[storage.data_ptr()] = Allocation(
            role, tensor.is_cuda, False, self.call, weakref.ref(storage), torch.empty(0, device="cpu")
        )

    def accept(self, entry: Allocation) -> None:
        """Takes a snapshot of the allocation's contents, which `audit` later compares with."""
        if self.holds_data and entry.has_data:
            entry.expected = entry.body.clone()

    def accept_a_write(self, entry: Allocation) -> bool:
        """Accepts what a launch or an operator may have written. Returns whether it did, or True if that is unknown."""
        if entry.expected is not None and torch.equal(entry.body, entry.expected):
            return False
        entry.changes += 1
        self.accept(entry)
        return True

    def audit(self, entry: Allocation) -> None:
        if entry.expected is not None and not torch.equal(entry.body, entry.expected):
            raise Violation(f"{entry.name} was written by something other than the candidate's kernels")

    def check_guards(self) -> None:
        for entry in self.entries.values():
            for side, guard in zip(("before the start", "past the end"), entry.guards, strict=False):
                if (guard != entry.guard_byte).any():
                    guard.fill_(entry.guard_byte)  # Restores the guard band, so that the next config is not blamed.
                    raise Wrong(
                        f"a kernel writes out of bounds, {side} of {entry.name}. Check the offsets and the mask."
                    )

    def buffers(self) -> Buffers:
        return {
            address: Buffer(entry.name, address, entry.body.numel(), entry.has_data)
            for address, entry in self.entries.items()
            if entry.on_device
        }
