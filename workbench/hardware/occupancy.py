"""How many blocks of a kernel an SM holds at once, and what stops it from holding more."""

from workbench.hardware.gpus import Gpu
from workbench.records import Record

SCHEDULERS = 4
"""Each SM has four, and each of them has its own quarter of the registers."""


class Occupancy(Record):
    blocks: int
    fraction: float
    limit: str


def _round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit


def occupancy(gpu: Gpu, *, warps: int, registers: int, shared_bytes: int) -> Occupancy:
    warps_by_registers = gpu.registers_per_sm // SCHEDULERS // _round_up(max(registers, 1) * 32, 256) * SCHEDULERS
    reserved_bytes = gpu.shared_bytes_per_sm - gpu.shared_bytes_per_block
    limits = {
        "warps": gpu.warps_per_sm // warps,
        "blocks": gpu.blocks_per_sm,
        "registers": warps_by_registers // warps,
        "shared memory": gpu.shared_bytes_per_sm // max(_round_up(shared_bytes + reserved_bytes, 128), 1),
    }
    limit = min(limits, key=lambda name: limits[name])
    return Occupancy(blocks=limits[limit], fraction=limits[limit] * warps / gpu.warps_per_sm, limit=limit)
