"""Estimates a launch's time from its machine code and its counted work. docs/timing.md explains the model."""

import heapq
import math
from dataclasses import dataclass, field

import numpy as np

from workbench.hardware.gpus import Gpu
from workbench.hardware.occupancy import SCHEDULERS

SUSTAINED_CLOCK = 0.81  # An H100 holds 798 of its 989 TFLOP/s in a long matmul: the power limit lowers the clock.
SUSTAINED_DRAM = 0.90  # And 3.0 of its 3.35 TB/s in a copy.
OLDER_MMA_RATE = 0.62  # From Hopper on, the warp-level mma instruction reaches about this share of the peak.
L2_BYTES_PER_CYCLE = 32  # Per SM, when all of them read. One alone gets twice that.
SHARED_BYTES_PER_CYCLE = 128  # 32 banks of 4 bytes.
MEMORY_LATENCY_CYCLES = 600
BARRIER_CYCLES = 25
LAUNCH_US = 2.0

# Each scheduler's lanes in a pipe. A warp's instruction holds the pipe until all its threads have passed.
_PIPE_LANES = {"alu": 16, "special": 4, "double": 2}
_PIPES = {"mask": "alu", "address": "alu", "alu": "alu", "special": "special", "double": "double", "fma": "fma"}


@dataclass(frozen=True)
class Section:
    """A loop's body, or the code outside all loops. Its figures are for one trip of one program."""

    trips: np.ndarray
    """For each program, in launch order."""
    instructions: dict[str, float]
    """Per warp, by the kinds in `workbench.profiling.machine_code`."""
    matrix_flops: float = 0.0
    matrix_bits: int = 16
    newest_mma: bool = True
    matrix_shared_bytes: float = 0.0
    """Operands that the tensor cores fetch from shared memory."""
    shared_bytes: float = 0.0
    copied_bytes: float = 0.0
    """What the warps' own asynchronous copies put into shared memory, the zeros of masked lanes included."""
    spill_bytes: float = 0.0
    load_bytes: float = 0.0
    store_bytes: float = 0.0
    prefetch_trips: int = 0
    """How far ahead of their use the loads are issued."""


@dataclass(frozen=True)
class Workload:
    programs: int
    warps: int
    blocks_per_sm: int
    dram_bytes: float
    """Each byte counts once here. Every further read of it costs L2 bandwidth, in its section."""
    sections: list[Section] = field(default_factory=list)
    wasted_bytes: float = 0.0
    """Parts of 32-byte sectors that are moved and not used."""


@dataclass(frozen=True)
class Estimate:
    time_us: float
    dram_us: float
    busy_us: float
    """The SMs' time if the programs could be spread over them evenly."""


def estimate(gpu: Gpu, work: Workload) -> Estimate:
    dram_us = work.dram_bytes / (gpu.bandwidth_gbps * SUSTAINED_DRAM) / 1e3
    if not work.sections or not work.programs:
        return Estimate(LAUNCH_US + dram_us, dram_us, 0.0)
    resident = min(work.blocks_per_sm, math.ceil(work.programs / gpu.sms))
    cycles = sum(section.trips * _cycles_per_trip(gpu, work, section, resident) for section in work.sections)
    durations_us = np.asarray(cycles) / (gpu.clock_mhz * SUSTAINED_CLOCK)
    slots = gpu.sms * resident
    busy_us = float(durations_us.mean()) * work.programs / slots
    # Very large grids are counted on a sample of their programs, and have no tail to speak of.
    finish_us = _finish_time(durations_us, slots) if len(durations_us) == work.programs else busy_us
    return Estimate(LAUNCH_US + max(finish_us, dram_us), dram_us, busy_us)


def _finish_time(durations: np.ndarray, slots: int) -> float:
    """Each program, in launch order, takes the first place that comes free."""
    if durations.min() == durations.max():
        return float(durations[0]) * math.ceil(len(durations) / slots)
    ends = sorted(durations[:slots].tolist())
    for duration in durations[slots:].tolist():
        heapq.heapreplace(ends, ends[0] + duration)
    return max(ends)


def _cycles_per_trip(gpu: Gpu, work: Workload, section: Section, resident: int) -> float:
    """The time in which each of an SM's resident programs makes one trip."""
    warps = resident * work.warps
    matrix_rate = gpu.matrix_tflops(section.matrix_bits) * 1e6 / gpu.clock_mhz / gpu.sms
    matrix_rate *= 1.0 if section.newest_mma or gpu.arch < 90 else OLDER_MMA_RATE
    matrix = resident * max(section.matrix_flops / matrix_rate, section.matrix_shared_bytes / SHARED_BYTES_PER_CYCLE)

    pipes = dict.fromkeys(_PIPES.values(), 0.0)
    for kind, count in section.instructions.items():
        if pipe := _PIPES.get(kind):
            pipes[pipe] += count * gpu.warp_size / _PIPE_LANES.get(pipe, gpu.fp32_lanes / SCHEDULERS)
    queue = math.ceil(warps / SCHEDULERS)
    issue = queue * max(sum(section.instructions.values()), *pipes.values())
    vector = max(issue, resident * (section.shared_bytes + section.spill_bytes) / SHARED_BYTES_PER_CYCLE)

    l2_rate = L2_BYTES_PER_CYCLE * min(2.0, max(1.0, gpu.sms / work.programs))
    l2 = resident * (section.load_bytes + section.store_bytes + section.spill_bytes / 2) / l2_rate
    latency = MEMORY_LATENCY_CYCLES if section.load_bytes else 0.0
    waiting = section.instructions.get("barrier", 0.0) * BARRIER_CYCLES + (0.0 if section.prefetch_trips else latency)
    # Warps that run freely overlap one's matrix work with another's vector work. Those of one program meet at every
    # barrier, which undoes part of that: the time is taken midway between free warps and programs that move as one.
    free, as_one = (_round_trip([matrix / n, vector / n], waiting, n) for n in (queue, min(resident, queue)))
    in_turn = (free + as_one) / 2 if section.instructions.get("barrier") else free
    return max(in_turn, l2, latency / max(section.prefetch_trips, 1))


def _round_trip(demands: list[float], waiting: float, warps: int) -> float:
    """Mean value analysis: a warp uses the units one after another, and queues behind the scheduler's other warps."""
    queued, total = [0.0] * len(demands), 0.0
    for count in range(1, warps + 1):
        times = [demand * (1 + ahead) for demand, ahead in zip(demands, queued, strict=True)]
        total = waiting + sum(times)
        queued = [count * time / total if total else 0.0 for time in times]
    return total
