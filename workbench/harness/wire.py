"""What passes between the judge and a worker: JSON and raw tensor bytes, never a pickle."""

import json
import mmap
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

MAX_HEADER_BYTES = 2**24
Message = dict[str, Any]


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """All the memory behind a tensor."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def laid_over(storage: torch.UntypedStorage, like: torch.Tensor) -> torch.Tensor:
    """A tensor with the dtype and the layout of `like`, in other memory."""
    empty = torch.empty(0, dtype=like.dtype, device=storage.device)
    return empty.set_(storage, like.storage_offset(), like.shape, like.stride())


def moved(value: Any, device: str) -> Any:
    """A copy on a device. Unlike Tensor.to, it keeps gaps and overlaps in the layout."""
    if not isinstance(value, torch.Tensor):
        return value
    return laid_over(bytes_of(value).to(device, copy=True).untyped_storage(), value)


def untouched(size_bytes: int) -> torch.Tensor:
    """Address space that costs no memory until it is written."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | getattr(mmap, "MAP_NORESERVE", 0x4000)
    return torch.frombuffer(mmap.mmap(-1, size_bytes + 1, flags), dtype=torch.uint8)[:size_bytes]


def encode(message: Message, values: Sequence[Any] = ()) -> list[bytes | memoryview]:
    blobs: list[memoryview] = []

    def describe(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return {"plain": value, "tuple": isinstance(value, tuple)}
        if not value.is_meta:
            blobs.append(bytes_of(value).cpu().numpy().data)
        layout = [value.storage_offset(), list(value.shape), list(value.stride())]
        size_bytes = value.untyped_storage().nbytes()
        return {"dtype": str(value.dtype)[6:], "layout": layout, "bytes": size_bytes, "meta": value.is_meta}

    header = json.dumps({"message": message, "values": [describe(value) for value in values]}).encode()
    return [struct.pack("<Q", len(header)) + header, *blobs]


def decode(fill: Callable[[memoryview], None], max_bytes: int) -> tuple[Message, list[Any]]:
    """`fill` reads exactly as many bytes as it is given room for. Raises ValueError on a malformed message."""

    def read(size: int, limit: int) -> np.ndarray:
        if not 0 <= size <= limit:
            raise ValueError(f"a message of {size} bytes")
        data = np.empty(size, np.uint8)
        fill(data.data)
        return data

    def rebuild(entry: Any) -> Any:
        if "plain" in entry:
            return tuple(entry["plain"]) if entry["tuple"] else entry["plain"]
        size = entry["bytes"]
        raw = (
            torch.empty(size, dtype=torch.uint8, device="meta")
            if entry["meta"]
            else torch.from_numpy(read(size, max_bytes))
        )
        empty = torch.empty(0, dtype=getattr(torch, entry["dtype"]), device=raw.device)
        return empty.set_(raw.untyped_storage(), *entry["layout"])

    try:
        header = json.loads(read(struct.unpack("<Q", read(8, 8).tobytes())[0], MAX_HEADER_BYTES).tobytes())
        return dict(header["message"]), [rebuild(entry) for entry in header["values"]]
    except (KeyError, TypeError, AttributeError, RuntimeError) as error:
        raise ValueError(f"a malformed message ({error})") from error
