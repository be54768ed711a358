"""Diagnoses what limits a kernel, by asking the cost model how much faster it would be without each cost."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from workbench.costmodel import cost_model
from workbench.costmodel.cost_model import Section, Workload
from workbench.hardware.gpus import Gpu
from workbench.hardware.occupancy import occupancy
from workbench.records import Finding, KernelInfo, Work

WORTH_SAYING = 0.01
# The advice in the functions below is for Triton. These entries replace it where the fix in CUDA differs.
_CUDA_ADVICE = {
    "tensor_cores_unused": "Multiply tiles with mma.h, mma.sync or wgmma. Only a GPU can judge such a kernel.",
    "vector_math": "Fold constant factors together, use exp2f or __expf, and move divisions out of the loop.",
    "addressing": "Load 16 bytes per thread, compute offsets once, and advance pointers by a constant step.",
    "spills": "Keep fewer values alive per thread, and index local arrays only with constants, in unrolled loops.",
    "latency": "Keep more bytes in flight: 16-byte loads, several per thread, all issued before the first is used.",
    "uncoalesced": "Have neighbouring threads touch neighbouring addresses: a warp, not a thread, walks along a row.",
    "cache_traffic": "Keep what is read again in registers or shared memory.",
    "occupancy": "Fewer registers (__launch_bounds__) or less shared memory would fit another block.",
}


def diagnose(gpu: Gpu, needed: Work, launches: list[tuple[KernelInfo | None, Workload]]) -> list[Finding]:
    """Returns the findings for one call of a candidate. A launch whose kernel is None is one of PyTorch's own."""
    total_us = sum(cost_model.estimate(gpu, work).time_us for _, work in launches)
    found = list(_of_the_whole(gpu, needed, [work for _, work in launches], total_us))
    for kernel, work in launches:
        if kernel and work.sections:
            found += _of_a_kernel(gpu, kernel, work, total_us)
    if any(kernel and kernel.language == "cuda" for kernel, _ in launches):
        found = [each.model_copy(update={"advice": _CUDA_ADVICE.get(each.id, each.advice)}) for each in found]
    return [finding for finding in found if finding.share >= WORTH_SAYING]


def rank(per_shape: list[list[Finding]], weights: list[float]) -> list[Finding]:
    """Merges findings by id and ranks them by weighted mean share. Each keeps the message of its worst shape."""
    ranked = []
    for name in {finding.id for findings in per_shape for finding in findings}:
        each = [
            (f, weight) for findings, weight in zip(per_shape, weights, strict=True) for f in findings if f.id == name
        ]
        share = min(1.0, sum(finding.share * weight for finding, weight in each) / sum(weights))
        ranked.append(max(each, key=lambda pair: pair[0].share)[0].model_copy(update={"share": share}))
    shown = [finding for finding in ranked if finding.share > WORTH_SAYING / 2]  # The rest would read as 0%.
    return sorted(shown, key=lambda finding: (-finding.share, finding.id))


def _of_the_whole(gpu: Gpu, needed: Work, launches: list[Workload], total_us: float) -> Iterator[Finding]:
    flops = sum(s.matrix_flops * s.trips.mean() * work.programs for work in launches for s in work.sections)
    flops += sum(work.library_flops for work in launches)
    if needed.flops and flops > 1.1 * needed.flops:
        yield Finding(
            id="wasted_flops",
            message=f"The tensor cores do {flops / needed.flops:.2f} times the FLOPs that the problem needs.",
            advice="Skip the tiles that are wholly masked or padding, and use smaller tiles where the edge is ragged.",
            share=1 - needed.flops / flops,
        )
    matrix_us = needed.flops / gpu.matrix_tflops(needed.matrix_bits or 32) / 1e6
    if needed.matrix_bits and not flops and needed.flops / gpu.fp32_tflops > 1e3 * needed.bytes / gpu.bandwidth_gbps:
        yield Finding(
            id="tensor_cores_unused",
            message="The problem has matrix products, and the machine code has no tensor-core instruction.",
            advice="Use tl.dot on tiles of 16 or more on each side, with operands in the problem's own dtype.",
            share=1 - matrix_us / total_us,
        )
    dram_bytes = sum(work.dram_bytes for work in launches)
    dram_share = sum(cost_model.estimate(gpu, work).dram_us for work in launches) / total_us
    if dram_bytes > 1.1 * needed.bytes > 0:
        yield Finding(
            id="extra_traffic",
            message=f"The launches move {dram_bytes / needed.bytes:.2f} times the bytes that the problem needs.",
            advice="Fuse the launches, so that intermediate results stay on the chip.",
            share=dram_share * (1 - needed.bytes / dram_bytes),
        )
    elif dram_share > 0.8:
        yield Finding(
            id="memory_bound",
            message=f"Moving each byte once takes {dram_share:.0%} of the estimated time.",
            advice="Little is left: keep accesses 16 bytes wide, and try cache hints for data that is used once.",
            share=max(1 - dram_share, WORTH_SAYING),
        )
    if len(launches) > 1:
        yield Finding(
            id="launches",
            message=f"One call makes {len(launches)} launches, PyTorch's included.",
            advice="Fuse them, and allocate with torch.empty where a kernel writes every element.",
            share=(len(launches) - 1) * cost_model.LAUNCH_US / total_us,
        )


def _without(*kinds: str) -> Callable[[Section], Section]:
    return lambda s: replace(s, instructions={kind: n for kind, n in s.instructions.items() if kind not in kinds})


def _of_a_kernel(gpu: Gpu, kernel: KernelInfo, work: Workload, total_us: float) -> Iterator[Finding]:
    now = cost_model.estimate(gpu, work)
    hot = max(work.sections, key=lambda section: section.trips.sum() * sum(section.instructions.values()))

    def gain(better: Workload) -> float:
        return (now.time_us - cost_model.estimate(gpu, better).time_us) / total_us

    def gain_from(change: Callable[[Section], Section]) -> float:
        return gain(replace(work, sections=[change(section) for section in work.sections]))

    def in_hot_code(*kinds: str) -> str:
        count = sum(hot.instructions.get(kind, 0) for kind in kinds)
        return (
            f"{count:.0f} of the {sum(hot.instructions.values()):.0f} instructions in the hottest part of {kernel.name}"
        )

    yield Finding(
        id="vector_math",
        message=f"{in_hot_code('fma', 'special')} are floating-point arithmetic outside the tensor cores.",
        advice="Fold constant factors together, use exp2 with log2(e) folded in, and move divisions out of the loop.",
        share=gain_from(_without("fma", "special")),
    )
    yield Finding(
        id="masking",
        message=f"{in_hot_code('mask')} are comparisons and selects.",
        advice="Split the loop: whole tiles with no mask first, then the few tiles on an edge or a diagonal.",
        share=gain_from(_without("mask")),
    )
    yield Finding(
        id="addressing",
        message=f"{in_hot_code('address', 'async_load')} compute addresses or issue copies.",
        advice="Move tiles with tensor descriptors (TMA)."
        if gpu.arch >= 90 and "UTMALDG" not in kernel.instructions
        else "Compute offsets once, outside the loop, in int32, and advance them by a constant step.",
        share=gain_from(_without("address", "async_load")),
    )
    yield Finding(
        id="spills",
        message=f"{kernel.name} spills {kernel.spill_bytes} bytes per thread, with {kernel.registers} registers.",
        advice="Use smaller tiles or more warps, and keep fewer tiles alive at once.",
        share=gain_from(lambda section: replace(_without("spill")(section), spill_bytes=0.0)),
    )
    yield Finding(
        id="latency",
        message=f"{kernel.name} waits for loads that are issued just before their use.",
        advice="Raise num_stages, or load more per trip, so that loads overlap with the arithmetic.",
        share=gain_from(lambda section: replace(section, prefetch_trips=4) if section.trips.max() > 1 else section),
    )
    moved = sum((s.load_bytes + s.store_bytes) * s.trips.mean() * work.programs for s in work.sections)
    of_traffic = gain_from(lambda s: replace(s, load_bytes=min(s.load_bytes, 1), store_bytes=0.0))
    if work.wasted_bytes > 0.25 * moved:
        yield Finding(
            id="uncoalesced",
            message=f"{work.wasted_bytes / moved:.0%} of the bytes that {kernel.name} moves are unused parts of "
            "sectors.",
            advice="Make the last axis of each tile the one that is contiguous in memory.",
            share=of_traffic,
        )
    elif moved > 1.1 * work.dram_bytes:
        yield Finding(
            id="cache_traffic",
            message=f"{kernel.name} moves each byte through L2 {moved / max(work.dram_bytes, 1):.1f} times.",
            advice="Use larger tiles, or keep on the chip what is read again.",
            share=of_traffic,
        )
    if kernel.occupancy < 1:
        limit = kernel.occupancy_limit
        by_shared = occupancy(gpu, warps=kernel.warps, registers=1, shared_bytes=kernel.shared_bytes)
        if limit == "registers" and by_shared.blocks <= work.blocks_per_sm:
            limit = "both registers and shared memory"
        yield Finding(
            id="occupancy",
            message=f"An SM holds {work.blocks_per_sm} of {kernel.name}'s programs ({kernel.occupancy:.0%} of its "
            f"warps), limited by {limit}: {kernel.registers} registers, "
            f"{kernel.shared_bytes} bytes shared.",
            advice="Fewer stages or smaller tiles would fit another program, whose work fills this one's waits.",
            share=gain(replace(work, blocks_per_sm=work.blocks_per_sm + 1)),
        )
    yield Finding(
        id="tail",
        message=f"The {work.programs} programs of {kernel.name} do not keep all {gpu.sms} SMs busy to the end.",
        advice="Launch the longest programs first, or split the work into more and smaller programs.",
        share=(now.time_us - now.even_us) / total_us,
    )
