"""Finds bottlenecks in the GPU's work: copies, collectives, and kernels that could be fewer or faster."""

import re
from collections import Counter
from collections.abc import Callable, Iterator

import numpy as np

from workbench.profiling.kernel_names import short_name
from workbench.profiling.timeline.bottleneck import Bottleneck, bottleneck, counted, duration, saving, slight
from workbench.profiling.timeline.host_rules import BUSY_ENOUGH, LAUNCH_ADVICE, NOTICEABLE
from workbench.profiling.timeline.lane import COLLECTIVE, HOST_COPY, Lane, Totals
from workbench.profiling.timeline.nsys_stats import Sums
from workbench.text import one_line

TRANSFER_SHARE, PAGEABLE_SHARE, COLLECTIVE_SHARE = 0.1, 0.02, 0.05
FUSION_SHARE, PRECISION_SHARE, HOT_SHARE = 0.1, 0.1, 0.2
CHAIN_LENGTH, SHORT_KERNEL_NS, PADDING_SHARE, REPEAT_SHARE = 3, 10_000, 0.2, 0.01
_POINTWISE_KERNEL = r"elementwise|at::native::reduce_kernel|^cupy_"
_POINTWISE_OPERATOR = (
    r"^aten::(add|r?sub|mul|div|pow|neg|exp|log|r?sqrt|tanh|sigmoid|erf|relu|gelu|silu|abs|sin|cos|clamp|where"
    r"|masked_fill|mean|sum|square|reciprocal)_?$"
)
_FLOAT32 = (
    r"^(?!.*(tf32|tensorop|s1688|s884|s16816|h884|bf16|fp16|half))"
    r".*(sgemm|scudnn|f32f32_f32f32|(dgrad|wgrad)\w*_engine\w*<float|Cijk_\w{4}_\w{4}_SB?_(?!.*_MI\d))"
)
_UNALIGNED = r"(tensorop|wmma).*_align[12](?!\d)"
_WITHOUT_TENSOR_CORES = r"GTX|P100|P40?\b|K80|M[46]0\b|TITAN X"
_TUNE = (
    "Find its limit with `workbench profile SCRIPT --ncu`, and tune its operator with `--problems DIR`. A vendor's "
    "matrix product is rarely beaten: try a narrower dtype, or less work."
)
Locate = Callable[[str], str | None]


def find(lane: Lane) -> list[Bottleneck]:
    found = [*_chains(lane), *_noted(lane)]
    if lane.device is None:
        return found

    def locate(pattern: str) -> str | None:
        return lane.location(lane.named(pattern))

    has_tensor_cores = not re.search(_WITHOUT_TENSOR_CORES, lane.gpu_name or "")
    found += _precision(lane.kernels, lane.wall_ns, locate) if has_tensor_cores else []
    found += _hottest(lane.kernels, lane.wall_ns, locate, lane.compute.total)
    return [*found, *_transfers(lane), *_collectives(lane)]


def find_in_sums(sums: Sums, whole_ns: int) -> list[Bottleneck]:
    """Finds bottlenecks in `nsys stats` totals. They lack the program's wall time, so no speedup is estimated."""
    found = [*_precision(sums.kernels, whole_ns, lambda _: None), *_hottest(sums.kernels, whole_ns, lambda _: None)]
    launches, kernel_ns = _matching(sums.kernels, "")
    short_ns = sum(time_ns for calls, time_ns in sums.kernels.values() if time_ns < calls * SHORT_KERNEL_NS)
    if launches >= 1000 and kernel_ns < launches * SHORT_KERNEL_NS:
        message = f"The work is {counted(launches, 'tiny launch')}, of {duration(kernel_ns / launches)} on average."
        cause = "A launch costs the host more than that, so outside a CUDA graph the GPU probably waits between them."
        found.append(bottleneck("launch_bound", short_ns, message, cause=cause, advice=LAUNCH_ADVICE))
    copies, copy_ns = _matching(sums.copies, HOST_COPY)
    if copy_ns > TRANSFER_SHARE * whole_ns:
        found.append(_transfer(copy_ns, f"{copies:,} copies to and from the host take {duration(copy_ns)}.", False))
    if (collective_ns := _matching(sums.kernels, COLLECTIVE)[1]) > 2 * COLLECTIVE_SHARE * whole_ns:
        message = f"NCCL kernels take {duration(collective_ns)}. Sums cannot show how much of that is hidden."
        found.append(_collective(collective_ns, message))
    return [saving(each, None) for each in found if each.message]


def _matching(totals: Totals, pattern: str) -> tuple[int, int]:
    chosen = [each for name, each in totals.items() if re.search(pattern, name)]
    return sum(calls for calls, _ in chosen), sum(time_ns for _, time_ns in chosen)


def _hottest(kernels: Totals, whole_ns: int, locate: Locate, compute_ns: int = 0) -> Iterator[Bottleneck]:
    computing = {name: each for name, each in kernels.items() if not re.search(COLLECTIVE, name)}
    if not computing:
        return
    name = max(computing, key=lambda name: computing[name][1])
    (calls, time_ns), (_, all_ns) = kernels[name], _matching(kernels, "")
    is_bound = compute_ns >= BUSY_ENOUGH * whole_ns
    saved_ns = min(time_ns, compute_ns or time_ns)
    yield saving(slight("hot_kernel", time_ns) if is_bound else slight("gpu_bound", compute_ns), saved_ns)
    if not is_bound and time_ns < HOT_SHARE * whole_ns:
        yield slight("hot_kernel", time_ns)
        return
    evidence = f"{short_name(name)} takes {time_ns / all_ns:.0%} of the kernel time, in {counted(calls, 'call')}."
    in_float64 = re.search(r"gem[mv].*double|dgemm", name)
    found = bottleneck(
        "gpu_bound" if is_bound else "hot_kernel",
        compute_ns if is_bound else time_ns,
        f"GPU-bound: kernels compute for {compute_ns / whole_ns:.0%} of the time. {evidence}" if is_bound else evidence,
        cause="The GPU is kept busy, so only faster or fewer kernels help. The gain is that of the longest one."
        if is_bound
        else "One kernel holds much of the work.",
        advice="It works in float64. If float32 is exact enough, that halves the traffic." if in_float64 else _TUNE,
        location=locate(f"^{re.escape(name)}$"),
    )
    yield saving(found, saved_ns)


def _precision(kernels: Totals, whole_ns: int, locate: Locate) -> Iterator[Bottleneck]:
    calls, time_ns = _matching(kernels, _FLOAT32)
    if time_ns > PRECISION_SHARE * whole_ns:
        yield bottleneck(
            "tensor_cores_unused",
            time_ns,
            f"{counted(calls, 'float32 product')} and convolutions take {duration(time_ns)} outside the tensor cores.",
            cause="In full float32 they run on the ordinary cores, at a fraction of the tensor cores' rate.",
            advice="Use torch.autocast with bfloat16 (float16 before Ampere), or from Ampere on "
            'torch.set_float32_matmul_precision("high"). Both change the numerics.',
            location=locate(_FLOAT32),
        )
    else:
        yield slight("tensor_cores_unused", time_ns)
    calls, time_ns = _matching(kernels, _UNALIGNED)
    if time_ns > PRECISION_SHARE * whole_ns:
        yield bottleneck(
            "unaligned_shapes",
            time_ns,
            f"{counted(calls, 'matrix product')} take {duration(time_ns)} in kernels for unaligned sizes.",
            cause="A size that is no multiple of 16 bytes, often the vocabulary's, rules out the fast kernels.",
            advice="Pad that size to a multiple of 64.",
            location=locate(_UNALIGNED),
        )
    else:
        yield slight("unaligned_shapes", time_ns)


def _transfer(cost_ns: int, message: str, is_pageable: bool, location: str | None = None) -> Bottleneck:
    return bottleneck(
        "transfers",
        cost_ns,
        message,
        cause="Pageable memory is copied through a staging buffer, slowly, while the host waits."
        if is_pageable
        else "Data crosses the bus while no kernel runs.",
        advice=("Pin the memory (pin_memory=True) and copy with non_blocking=True. " * is_pageable)
        + "Keep data on the GPU, send it in its narrowest dtype, and copy the next batch on a second stream.",
        location=location,
    )


def _transfers(lane: Lane) -> Iterator[Bottleneck]:
    rows = lane.named(HOST_COPY)
    copies, pageable = lane.spans(rows), lane.spans(rows & lane.named("Pageable"))
    exposed_ns = copies.total - lane.compute.overlap(copies)
    is_heavy = copies.total > TRANSFER_SHARE * lane.wall_ns and exposed_ns > NOTICEABLE * lane.wall_ns
    yield slight("pageable_memory" if is_heavy else "transfers", exposed_ns)
    if not is_heavy and min(pageable.total, exposed_ns) < PAGEABLE_SHARE * lane.wall_ns:
        yield slight("pageable_memory", min(pageable.total, exposed_ns))
        return
    inward = 2 * lane.spans(rows & lane.named("Hto|HostTo")).total > copies.total
    size = int(lane.gpu.bytes[rows].sum())
    message = (
        f"Copies, mostly {'host-to-device' if inward else 'device-to-host'}, take {duration(copies.total)} against "
        f"{duration(lane.compute.total)} of kernels"
        + (f" ({size / 1e6:,.0f} MB at {size / copies.total:.1f} GB/s)." if size else ".")
        + (
            f" {pageable.total / copies.total:.0%} of that is with pageable memory."
            if pageable.total > copies.total / 100
            else ""
        )
    )
    found = _transfer(exposed_ns, message, 2 * pageable.total > copies.total or not is_heavy, lane.location(rows))
    yield found if is_heavy else found.model_copy(update={"id": "pageable_memory"})


def _collective(cost_ns: int, message: str, location: str | None = None) -> Bottleneck:
    return bottleneck(
        "communication",
        cost_ns,
        message,
        cause="Compute waits for a collective, which in turn waits for the links or for the slowest rank.",
        advice="Start collectives earlier (async_op=True, DDP's bucket_cap_mb, FSDP's prefetching), send bfloat16, or "
        "accumulate gradients under no_sync(). Analyze the folder of all ranks to find a slow one.",
        location=location,
    )


def _collectives(lane: Lane) -> Iterator[Bottleneck]:
    rows = lane.named(COLLECTIVE)
    talking = lane.spans(rows)
    exposed_ns = talking.total - lane.compute.overlap(talking)
    if exposed_ns > COLLECTIVE_SHARE * lane.wall_ns:
        message = (
            f"NCCL kernels cover {talking.total / lane.wall_ns:.0%} of the time, and {exposed_ns / lane.wall_ns:.0%} "
            "of the time is NCCL with no compute to hide it."
        )
        yield _collective(exposed_ns, message, lane.location(rows))
    else:
        yield slight("communication", exposed_ns)


def _chains(lane: Lane) -> Iterator[Bottleneck]:
    """Finds fusable chains of elementwise operators. A fused chain is assumed to take as long as its longest link."""
    calls = lane.calls
    if lane.device is None:
        owners = lane.calls_where(calls.is_the_models)
        work, queues = calls.events[owners], calls.events.thread[owners]
        is_link = lane.timeline.named(work, _POINTWISE_OPERATOR)
    else:
        order = np.argsort(lane.gpu.stream, kind="stable")
        work, queues, owners = lane.gpu[order], lane.gpu.stream[order], lane.launch[order]  # type: ignore[assignment]
        is_link = lane.timeline.named(work, _POINTWISE_KERNEL)
    if not is_link.any():
        return
    joined = is_link[1:] & is_link[:-1] & (queues[1:] == queues[:-1])
    firsts = np.flatnonzero(np.r_[True, ~joined])
    lengths = np.diff(firsts, append=len(work))
    savings = np.add.reduceat(work.duration, firsts) - np.maximum.reduceat(work.duration, firsts)
    is_chain = lengths >= CHAIN_LENGTH
    if savings[is_chain].sum() <= FUSION_SHARE * lane.wall_ns:
        yield slight("fusion", savings[is_chain].sum())
        return
    operators = calls.operator[owners]
    names = np.where(operators >= 0, np.r_[calls.events.name, 0][operators], work.name)
    by_names: Counter[tuple[int, ...]] = Counter()
    for first, length, saved in zip(firsts[is_chain], lengths[is_chain], savings[is_chain], strict=True):
        by_names[tuple(names[first : first + min(length, 9)].tolist())] += saved
    worst = [short_name(calls.texts[name]) for name in by_names.most_common(1)[0][0]]
    links = np.repeat(is_chain, lengths)
    yield bottleneck(
        "fusion",
        savings[is_chain].sum(),
        f"{counted(is_chain.sum(), 'chain')} of elementwise operators and reductions take "
        f"{duration(work.duration[links].sum())}{' on the CPU' * (lane.device is None)}. The costliest is "
        f"{one_line(', '.join(worst[:8]))}{' and more' * (len(worst) > 8)}.",
        cause="Each link reads and writes whole tensors. The trace shows that they follow each other, though not that "
        "one feeds the next.",
        advice="Fuse them with torch.compile or an optimizer's fused=True, or write them out for tuning with "
        "`workbench profile SCRIPT --problems DIR`.",
        location=calls.location(owners[links], work.duration[links]),
    )


def _noted(lane: Lane) -> Iterator[Bottleneck]:
    notes, steps = lane.timeline.notes, max(1, len(lane.steps))
    work_ns = min(lane.wall_ns, lane.compute.total or sum(time_ns for _, time_ns in lane.operators.values()))
    again = sum(each.calls for each in notes.repeats)
    cost_ns = min(work_ns, steps * sum(each.cost_ns for each in notes.repeats))
    if cost_ns > REPEAT_SHARE * lane.wall_ns:
        worst = max(notes.repeats, key=lambda each: each.cost_ns)
        yield bottleneck(
            "repeated_work",
            cost_ns,
            f"Operators run again on the same, unchanged tensors: {counted(again, 'call')} a step, "
            f"above all {one_line(worst.operator, 60)}.",
            cause="A result that was already there is computed again.",
            advice="Compute it once, outside the inner loop, and keep it.",
            location=one_line(worst.location) or None,
        )
    else:
        yield slight("repeated_work", cost_ns)
    if PADDING_SHARE < notes.padding < 1:
        yield bottleneck(
            "padding",
            notes.padding * work_ns,
            f"{notes.padding:.0%} of one batch's tokens are padding: runs of one token at the rows' ends.",
            cause="The model computes on padding as it does on text. The cost takes all work to grow with the tokens.",
            advice="Group samples by length or pack them into full rows, and pad only to the batch's longest.",
            location=notes.padding_location,
        )
