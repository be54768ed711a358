"""Diagnoses what limits one launch. Messages omit their subject: the caller puts the kernel's name in front.

A finding's share is a fraction of the launch's time. A bottleneck gets the time that its hardware unit is busy. Wasted
work gets its part of that unit's busy time. A cause of stalls gets its part of the time when the busiest unit is idle.
"""

import math
from collections.abc import Iterator

from workbench.hardware.gpus import SECTOR_BYTES
from workbench.profiling.ncu import metrics, roofline, stalls
from workbench.profiling.ncu.launch import WARP_SIZE, ProfiledLaunch
from workbench.records import Finding

SATURATED = 0.6
"""ncu's own threshold: a kernel is latency-bound if both compute and memory throughput are below this share of peak."""
LEAST_WASTE = 0.1
MATRIX_FLOPS_PER_BYTE = 8
"""Arithmetic intensity from which a kernel looks like a matmul. Elementwise kernels and reductions stay below it."""
_UNITS = {"SM": metrics.SM_BUSY, "DRAM": metrics.DRAM_BUSY, "L2": metrics.L2_BUSY, "L1/TEX": metrics.L1_BUSY}
_OCCUPANCY_ADVICE = {
    "registers": "Use fewer registers: smaller tiles per thread, or a cap (__launch_bounds__, maxnreg).",
    "shared memory": "Use less shared memory per block: smaller tiles or fewer stages.",
    "warps": "Choose a block size that divides the SM's warps, such as 128 or 256 threads.",
    "blocks": "Use larger blocks, of 128 threads or more.",
    "barriers": "Use fewer named barriers per block.",
}


def diagnose(launch: ProfiledLaunch) -> list[Finding]:
    """Returns the findings for one launch. The main bottleneck comes first, so that it wins a tie in the ranking."""
    waste = [*_uncoalesced(launch), *_bank_conflicts(launch)]
    causes = [*_spills(launch), *_tensor_cores_unused(launch), *_divergence(launch)]
    bound = list(_bound(launch, sum(finding.share for finding in waste), waste + causes))
    tail = [] if any(finding.id == "tail" for finding in bound) else _partial_wave(launch)
    return [*bound, *waste, *causes, *tail, *_occupancy(launch), *_stall(launch)]


def _memory_busy(launch: ProfiledLaunch) -> float | None:
    parts = [launch.fraction(name) for name in (metrics.DRAM_BUSY, metrics.L2_BUSY, metrics.L1_BUSY)]
    whole = launch.fraction(metrics.MEMORY_BUSY)
    return whole if whole is not None else max((part for part in parts if part is not None), default=None)


def _idle(launch: ProfiledLaunch) -> float:
    return max(0.0, 1 - max(launch.fraction(metrics.SM_BUSY) or 0, _memory_busy(launch) or 0))


def _at_most(busy: float | None) -> float:
    """Returns an upper bound on a unit's utilization: its value capped at 1, or 1 if it is unknown."""
    return 1.0 if busy is None else min(busy, 1.0)


def _load(launch: ProfiledLaunch) -> str:
    known = {unit: launch.fraction(name) for unit, name in _UNITS.items()} | {"tensor pipe": launch.tensor_busy or None}
    return ", ".join(f"{unit} {busy:.0%}" for unit, busy in known.items() if busy is not None)


def _residency(launch: ProfiledLaunch) -> str:
    achieved = launch.fraction(metrics.ACHIEVED_OCCUPANCY)
    return "" if achieved is None else f" Achieved occupancy is {achieved:.0%}."


def _bound(launch: ProfiledLaunch, wasted: float, causes: list[Finding]) -> Iterator[Finding]:
    compute, memory = launch.fraction(metrics.SM_BUSY), _memory_busy(launch)
    busiest = 1 - _idle(launch)
    if busiest < SATURATED:
        if compute is not None and memory is not None:
            yield _waiting(launch)
        return
    # Loads and stores are instructions too, so a saturated L1 shows as the same figure for the SM.
    if memory is not None and memory >= busiest - 0.01:
        name, where, advice = _memory_level(launch, memory)
        share = max(busiest - wasted, 0.0)
    elif (launch.tensor_busy or 0) >= 0.8 * busiest:
        name, where, share = "compute_bound", "compute-bound on the tensor pipe", busiest
        advice = "Skip masked or padded tiles, or use a narrower dtype; otherwise little is left."
    else:
        name, where, share = "compute_bound", "compute-bound", busiest
        advice = "Do fewer instructions per result: fold constants, hoist index arithmetic, and avoid divisions."
    message = f"is {where}: {_load(launch)} of peak."
    cause = max(causes, key=lambda finding: finding.share, default=None)
    if cause and cause.share > busiest / 2:
        message, advice = f"{message} Most of that has one cause: see {cause.id}.", cause.advice
    yield Finding(id=name, message=message, advice=advice, share=share)


def _memory_level(launch: ProfiledLaunch, memory: float) -> tuple[str, str, str]:
    dram, l1, l2 = (launch.fraction(name) for name in (metrics.DRAM_BUSY, metrics.L1_BUSY, metrics.L2_BUSY))
    if dram is None or dram >= 0.85 * memory:
        advice = "Move fewer bytes: read each value once, fuse with the neighbouring kernels, or use a narrower dtype."
        return (
            "memory_bound",
            f"memory-bound ({memory:.0%} of the memory system's peak)" if dram is None else "memory-bound",
            advice,
        )
    if l1 is not None and l1 >= (l2 or 0):
        advice = "Load less per result: compute a tile of results per thread from registers, with 16-byte loads."
        return "cache_traffic", "memory-bound on the L1 cache and its load/store path, not on DRAM", advice
    advice = "Use larger tiles, or keep in shared memory what is read again."
    return "cache_traffic", f"memory-bound on {'the caches' if l2 is None else 'the L2 cache'}, not on DRAM", advice


def _waiting(launch: ProfiledLaunch) -> Finding:
    waves = launch.get(metrics.WAVES)
    if waves is not None and waves < 1:
        return _small_grid(launch, waves, _idle(launch))
    message = f"is latency-bound, with neither compute nor memory saturated: {_load(launch)} of peak."
    advice = "Keep more loads in flight per thread, and fuse a kernel of a few microseconds with its neighbours."
    if stall := top_stall(launch):
        reason, part = stall
        message += f" Its warps spend {part:.0%} of their cycles waiting for {stalls.REASONS[reason].waiting_for}."
        advice = stalls.REASONS[reason].advice
    return Finding(id="latency", message=message + _residency(launch), advice=advice, share=_idle(launch))


def _small_grid(launch: ProfiledLaunch, waves: float, share: float) -> Finding:
    blocks, sms = launch.get(metrics.GRID_SIZE), launch.get(metrics.SMS)
    grid = f" ({blocks:.0f} blocks on {sms:.0f} SMs)" if blocks and sms else ""
    load = f", with {_load(launch)} of peak" if _load(launch) else ""
    return Finding(
        id="tail",
        message=f"has a grid too small to fill the GPU: {round(waves, 2):g} waves{grid}{load}.{_residency(launch)}",
        advice="Launch more and smaller blocks: smaller tiles, a split of the reduction axis, or a larger batch.",
        share=share,
    )


def _partial_wave(launch: ProfiledLaunch) -> Iterator[Finding]:
    waves, blocks, sms = (launch.get(name) for name in (metrics.WAVES, metrics.GRID_SIZE, metrics.SMS))
    if waves and waves > 1:
        yield Finding(
            id="tail",
            message=f"runs {waves:.2f} waves of blocks, so the last one fills {waves % 1:.0%} of the GPU.",
            advice="Size the tiles so that the grid is a whole number of waves, or use more and smaller blocks.",
            share=min(1 - waves / math.ceil(waves), _idle(launch)),
        )
    elif waves and blocks and sms and blocks < sms:
        yield _small_grid(launch, waves, min(1 - blocks / sms, _idle(launch)))


def sector_use(launch: ProfiledLaunch) -> float | None:
    """Returns the fraction of global-memory sectors that would still be moved if every access were coalesced."""
    sectors, ideal = launch.get(metrics.SECTORS), launch.get(metrics.IDEAL_SECTORS)
    if sectors and ideal is not None:
        return ideal / sectors
    # A ratio of 0 means that there was no access of that kind.
    kinds = [
        (used / SECTOR_BYTES, launch.get(count) or 1)
        for ratio, count in (
            (metrics.LOAD_BYTES_PER_SECTOR, metrics.LOAD_SECTORS),
            (metrics.STORE_BYTES_PER_SECTOR, metrics.STORE_SECTORS),
        )
        if (used := launch.get(ratio))
    ]
    if kinds:
        return sum(use * count for use, count in kinds) / sum(count for _, count in kinds)
    # The width of the loads is unknown here, but even 16 bytes per thread need only 16 sectors.
    sectors, requests = launch.get(metrics.LOAD_SECTORS), launch.get(metrics.LOAD_REQUESTS)
    return 16 * requests / sectors if sectors and requests and sectors > 16 * requests else None


def _uncoalesced(launch: ProfiledLaunch) -> Iterator[Finding]:
    use, memory = sector_use(launch), _memory_busy(launch)
    if use is not None and 1 - use >= LEAST_WASTE:
        bound = (
            f" It is memory-bound: {_load(launch)} of peak."
            if (memory or 0) >= max(SATURATED, 1 - _idle(launch))
            else ""
        )
        yield Finding(
            id="uncoalesced",
            message=f"has uncoalesced global accesses, which use {use * SECTOR_BYTES:.3g} of the {SECTOR_BYTES} bytes "
            f"in each sector that they move.{bound}",
            advice="Have neighbouring threads touch neighbouring addresses, or transpose in shared memory.",
            share=(1 - use) * _at_most(memory),
        )


def conflict_share(launch: ProfiledLaunch) -> float | None:
    """Returns the fraction of shared-memory wavefronts that are replays caused by bank conflicts."""
    wavefronts, ideal = launch.get(metrics.WAVEFRONTS), launch.get(metrics.IDEAL_WAVEFRONTS)
    if wavefronts is not None and ideal is not None:
        return 1 - ideal / wavefronts if wavefronts else 0.0
    # The hardware counter is only a fallback, because it also counts waits for other clients of the same memory.
    wavefronts, conflicts = launch.get(metrics.BANK_WAVEFRONTS), launch.get(metrics.BANK_CONFLICTS)
    return min(conflicts / wavefronts, 1.0) if wavefronts and conflicts is not None else None


def _bank_conflicts(launch: ProfiledLaunch) -> Iterator[Finding]:
    replays = conflict_share(launch)
    if replays is not None and replays >= LEAST_WASTE:
        # Global accesses pass through L1 as well, at up to four sectors a wavefront.
        shared = launch.get(metrics.WAVEFRONTS) or launch.values[metrics.BANK_WAVEFRONTS]
        part = shared / (shared + (launch.get(metrics.SECTORS) or 0) / 4)
        yield Finding(
            id="bank_conflicts",
            message=f"has bank conflicts: {replays:.0%} of its shared-memory wavefronts are replays.",
            advice="Pad the rows of shared tiles, or swizzle their columns, so that a warp hits 32 different banks.",
            share=replays * part * _at_most(launch.fraction(metrics.L1_BUSY)),
        )


def _spills(launch: ProfiledLaunch) -> Iterator[Finding]:
    local = launch.total(metrics.LOCAL_LOAD_SECTORS, metrics.LOCAL_STORE_SECTORS)
    others = launch.get(metrics.SECTORS) or launch.total(metrics.LOAD_SECTORS, metrics.STORE_SECTORS)
    requests, instructions = launch.get(metrics.SPILL_REQUESTS), launch.get(metrics.INSTRUCTIONS)
    if local and others is not None:
        part = local / (local + others)
        evidence = f"spills and local arrays are {part:.0%} of the sectors that it loads and stores"
    elif requests and instructions:
        part = min(requests / instructions, 1.0)
        evidence = f"{part:.0%} of its instructions are spills"
    else:
        return
    registers = launch.get(metrics.REGISTERS)
    yield Finding(
        id="spills",
        message=f"uses local memory: {evidence}"
        + (f", at {registers:.0f} registers per thread." if registers else "."),
        advice="Keep fewer values alive (smaller tiles per thread), lift any cap on registers, and index local arrays "
        "only by constants.",
        share=part * _at_most(_memory_busy(launch)),
    )


def _tensor_cores_unused(launch: ProfiledLaunch) -> Iterator[Finding]:
    point = roofline.place(launch)
    if launch.tensor_busy != 0 or point.ceiling not in ("fp32", "fp16"):
        return
    flops, fused = roofline.scalar_flops(launch, point.ceiling) or (0, 0)
    if fused > 0.9 * flops and (point.flops_per_byte or 0) >= MATRIX_FLOPS_PER_BYTE:
        peak = point.peak_tflops or point.sheet_tflops
        yield Finding(
            id="tensor_cores_unused",
            message=f"leaves the tensor cores idle, and does {fused / 1e12:.3g} TFLOP/s of {point.ceiling} "
            f"multiply-adds at {point.flops_per_byte:.0f} FLOPs per byte, as a matrix product would.",
            advice="If it is one, use tl.dot or mma on fp16 or bf16 tiles, or TF32 where that precision is allowed.",
            share=_at_most(fused / 1e12 / peak if peak else launch.fraction(metrics.SM_BUSY)),
        )


def _divergence(launch: ProfiledLaunch) -> Iterator[Finding]:
    threads = launch.get(metrics.ACTIVE_THREADS)
    if threads and 1 - threads / WARP_SIZE >= LEAST_WASTE:
        yield Finding(
            id="divergence",
            message=f"runs divergent or partly filled warps: {threads:.1f} of {WARP_SIZE} threads are active.",
            advice="Branch on values that a whole warp shares, and make the block's size a multiple of 32.",
            share=(1 - threads / WARP_SIZE) * _at_most(launch.fraction(metrics.SM_BUSY)),
        )


def _occupancy(launch: ProfiledLaunch) -> Iterator[Finding]:
    fits = launch.occupancy()
    if fits is None or fits.fraction >= 1:
        return
    resources = {"threads": launch.get(metrics.BLOCK_SIZE), "registers each": launch.get(metrics.REGISTERS)}
    resources["bytes shared"] = launch.shared_bytes
    used = ", ".join(f"{amount:.0f} {name}" for name, amount in resources.items() if amount is not None)
    yield Finding(
        id="occupancy",
        message=f"has a theoretical occupancy of {fits.fraction:.0%}, limited by {fits.limit}: an SM holds "
        f"{fits.blocks} of its blocks ({used}).{_residency(launch)}",
        advice=_OCCUPANCY_ADVICE[fits.limit],
        # Higher occupancy is of little use to a grid of less than one wave.
        share=(1 - fits.fraction) * _idle(launch) * _at_most(launch.get(metrics.WAVES)),
    )


def top_stall(launch: ProfiledLaunch) -> tuple[str, float] | None:
    """Returns the top stall reason, and its fraction of the cycles between two instructions of a warp."""
    cycles = {reason: launch.get(stalls.metric(reason)) or 0 for reason in stalls.REASONS}
    reason, total = max(cycles, key=lambda name: cycles[name]), launch.get(metrics.CYCLES_PER_ISSUE)
    return (reason, min(cycles[reason] / total, 1.0)) if cycles[reason] and total else None


def _stall(launch: ProfiledLaunch) -> Iterator[Finding]:
    if stall := top_stall(launch):
        reason, part = stall
        yield Finding(
            id="stall",
            message=f"stalls most on {reason}: its warps spend {part:.0%} of their cycles waiting for "
            f"{stalls.REASONS[reason].waiting_for}.",
            advice=stalls.REASONS[reason].advice,
            share=part * _idle(launch),
        )
