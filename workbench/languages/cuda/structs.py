"""Mirrors the structs of native/runtime.h in ctypes. Every field is 64 bits wide."""

import ctypes
import enum

_WORD = ctypes.c_uint64
SPACES = ("global", "shared", "local", "const")
FaultKind = enum.IntEnum(
    "FaultKind",
    "out_of_bounds misaligned race race_of_blocks divergent_barrier deadlock not_in_mask trapped "
    "endless_wait wait_for_block in_flight part_of_warp barrier_count copy_size",
)


def _words(names: str) -> list[tuple[str, type]]:
    return [(name, _WORD) for name in names.split()]


class MemoryRegion(ctypes.Structure):
    _fields_ = _words("origin size data host_address space was_read stamps latest_stamp")


class Fault(ctypes.Structure):
    _fields_ = [*_words("kind site thread block other_site other_thread region"), ("offset", ctypes.c_int64)]


class NativeLaunch(ctypes.Structure):
    _fields_ = [
        ("grid", _WORD * 3),
        ("block", _WORD * 3),
        *_words("first_block blocks reverse arguments regions region_count poison grain_bits blocks_apart steps"),
        *_words("basic_blocks visits undefined trace_depth hits trace was_cut"),
        ("racy_byte", ctypes.c_int64),
        ("fault", Fault),
    ]
