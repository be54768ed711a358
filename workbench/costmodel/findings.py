"""Diagnoses what limits a call, by asking the cost model how much faster it would be without each cost."""

import math
from collections.abc import Iterator, Sequence

from workbench.costmodel import cost_model, whole_call
from workbench.costmodel.kernel_findings import InspectedLaunch, KernelDiagnosis, finding
from workbench.hardware.gpus import Gpu
from workbench.records import Finding, Work

WORTH_SAYING = 0.01


def diagnose(gpu: Gpu, needed: Work, launches: Sequence[InspectedLaunch]) -> list[Finding]:
    """Returns the findings for one call of a candidate."""
    total_us = whole_call.estimate(gpu, [each.work for each in launches]).time_us
    found = list(_of_the_whole(gpu, needed, launches, total_us))
    for each in launches:
        if each.kernel and each.work.sections:
            found += KernelDiagnosis(gpu, each, total_us).findings()
    return [each for each in found if each.share >= WORTH_SAYING]


def rank(per_shape: list[list[Finding]], weights: list[float]) -> list[Finding]:
    """Merges findings by id and ranks them by weighted mean share. Each keeps the message of its worst shape."""
    ranked = []
    for name in {f.id for findings in per_shape for f in findings}:
        each = [
            (f, weight) for findings, weight in zip(per_shape, weights, strict=True) for f in findings if f.id == name
        ]
        share = min(1.0, sum(f.share * weight for f, weight in each) / sum(weights))
        ranked.append(max(each, key=lambda pair: pair[0].share)[0].model_copy(update={"share": share}))
    shown = [f for f in ranked if f.share > WORTH_SAYING / 2]  # The rest would read as 0%.
    return sorted(shown, key=lambda f: (-f.share, f.id))


def unexplained(found: Sequence[Finding], roofline_share: float) -> float | None:
    """Returns the part of the distance to the roofline that is left if each finding saves its share of what remains."""
    if not 0 < roofline_share < 1:
        return None
    left = math.prod(1 - min(each.share, 1) for each in found if not each.id.endswith("_bound"))  # Those are no causes.
    return round(max(0.0, left - roofline_share) / (1 - roofline_share), 3)


def _of_the_whole(gpu: Gpu, needed: Work, launches: Sequence[InspectedLaunch], total_us: float) -> Iterator[Finding]:
    works = [each.work for each in launches]
    longest = max(launches, key=lambda each: cost_model.estimate(gpu, each.work).time_us)
    flops = sum(s.matrix_flops * s.trips.mean() * work.programs for work in works for s in work.sections)
    flops += sum(work.library.flops for work in works if work.library)
    dram_share = sum(cost_model.estimate(gpu, work).dram_us for work in works) / total_us
    if needed.flops and flops > 1.1 * needed.flops:
        yield finding(
            "wasted_flops",
            f"The tensor cores do {flops / needed.flops:.2f} times the FLOPs that the problem needs.",
            "Skip tiles that are wholly masked, shrink tiles that are mostly padding, and compute no product twice.",
            1 - max(needed.flops / flops, dram_share),
            longest.place(lambda each: each.kind == "product"),
        )
    matrix_us = needed.flops / gpu.matrix_tflops(needed.matrix_bits or 32) / 1e6
    if needed.matrix_bits and not flops and needed.flops / gpu.fp32_tflops > 1e3 * needed.bytes / gpu.bandwidth_gbps:
        yield finding(
            "tensor_cores_unused",
            "The problem has matrix products, and the machine code has no tensor-core instruction.",
            "Multiply tiles with mma.h or mma.sync."
            if longest.is_cuda
            else "Multiply tiles with warpgroup_mma on Hopper, or with mma_v2."
            if longest.is_gluon
            else "Use tl.dot on tiles of 16 or more on each side, with operands in the problem's own dtype.",
            1 - matrix_us / total_us,
            longest.place(lambda each: each.kind == "fma"),
        )
    dram_bytes = sum(work.dram_bytes for work in works)
    scratch = longest.work.features.get("scratch", set())
    if dram_bytes > 1.1 * needed.bytes > 0:
        if len(launches) > 1:
            advice = "Fuse the launches, so that intermediate results stay on the chip."
        elif scratch:
            advice = "It writes partial results and reads them again. Make fewer of them, or narrower ones."
        else:
            advice = "Look for tensors that are padded, only partly needed, or written although nothing returns them."
        yield finding(
            "extra_traffic",
            f"A call moves {dram_bytes / needed.bytes:.2f} times the bytes that the problem needs.",
            advice,
            dram_share * (1 - needed.bytes / dram_bytes),
            longest.place(lambda each: each.kind in ("load", "store") and (each.line in scratch or not scratch)),
        )
    elif dram_share > 0.8:
        narrow = longest.work.features.get("narrow", set())
        narrow = {line for line in narrow if longest.work.dram_by_line.get(line, 0.0) > dram_bytes / 10}
        yield finding(
            "memory_bound",
            f"Moving each byte once takes {dram_share:.0%} of the estimated time.",
            "Little is left. "
            + ("Make the accesses 16 bytes wide." if narrow else "Only a GPU can show whether cache hints help."),
            max(1 - dram_share, WORTH_SAYING),
            longest.place(lambda each: each.kind in ("load", "store") and (not narrow or each.line in narrow)),
        )
    if len(launches) > 1:
        theirs = sum(each.kernel is None for each in launches)
        yield finding(
            "launches",
            f"One call makes {len(launches)} launches" + f", {theirs} of them PyTorch's" * bool(theirs) + ".",
            "Fuse them." + " Allocate with torch.empty where a kernel writes every element." * bool(theirs),
            (len(launches) - 1) * cost_model.LAUNCH_US / total_us,
        )
