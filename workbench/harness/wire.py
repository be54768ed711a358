"""The wire format between the judge and a child process: JSON and raw tensor bytes, never a pickle.

Tensors are kept in shared memory where possible, so that only their offsets go through the socket.
"""

import contextlib
import fcntl
import json
import mmap
import os
import struct
import warnings
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

MAX_HEADER_BYTES = 2**24
SHARED_BYTES = 2**36
"""The size of each shared memory file. It is only address space until it is written."""
Message = dict[str, Any]


class SharedMemory:
    """An in-memory file (memfd) that the judge creates, and that a child process maps by its path."""

    def __init__(self, path: str, *, writable: bool) -> None:
        self.path, self.used_bytes = path, 0
        # PyTorch warns of memory that is read-only.
        self._quietly: Any = contextlib.nullcontext if writable else lambda: warnings.catch_warnings(action="ignore")
        with Path(path).open("r+b" if writable else "rb") as file:
            self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ)

    @classmethod
    def create(cls) -> "SharedMemory | None":
        """Returns new shared memory, or None if a system limit forbids it. Tensors then go through the socket."""
        with contextlib.suppress(OSError), contextlib.ExitStack() as undo:
            descriptor = os.memfd_create("workbench", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
            undo.callback(os.close, descriptor)
            os.ftruncate(descriptor, SHARED_BYTES)
            fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)  # Shrinking it would crash the judge.
            memory = cls(f"/proc/{Path('/proc/self').readlink()}/fd/{descriptor}", writable=True)
            weakref.finalize(memory, undo.pop_all().close)
            return memory
        return None

    def view(self, offset: int, size: int) -> torch.Tensor:
        with self._quietly():
            raw = torch.frombuffer(self._map, dtype=torch.uint8, count=size, offset=offset)
        raw.untyped_storage().shared_at = self.path, offset  # type: ignore[attr-defined]
        return raw

    def put(self, raw: torch.Tensor) -> torch.Tensor | None:
        """Returns a copy of these bytes in this memory, if there is room."""
        if not 0 < len(raw) <= SHARED_BYTES - self.used_bytes:
            return None
        offset, self.used_bytes = self.used_bytes, self.used_bytes + -(-len(raw) // 64) * 64
        return self.view(offset, len(raw)).copy_(raw)


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a tensor's whole storage as a uint8 tensor, without copying."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def laid_over(storage: torch.UntypedStorage, like: torch.Tensor) -> torch.Tensor:
    """Returns a view of `storage` with the dtype, shape, strides and offset of `like`."""
    empty = torch.empty(0, dtype=like.dtype, device=storage.device)
    return empty.set_(storage, like.storage_offset(), like.shape, like.stride())


def moved(value: Any, device: str, shared: SharedMemory | None = None) -> Any:
    """Returns a copy in `shared`, or else on a device. Unlike Tensor.to, it keeps gaps and overlaps in the layout."""
    if not isinstance(value, torch.Tensor):
        return value
    raw = shared.put(bytes_of(value)) if shared else None
    return laid_over((bytes_of(value).to(device, copy=True) if raw is None else raw).untyped_storage(), value)


def untouched(size_bytes: int) -> torch.Tensor:
    """Returns address space that costs no memory until it is written."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | getattr(mmap, "MAP_NORESERVE", 0x4000)
    return torch.frombuffer(mmap.mmap(-1, size_bytes + 1, flags), dtype=torch.uint8)[:size_bytes]


def encode(message: Message, values: Sequence[Any] = ()) -> list[bytes | memoryview]:
    blobs: list[memoryview] = []

    def describe(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return {"plain": value, "tuple": isinstance(value, tuple)}
        storage, layout = value.untyped_storage(), [value.storage_offset(), list(value.shape), list(value.stride())]
        place = "meta" if value.is_meta else getattr(storage, "shared_at", None)
        if place is None:
            blobs.append(bytes_of(value).cpu().numpy().data)
        return {"dtype": str(value.dtype)[6:], "layout": layout, "bytes": storage.nbytes(), "place": place}

    header = json.dumps({"message": message, "values": [describe(value) for value in values]}).encode()
    return [struct.pack("<Q", len(header)) + header, *blobs]


def decode(
    fill: Callable[[memoryview], None], max_bytes: int, shared: Callable[[str], Any] = lambda path: None
) -> tuple[Message, list[Any]]:
    """Reads one message and its values. Raises ValueError if it is malformed.

    `fill` reads exactly as many bytes as it is given room for, and `shared` returns the SharedMemory for a path.
    """

    def read(size: int, limit: int) -> np.ndarray:
        if not 0 <= size <= limit:
            raise ValueError(f"a message of {size} bytes")
        data = np.empty(size, np.uint8)
        fill(data.data)
        return data

    def rebuild(entry: Any) -> Any:
        if "plain" in entry:
            return tuple(entry["plain"]) if entry["tuple"] else entry["plain"]
        size, place = entry["bytes"], entry["place"]
        if place == "meta":
            raw = torch.empty(size, dtype=torch.uint8, device="meta")
        elif place and 0 < size <= max_bytes:
            raw = shared(place[0]).view(place[1], size)
        else:
            raw = torch.from_numpy(read(size, max_bytes))
        empty = torch.empty(0, dtype=getattr(torch, entry["dtype"]), device=raw.device)
        return empty.set_(raw.untyped_storage(), *entry["layout"])

    try:
        header = json.loads(read(struct.unpack("<Q", read(8, 8).tobytes())[0], MAX_HEADER_BYTES).tobytes())
        return dict(header["message"]), [rebuild(entry) for entry in header["values"]]
    except (LookupError, TypeError, AttributeError, RuntimeError) as error:
        raise ValueError(f"a malformed message ({error})") from error
