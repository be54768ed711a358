"""One profiled launch, and the occupancy that its resources allow."""

import math
from dataclasses import dataclass

import pandas as pd

from workbench.hardware import occupancy
from workbench.profiling.ncu import metrics

WARP_SIZE = 32
# Warps, blocks and KiB of shared memory per SM. The details page names the architecture and not its limits.
_ARCHITECTURES = {
    70: (64, 32, 96),
    72: (64, 32, 96),
    75: (32, 16, 64),
    80: (64, 32, 164),
    86: (48, 16, 100),
    87: (48, 16, 164),
    89: (48, 24, 100),
    90: (64, 32, 228),
    100: (64, 32, 228),
    103: (64, 32, 228),
    120: (48, 24, 100),
    121: (48, 24, 100),
}


@dataclass(frozen=True)
class ProfiledLaunch:
    kernel: str
    gpu: str
    values: dict[str, float]

    def get(self, name: str) -> float | None:
        return self.values.get(name)

    def total(self, *names: str) -> float | None:
        """Returns the sum of these metrics, or None if any of them is missing."""
        return sum(self.values[name] for name in names) if all(name in self.values for name in names) else None

    def fraction(self, *names: str) -> float | None:
        """Returns the first of these percentage metrics that is present, as a fraction."""
        return next((self.values[name] / 100 for name in names if name in self.values), None)

    @property
    def calls(self) -> int:
        return round(self.values[metrics.CALLS])

    @property
    def time_ns(self) -> float | None:
        """The duration, or else cycles divided by the SM clock, which roofline scripts often collect instead."""
        cycles, clock = self.get(metrics.SM_CYCLES), self.get(metrics.SM_CLOCK)
        return self.get(metrics.DURATION) or (1e9 * cycles / clock if cycles and clock else None)

    @property
    def arch(self) -> int:
        """The compute capability times ten, or 0 if the report does not give it."""
        return round(10 * self.values.get(metrics.MAJOR, 0) + self.values.get(metrics.MINOR, 0))

    @property
    def tensor_busy(self) -> float | None:
        return self.fraction(metrics.TENSOR_BUSY, metrics.TENSOR_BUSY_WHILE_ACTIVE)

    @property
    def shared_bytes(self) -> int | None:
        static, dynamic = self.get(metrics.STATIC_SHARED), self.get(metrics.DYNAMIC_SHARED)
        return None if static is None or dynamic is None else _unrounded(static) + _unrounded(dynamic)

    def occupancy(self) -> occupancy.Occupancy | None:
        """Computes theoretical occupancy from the launch's resources, or else from the report's block limits."""
        threads, registers = self.get(metrics.BLOCK_SIZE), self.get(metrics.REGISTERS)
        warps_per_sm, blocks, shared_per_sm = self._sm_limits()
        if not threads or not warps_per_sm:
            return None
        warps = math.ceil(threads / WARP_SIZE)
        limits = {name: round(self.values[m]) for name, m in metrics.BLOCK_LIMITS.items() if m in self.values}
        if registers is not None and self.shared_bytes is not None and blocks and shared_per_sm:
            sm = occupancy.Sm(
                warps=warps_per_sm,
                blocks=blocks,
                shared_bytes=shared_per_sm,
                reserved_bytes=_unrounded(self.values.get(metrics.DRIVER_SHARED, 1024 * (self.arch >= 80))),
                shared_unit_bytes=occupancy.shared_unit_bytes(self.arch),
            )
            computed = occupancy.block_limits(
                sm, warps=warps, registers=round(registers), shared_bytes=self.shared_bytes
            )
            limits = computed | {name: blocks for name, blocks in limits.items() if name not in computed}
        elif not limits.keys() >= metrics.BLOCK_LIMITS.keys() - {"barriers"}:
            return None
        return occupancy.tightest(limits, warps=warps, warps_per_sm=warps_per_sm)

    def _sm_limits(self) -> tuple[int, int, int]:
        """Returns an SM's limits on warps, blocks and shared bytes (0 if unknown), preferring the report's own."""
        warps, blocks, shared_kib = _ARCHITECTURES.get(self.arch, (0, 0, 0))
        resident, share = self.get(metrics.THEORETICAL_WARPS), self.fraction(metrics.THEORETICAL_OCCUPANCY)
        return (
            round(self.get(metrics.SM_WARPS) or warps or (resident / share if resident and share else 0)),
            round(self.get(metrics.SM_BLOCKS) or self.get(metrics.BLOCK_LIMITS["blocks"]) or blocks),
            # The driver gives the rest of the SM's shared memory to L1 for this launch.
            _unrounded(self.get(metrics.SHARED_CARVEOUT) or self.get(metrics.SM_SHARED) or shared_kib * 1024),
        )


def _unrounded(size_bytes: float) -> int:
    """Undoes ncu's rounding. It prints 32768 bytes as 32.77 Kbyte, and 2 bytes more would cost an allocation unit."""
    size, aligned = round(size_bytes), round(size_bytes / 128) * 128
    return aligned if size >= 1000 and size % 10 == 0 and abs(size - aligned) <= 5 else size


def launches(frame: pd.DataFrame) -> list[ProfiledLaunch]:
    return [
        ProfiledLaunch(
            rows["kernel"].iloc[0], rows["gpu"].iloc[0], dict(zip(rows["metric"], rows["value"], strict=True))
        )
        for _, rows in frame.groupby("launch")
    ]
