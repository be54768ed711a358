"""Lists each GPU's data sheet figures. Rates are dense; NVIDIA often quotes the sparse ones, which are double."""

import re
from typing import Literal

from workbench.errors import UserError
from workbench.records import Record

SECTOR_BYTES = 32
"""The size of a sector, the smallest unit that an NVIDIA GPU moves to or from memory."""


class Gpu(Record):
    key: str
    name: str
    arch: int
    """The compute capability, times ten. It is 0 for AMD's GPUs, which have `gfx` instead."""
    half_tflops: float
    tf32_tflops: float
    fp32_tflops: float
    bandwidth_gbps: float
    sms: int
    shared_bytes_per_sm: int
    shared_bytes_per_block: int
    warps_per_sm: int
    blocks_per_sm: int
    l2_bytes: int
    memory_bytes: int = 0
    memory_bus_bits: int = 0
    """The memory bus width. It and `memory_bytes` are 0 in a run that did not record them."""
    registers_per_sm: int = 65536
    warp_size: int = 32
    gfx: str | None = None

    @property
    def vendor(self) -> Literal["nvidia", "amd"]:
        return "amd" if self.gfx else "nvidia"

    @property
    def fp32_lanes(self) -> int:
        return 64 if 0 < self.arch <= 80 else 128

    @property
    def clock_mhz(self) -> float:
        return self.fp32_tflops * 1e6 / (2 * self.fp32_lanes * self.sms)

    @property
    def memory_clock_mhz(self) -> float:
        """The memory clock as CUDA reports it, at two transfers a cycle."""
        return self.bandwidth_gbps * 8e3 / (2 * self.memory_bus_bits) if self.memory_bus_bits else 0

    def matrix_tflops(self, bits: int) -> float:
        """Returns the tensor cores' peak TFLOP/s for operands of this width. 32 bits means TF32."""
        if bits >= 32:
            return self.tf32_tflops or self.fp32_tflops
        return self.half_tflops * (2 if bits == 8 else 1)


_ROWS = [
    # key, name, arch, fp16/bf16, tf32, fp32, GB/s, SMs, shared KiB per SM and block, warps, blocks, L2 MiB,
    # memory in GiB, and its bus in bits
    ("t4", "T4", 75, 65, 0, 8.1, 320, 40, 64, 64, 32, 16, 4, 15, 256),
    ("a100", "A100-SXM4-80GB", 80, 312, 156, 19.5, 2039, 108, 164, 163, 64, 32, 40, 80, 5120),
    ("l4", "L4", 89, 121, 60, 30.3, 300, 58, 100, 99, 48, 24, 48, 22, 192),
    ("l40s", "L40S", 89, 362, 183, 91.6, 864, 142, 100, 99, 48, 24, 96, 45, 384),
    ("rtx4090", "GeForce RTX 4090", 89, 165, 82.6, 82.6, 1008, 128, 100, 99, 48, 24, 72, 24, 384),
    ("h100", "H100 80GB HBM3", 90, 989, 495, 66.9, 3350, 132, 228, 227, 64, 32, 50, 80, 5120),
    ("h100-pcie", "H100 PCIe", 90, 756, 378, 51, 2039, 114, 228, 227, 64, 32, 50, 80, 5120),
    ("h200", "H200", 90, 989, 495, 66.9, 4800, 132, 228, 227, 64, 32, 50, 140, 6016),
    ("b200", "B200", 100, 2250, 1100, 75, 7672, 148, 228, 227, 64, 32, 126, 179, 7680),
    # This row adds registers per SM, warp size and gfx target. Its L2 is the Infinity Cache, which all dies share.
    ("mi300x", "MI300X", 0, 1307, 654, 163, 5300, 304, 64, 64, 32, 32, 256, 192, 8192, 131072, 64, "gfx942"),
]
_UNITS = {"shared_bytes_per_sm": 2**10, "shared_bytes_per_block": 2**10, "l2_bytes": 2**20, "memory_bytes": 2**30}


def _from_row(row: tuple) -> Gpu:
    fields = zip(Gpu.model_fields, row, strict=False)
    return Gpu.model_validate({name: value * _UNITS.get(name, 1) for name, value in fields})


GPUS = {gpu.key: gpu for gpu in map(_from_row, _ROWS)}
DEFAULT = GPUS["h100"]


def by_device_name(name: str) -> Gpu | None:
    """Returns the GPU with this name, as a driver or a profiler spells it, or None if it is not in the table."""
    plain = re.sub("^(NVIDIA|Tesla|AMD Instinct) ", "", name)
    return next((gpu for gpu in GPUS.values() if gpu.name == plain), None)


def named(key: str) -> Gpu:
    if key.lower() not in GPUS:
        raise UserError(f"Unknown GPU {key!r}. Choose one of: {', '.join(GPUS)}.")
    return GPUS[key.lower()]
