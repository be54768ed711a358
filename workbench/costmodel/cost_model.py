"""Estimates a launch's time from its machine code and its counted work. docs/timing.md explains the model."""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from workbench.costmodel import library
from workbench.costmodel.library import LibraryCall
from workbench.hardware.gpus import Gpu
from workbench.hardware.occupancy import SCHEDULERS

VERSION = "4"
"""The cost model's version. Estimates compare only within one, so change it if any estimate moves."""

SUSTAINED_CLOCK = 0.81  # The most of its tensor peak that an H100 is recorded to hold: 798 of 989 TFLOP/s.
THROTTLE = 0.28  # At the power limit the clock drops: each second at the tensor peak costs this much of a second more.
SUSTAINED_DRAM = 0.90  # An H100 holds 3.0 of its 3.35 TB/s in a copy, where the bus turns around most often.
READ_DRAM = 0.965  # It holds 3.24 TB/s when it only reads.
OLDER_MMA_RATE = 0.77  # From Hopper on, the warp-level mma instruction reaches this share of the rate of wgmma.
SERIALISED_RATE = 0.75  # A wgmma of 128 cycles that is waited for alone adds its latency of over 40 cycles.
WGMMA_OVERLAP = 0.45  # Of what a warp issues while its wgmma runs, this part is hidden. They share the register ports.
MMA_OVERLAP = 0.33  # ptxas puts about this part of a warp's other work between its warp-level mma instructions.
L2_BYTES_PER_CYCLE = 41  # L2 bandwidth per SM when all SMs read.
SM_BYTES_PER_CYCLE = 64  # The width of one SM's port to L2, at which a single tile arrives.
L2_SHARE = 0.5  # Each half of L2 keeps its own copy of what its SMs read.
SHARED_BYTES_PER_CYCLE = 128  # Shared memory and L1 have 32 banks of 4 bytes.
MEMORY_LATENCY_CYCLES = 1400  # A trip waits for its slowest sector, under load: over twice DRAM's idle latency.
DEPENDENCY_CYCLES = 1.8  # A result takes 4 or more cycles, of which the compiler fills about half.
BARRIER_CYCLES = 25  # The delay from the last warp's arrival at a barrier until all warps continue.
LOCKSTEP = 0.2  # How far barriers move a program's warps from running freely to running in step.
L1_BYTES = 32 * 2**10  # The L1 capacity that is left when shared memory takes its maximum.
SPILL_MISS_CYCLES = 100  # A spill that misses L1 waits over 200 cycles for L2; half of spill instructions are loads.
LAUNCH_US = 2.0  # What each launch adds, for its start and its drain.
# Two limits combine as a p-norm, since queues form as both are neared. These are the p.
DRAM_CONTENTION, L2_CONTENTION = 4, 8
JITTER = 1.5  # For a load's latency against the work that hides it, for each buffer, as more of them even it out.


class _Board(NamedTuple):
    throttle: float = THROTTLE
    dram: float = 1.0
    """A factor on the sustained shares of DRAM's bandwidth."""
    power: float = 1.0
    """A factor on the rates of the libraries, for a board whose power limit lowers its clock."""


_BOARDS = {"a100": _Board(throttle=0.05, dram=0.92), "h100-pcie": _Board(throttle=0.5, power=0.8)}
"""Where recorded times show a GPU to differ from an H100."""

# Lanes per scheduler in each pipe. A warp's instruction holds the pipe until all its threads have passed.
_PIPE_LANES = {"alu": 16, "special": 4, "double": 2}
_PIPES = {"mask": "alu", "address": "alu", "alu": "alu", "special": "special", "double": "double", "fma": "fma"}


# The field of a Section that counts the `amount` of each kind of LineWork.
_AMOUNTS = {"matrix": "matrix_shared_bytes", "shared": "shared_bytes", "async_load": "copied_bytes"}
_AMOUNTS |= {"spill": "spill_bytes", "load": "load_bytes", "store": "store_bytes", "waste": "store_bytes"}
_AMOUNTS |= {"product": "matrix_flops"}
_SUMMED = {"trips", "instructions", "by_line", *_AMOUNTS.values()}


class LineWork(NamedTuple):
    """What one source line adds to one trip of a Section."""

    line: int
    kind: str
    """A kind of instruction, or else `load`, `store` or `waste` for traffic, or `product` for tensor-core FLOPs."""
    name: str = ""
    instructions: float = 0.0
    amount: float = 0.0
    """The bytes that are moved, or a product's FLOPs."""


@dataclass(frozen=True)
class Section:
    """A loop's body, or the code outside all loops. Its figures are for one trip of one program."""

    trips: np.ndarray
    """The number of times that each program runs this section, in launch order."""
    instructions: dict[str, float]
    """Instruction counts per warp, by the kinds in `workbench.costmodel.machine_code`."""
    matrix_flops: float = 0.0
    matrix_bits: int = 16
    newest_mma: bool = True
    matrix_shared_bytes: float = 0.0
    """Bytes of operands that the tensor cores fetch from shared memory."""
    shared_bytes: float = 0.0
    copied_bytes: float = 0.0
    """Bytes that the warps' own asynchronous copies put into shared memory, including the zeros of masked lanes."""
    spill_bytes: float = 0.0
    load_bytes: float = 0.0
    store_bytes: float = 0.0
    prefetch_trips: int = 0
    """The number of trips by which loads are issued ahead of their use."""
    chained_loads: int = 1
    """The number of loads in a row of which each gives the next its address."""
    products: int = 1
    """The number of consecutive matrix products in a trip. While one runs, the others' operands are fetched."""
    by_line: tuple[LineWork, ...] = ()
    """The same work by source line, from which `of` adds up the figures above."""
    overlapped: float = 0.0
    """The share of the other instructions that a warp issues while one of its own products is running."""
    refills_early: bool = False
    """Whether the next loads start while a product is still running, so that they have a whole trip more."""
    is_serialised: bool = False
    """Whether ptxas waits after each wgmma."""
    partition: int = 0
    """Sections of different partitions run side by side. Those of partition 0 run before or after all the others."""
    warps: int = 0
    """The warps that run it, if not all the program's."""

    @classmethod
    def of(cls, trips: np.ndarray, by_line: Iterable[LineWork], **fields: Any) -> "Section":
        kept = tuple(each for each in by_line if each.instructions or each.amount)
        instructions: dict[str, float] = {}
        amounts: dict[str, Any] = dict.fromkeys(_AMOUNTS.values(), 0.0)
        for each in kept:
            if each.instructions:
                instructions[each.kind] = instructions.get(each.kind, 0.0) + each.instructions
            if each.kind in _AMOUNTS:
                amounts[_AMOUNTS[each.kind]] += each.amount
        return cls(trips, instructions, by_line=kept, **amounts | fields)

    def without(self, is_removed: Callable[[LineWork], bool]) -> "Section":
        fields = {name: value for name, value in vars(self).items() if name not in _SUMMED}
        return self.of(self.trips, (each for each in self.by_line if not is_removed(each)), **fields)


class Traffic(NamedTuple):
    """What one access moves in a whole launch."""

    line: int
    buffer: Hashable
    is_load: bool
    moved_bytes: float
    section: Hashable


class Revisit(NamedTuple):
    moved_bytes: float
    held_bytes: float
    """What must stay in L2, for each running program, for those bytes not to come from DRAM."""


@dataclass(frozen=True)
class Workload:
    programs: int
    warps: int
    blocks_per_sm: int
    dram_bytes: float
    """DRAM traffic, counting each byte once. Every further read of a byte costs L2 bandwidth in its section."""
    sections: list[Section] = field(default_factory=list)
    wasted_bytes: float = 0.0
    """Bytes of 32-byte sectors that are moved but not used."""
    library: LibraryCall | None = None
    """For a call to cuBLAS or cuDNN, which has no sections."""
    written_bytes: float = 0.0
    """The part of `dram_bytes` that is written."""
    revisits: tuple[Revisit, ...] = ()
    dram_by_line: dict[int, float] = field(default_factory=dict)
    features: dict[str, set[int]] = field(default_factory=dict)
    """The source lines that have each `Feature` of `workbench.costmodel.features`. Only the findings use them."""
    stack_bytes: int = 0
    """The local memory of one program."""

    def moving(self, accesses: list[Traffic], size_of: Callable[[Any], float], stack_bytes: int) -> "Workload":
        """Returns the workload with the DRAM traffic of these accesses. A buffer is read and written once at most."""
        passes = defaultdict[tuple, dict[Hashable, float]](lambda: defaultdict(float))
        for each in accesses:
            passes[each.buffer, each.is_load][each.section] += each.moved_bytes
        totals = {key: sum(found.values()) for key, found in passes.items()}
        once = {key: min(total, size_of(key[0])) for key, total in totals.items()}
        by_line = defaultdict[int, float](float)
        for each in accesses:
            key = each.buffer, each.is_load
            by_line[each.line] += each.moved_bytes and each.moved_bytes * once[key] / totals[key]
        # Loops that each go once through a buffer find it in L2 only if their programs' parts of it fit there together.
        revisits = [
            Revisit(sum(min(each, once[key]) for each in found.values()) - once[key], once[key] / max(self.programs, 1))
            for key, found in passes.items()
            if key[1] and len(found) > 1 and max(found.values()) < 1.5 * once[key]
        ]
        return replace(
            self,
            dram_bytes=sum(once.values()),
            written_bytes=sum(size for (_, is_load), size in once.items() if not is_load),
            revisits=tuple(revisits),
            dram_by_line=dict(by_line),
            stack_bytes=stack_bytes,
        )


@dataclass(frozen=True)
class Estimate:
    time_us: float
    dram_us: float
    even_us: float
    """The time if the programs could be spread evenly over the SMs."""


def estimate(gpu: Gpu, work: Workload) -> Estimate:
    if not work.sections or not work.programs:
        dram_us = _dram_us(gpu, work.dram_bytes, work.written_bytes)
        time_us = LAUNCH_US + (
            library.time_us(gpu, work.library, dram_us, _board(gpu).power) if work.library else dram_us
        )
        return Estimate(time_us, dram_us, time_us)
    resident = min(work.blocks_per_sm, math.ceil(work.programs / gpu.sms))
    slots = gpu.sms * resident

    def missed(held_bytes: float) -> float:
        return max(0.0, 1 - L2_SHARE * gpu.l2_bytes / max(held_bytes * min(slots, work.programs), 1))

    spilled = missed(work.stack_bytes) * _in_all(work, lambda section: section.spill_bytes)
    again = sum(missed(each.held_bytes) * each.moved_bytes for each in work.revisits)
    dram_us = _dram_us(gpu, work.dram_bytes + again + spilled, work.written_bytes + spilled / 2)
    partitions = defaultdict[int, list[Section]](list)
    for section in work.sections:
        partitions[section.partition].append(section)
    cycles = sum(section.trips * _cycles_per_trip(gpu, work, section, resident) for section in partitions.pop(0, []))
    cycles += _side_by_side(gpu, work, list(partitions.values()), resident) if partitions else 0
    durations_us = np.asarray(cycles) / gpu.clock_mhz
    busy_us = float(durations_us.mean()) * work.programs / slots
    # Very large grids are counted on a sample of their programs, and their tail effect is negligible.
    finish_us = _finish_time(durations_us, slots) if len(durations_us) == work.programs else busy_us
    peak_us = _in_all(work, lambda section: section.matrix_flops / gpu.matrix_tflops(section.matrix_bits)) / 1e6

    def whole(sm_us: float) -> float:
        return LAUNCH_US + _contended(sm_us + _board(gpu).throttle * peak_us, dram_us, DRAM_CONTENTION)

    return Estimate(whole(finish_us), dram_us, whole(busy_us))


def _board(gpu: Gpu) -> _Board:
    return _BOARDS.get(gpu.key, _Board())


def _contended(one: float, other: float, p: float) -> float:
    most = max(one, other)
    return most and most * (1 + (min(one, other) / most) ** p) ** (1 / p)


def _in_all(work: Workload, per_trip: Callable[[Section], float]) -> float:
    return work.programs * sum(float(section.trips.mean()) * per_trip(section) for section in work.sections)


def _dram_us(gpu: Gpu, moved_bytes: float, written_bytes: float) -> float:
    written = min(written_bytes / moved_bytes, 1.0) if moved_bytes else 0.0
    share = READ_DRAM - (READ_DRAM - SUSTAINED_DRAM) * 4 * written * (1 - written)
    return moved_bytes / (gpu.bandwidth_gbps * share * _board(gpu).dram) / 1e3


def _finish_time(durations: np.ndarray, slots: int) -> float:
    """Returns when the last program ends, if each program, in launch order, takes the first slot that comes free."""
    if durations.min() == durations.max():
        return float(durations[0]) * math.ceil(len(durations) / slots)
    ends = sorted(durations[:slots].tolist())
    for duration in durations[slots:].tolist():
        heapq.heapreplace(ends, ends[0] + duration)
    return max(ends)


def _side_by_side(gpu: Gpu, work: Workload, partitions: list[list[Section]], resident: int) -> np.ndarray:
    """Returns each program's cycles for partitions that run at once.

    The busiest ones compete for the SM as separate programs would, with no barrier to keep them in step. The others,
    such as a producer, keep pace with those unless their own loads hold them back.
    """
    busy = [sum(each.trips.mean() * sum(_demands(gpu, work, each, 1)) for each in one) for one in partitions]
    heavy = [one for one, cycles in zip(partitions, busy, strict=True) if cycles >= max(busy) / 2]
    light = [one for one, cycles in zip(partitions, busy, strict=True) if cycles < max(busy) / 2]
    totals = [
        sum(each.trips * _cycles_per_trip(gpu, work, each, resident * len(heavy)) for each in one) for one in heavy
    ]
    slowest = np.max(totals, axis=0)
    for one in light:
        loaded = sum(each.trips.mean() * each.load_bytes for each in one)
        paces = [slowest.mean() * each.load_bytes / loaded if loaded else 0.0 for each in one]
        products = max(each.products for other in heavy for each in other)
        paced = zip((replace(each, products=products) for each in one), paces, strict=True)
        trips = (_cycles_per_trip(gpu, work, each, resident, pace) for each, pace in paced)
        totals.append(sum(each.trips * cycles for each, cycles in zip(one, trips, strict=True)))
    return (
        np.max(totals, axis=0) + MEMORY_LATENCY_CYCLES
    )  # The consumers have nothing to do until the first tile lands.


def _demands(gpu: Gpu, work: Workload, section: Section, resident: int) -> tuple[float, float]:
    """Returns the cycles for which one trip of every resident program holds the tensor cores, and the other units."""
    queue = math.ceil(resident * (section.warps or work.warps) / SCHEDULERS)
    vector = max(queue * _issue_cycles(gpu, section), resident * _moved_bytes(section) / SHARED_BYTES_PER_CYCLE)
    return resident * _matrix_cycles(gpu, section), vector


def _moved_bytes(section: Section) -> float:
    return section.shared_bytes + section.copied_bytes + section.spill_bytes


def _cycles_per_trip(gpu: Gpu, work: Workload, section: Section, resident: int, pace: float = 0.0) -> float:
    """Returns the cycles in which all of an SM's resident programs make one trip through the section.

    `pace` is the time that another partition takes over what one trip loads.
    """
    queue = math.ceil(resident * (section.warps or work.warps) / SCHEDULERS)
    moved_bytes, (matrix, vector) = _moved_bytes(section), _demands(gpu, work, section, resident)
    stalls = _stall_cycles(section, resident)
    # A warp's other work is hidden while its own product runs, for as long as that product lasts.
    hidden = min(
        section.overlapped * WGMMA_OVERLAP if section.newest_mma else MMA_OVERLAP,
        matrix / section.products / max(vector + stalls * queue, 1.0),
    )
    stalls *= 1 - hidden

    def trip(waiting: float) -> float:
        # Independent warps overlap one's matrix work with another's vector work. Barriers keep a program's warps in
        # step, which undoes part of that, so the time is between independent warps and lockstep programs.
        demands = (matrix, vector * (1 - hidden))
        free, as_one = (_round_trip([each / n for each in demands], waiting, n) for n in (queue, min(resident, queue)))
        return max(free + LOCKSTEP * (as_one - free) if section.instructions.get("barrier") else free, vector)

    # One buffer is filled while the others are consumed. The latency that this leaves is spread over `buffers` trips.
    buffers, in_use = max(section.prefetch_trips, 1), 1 / section.products if section.prefetch_trips else 1
    waits = section.load_bytes or (section.instructions.get("async_load") and section.trips.max() <= 1)
    # An index is small, and mostly comes from L2, in half the time.
    latency = MEMORY_LATENCY_CYCLES * (1 if section.prefetch_trips else (1 + section.chained_loads) / 2)
    fetch = latency + in_use * section.load_bytes / SM_BYTES_PER_CYCLE if waits else 0.0
    hiding = (buffers - (0 if section.refills_early and section.prefetch_trips else in_use)) * max(trip(stalls), pace)
    exposed = (_contended(fetch, hiding, JITTER * buffers) - hiding) / buffers
    l2_rate = min(SM_BYTES_PER_CYCLE, L2_BYTES_PER_CYCLE * max(1.0, gpu.sms / work.programs))
    l2_cycles = resident * (section.load_bytes + section.store_bytes + section.spill_bytes / 2) / l2_rate
    return max(
        _contended(max(trip(stalls + exposed), pace + exposed), l2_cycles, L2_CONTENTION),
        resident * (moved_bytes + section.matrix_shared_bytes) / SHARED_BYTES_PER_CYCLE,
    )


def _matrix_cycles(gpu: Gpu, section: Section) -> float:
    rate = gpu.matrix_tflops(section.matrix_bits) * 1e6 / gpu.clock_mhz / gpu.sms
    rate *= 1.0 if section.newest_mma or gpu.arch < 90 else OLDER_MMA_RATE
    rate *= SERIALISED_RATE if section.is_serialised else 1.0
    return max(section.matrix_flops / rate, section.matrix_shared_bytes / SHARED_BYTES_PER_CYCLE)


def _issue_cycles(gpu: Gpu, section: Section) -> float:
    """Returns the cycles for which one warp occupies its scheduler, or the scheduler's busiest pipe."""
    pipes = dict.fromkeys(_PIPES.values(), 0.0)
    for kind, count in section.instructions.items():
        if pipe := _PIPES.get(kind):
            pipes[pipe] += count * gpu.warp_size / _PIPE_LANES.get(pipe, gpu.fp32_lanes / SCHEDULERS)
    return max(sum(section.instructions.values()), *pipes.values())


def _stall_cycles(section: Section, resident: int) -> float:
    """Returns the cycles that one warp stalls on dependencies, barriers and spills, while other warps can work."""
    counts = section.instructions
    spilled_bytes = resident * section.spill_bytes / 2  # Each spilled byte is counted twice: written and read.
    missed = max(0.0, 1 - L1_BYTES / spilled_bytes) if spilled_bytes else 0.0
    return (
        sum(counts.values()) * DEPENDENCY_CYCLES
        + counts.get("barrier", 0.0) * BARRIER_CYCLES
        + counts.get("spill", 0.0) * missed * SPILL_MISS_CYCLES
    )


def _round_trip(demands: list[float], waiting: float, warps: int) -> float:
    """Returns a trip's cycles by mean value analysis: a warp uses each unit in turn, queueing behind other warps."""
    queued, total = [0.0] * len(demands), 0.0
    for count in range(1, warps + 1):
        times = [demand * (1 + ahead) for demand, ahead in zip(demands, queued, strict=True)]
        total = waiting + sum(times)
        queued = [count * time / total if total else 0.0 for time in times]
    return total
