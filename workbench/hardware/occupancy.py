"""Computes occupancy: how many blocks of a kernel an SM holds at once, and which resource limits that."""

from workbench.hardware.gpus import Gpu
from workbench.records import Record

SCHEDULERS = 4
"""Warp schedulers per SM. Each has its own quarter of the register file."""
REGISTER_UNIT = 8
"""A thread is given its registers in multiples of this."""


class Sm(Record):
    """The resources that one SM shares among its resident blocks."""

    warps: int
    blocks: int
    shared_bytes: int
    reserved_bytes: int
    """The shared memory that the driver adds to each block."""
    registers: int = 65536
    warp_size: int = 32
    shared_unit_bytes: int = 128


class Occupancy(Record):
    blocks: int
    fraction: float
    limit: str


def _round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit


def shared_unit_bytes(arch: int) -> int:
    return 256 if 0 < arch < 80 else 128


def block_limits(sm: Sm, *, warps: int, registers: int, shared_bytes: int) -> dict[str, int]:
    """Returns, for each resource, how many blocks would fit on an SM if it were the only limit."""
    registers_per_warp = _round_up(max(registers, 1), REGISTER_UNIT) * sm.warp_size
    allocated_bytes = _round_up(shared_bytes + sm.reserved_bytes, sm.shared_unit_bytes)
    return {
        "warps": sm.warps // warps,
        "blocks": sm.blocks,
        "registers": sm.registers // SCHEDULERS // registers_per_warp * SCHEDULERS // warps,
        "shared memory": sm.shared_bytes // allocated_bytes if allocated_bytes else sm.blocks,
    }


def tightest(limits: dict[str, int], *, warps: int, warps_per_sm: int) -> Occupancy:
    """Returns the occupancy under the tightest limit. In a tie, the first limit is the one that is named."""
    limit = min(limits, key=lambda name: limits[name])
    return Occupancy(blocks=limits[limit], fraction=limits[limit] * warps / warps_per_sm, limit=limit)


def occupancy(gpu: Gpu, *, warps: int, registers: int, shared_bytes: int) -> Occupancy:
    sm = Sm(
        warps=gpu.warps_per_sm,
        blocks=gpu.blocks_per_sm,
        shared_bytes=gpu.shared_bytes_per_sm,
        reserved_bytes=gpu.shared_bytes_per_sm - gpu.shared_bytes_per_block,
        registers=gpu.registers_per_sm,
        warp_size=gpu.warp_size,
        shared_unit_bytes=shared_unit_bytes(gpu.arch),
    )
    limits = block_limits(sm, warps=warps, registers=registers, shared_bytes=shared_bytes)
    return tightest(limits, warps=warps, warps_per_sm=sm.warps)
