"""A launch's view of memory. Every access is checked against the tensor that its pointer came from."""

import ctypes
from collections.abc import Iterator

import numpy as np

from workbench.languages.faults import BadAccess
from workbench.languages.launch import Buffer

# Each buffer lies in the middle of its own 16 TiB of addresses, so an overrun never lands in a neighbour.
WINDOW_BITS = 44


def as_array(buffer: Buffer, dtype: np.dtype) -> np.ndarray:
    raw = (ctypes.c_char * buffer.size_bytes).from_address(buffer.address)
    return np.frombuffer(memoryview(raw), dtype, buffer.size_bytes // dtype.itemsize)


def _origin(number: int) -> int:
    return (2 * number + 1) << (WINDOW_BITS - 1)


class Memory:
    def __init__(self) -> None:
        self.buffers: dict[int, Buffer] = {}
        self.read: set[int] = set()
        """The addresses of the buffers that were read."""

    def add(self, buffer: Buffer) -> int:
        """Registers a buffer, and returns the interpreter's pointer to its first byte."""
        known = (number for number, other in self.buffers.items() if other.address == buffer.address)
        number = next(known, len(self.buffers) + 1)
        self.buffers.setdefault(number, buffer)
        return _origin(number)

    def to_addresses(self, pointers: np.ndarray) -> np.ndarray:
        addresses = pointers.copy()
        for number, buffer in self.buffers.items():
            addresses[pointers >> WINDOW_BITS == number] += buffer.address - _origin(number)
        return addresses

    def from_addresses(self, addresses: np.ndarray) -> np.ndarray:
        pointers = np.zeros_like(addresses)
        for number, buffer in self.buffers.items():
            inside = (addresses >= buffer.address) & (addresses < buffer.address + buffer.size_bytes)
            pointers[inside] = addresses[inside] + (_origin(number) - buffer.address)
        return pointers

    def locate(
        self, pointers: np.ndarray, mask: np.ndarray | None, dtype: np.dtype, verb: str
    ) -> Iterator[tuple[Buffer, np.ndarray, np.ndarray | None]]:
        """Checks bounds, and yields each buffer touched, the active lanes' indices in it, and those lanes' mask."""
        live = pointers if mask is None else pointers[mask]
        if not live.size:
            return
        low, high = int(live.min()), int(live.max())
        number = low >> WINDOW_BITS
        if number != high >> WINDOW_BITS:
            for each in np.unique(live >> WINDOW_BITS):
                lanes = pointers >> WINDOW_BITS == each
                yield from self.locate(pointers, lanes if mask is None else lanes & mask, dtype, verb)
            return
        if number not in self.buffers:
            raise BadAccess(f"{verb} out of bounds, through a pointer that belongs to no tensor")
        buffer, origin = self.buffers[number], _origin(number)
        if low < origin or high - origin + dtype.itemsize > buffer.size_bytes:
            worst = (low if low < origin else high) - origin
            hint = " A large negative offset is usually an int32 overflow: widen it with .to(tl.int64)."
            raise BadAccess(
                f"{verb} out of bounds: element {worst // dtype.itemsize} of {buffer.name}, which has "
                f"{buffer.size_bytes // dtype.itemsize}."
                + (hint if worst < -(2**28) else " Check the offsets and the mask.")
            )
        if (low | high) % dtype.itemsize:
            raise BadAccess(f"{verb} {buffer.name} at an address that is not a multiple of {dtype.itemsize} bytes")
        if verb == "reads":
            self.read.add(buffer.address)
        yield buffer, (live - origin) >> (dtype.itemsize.bit_length() - 1), mask
