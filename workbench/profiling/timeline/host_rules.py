"""Finds bottlenecks on the host: the ways in which it leaves the GPU without work."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from workbench.profiling.timeline import events
from workbench.profiling.timeline.bottleneck import Bottleneck, bottleneck, counted, duration, saving, slight
from workbench.profiling.timeline.calls import OPTIMIZER
from workbench.profiling.timeline.lane import ALLOCATION, Lane
from workbench.profiling.timeline.spans import Spans
from workbench.text import one_line

BUSY_ENOUGH, LOADER_SHARE, LAUNCH_SHARE, NOTICEABLE = 0.8, 0.2, 0.1, 0.03
TINY_NS, LAUNCH_GAP_NS, RUN_LENGTH = 20_000, 1_000_000, 8
HAZARDS_NAMED = 5
LAUNCH_ADVICE = (
    'Capture the step in a CUDA graph (torch.compile(mode="reduce-overhead")), fuse the small operators, or raise '
    "the batch size."
)
WAIT = r"^(cuda|hip|cu)(Device|Stream|Event|Ctx|Thread)Synchronize$|^(cuda|hip)Memcpy(WithStream|DtoH|HtoD|2D)?$"
_ASYNC_COPY = r"^(cuda|hip|cu)Memcpy\w*Async$"
_READS_BACK = (
    r"^aten::(item|is_nonzero|nonzero|masked_select|equal|_?unique\w*)$"
    r"|^<built-in method (cpu|numpy|tolist) of (Tensor|Parameter)"
)
_TENSOR_METHODS = r"torch/(_tensor|_tensor_str|functional|_jit_internal|overrides)\.py"
_AS_WRITTEN = {"aten::item": ".item()", "aten::is_nonzero": "a branch on a tensor", "aten::to": ".to() or .cpu()"}
_SYNC_ADVICE = (
    "Keep the value on the GPU: add up loss.detach() and read it every 100 steps, branch with torch.where, and copy "
    "with non_blocking=True through pinned memory."
)


def find(lane: Lane) -> list[Bottleneck]:
    found = [*_data_loader(lane), *(_hazards(lane) if lane.device is None else _synchronisation(lane))]
    if lane.device is not None:
        found += [*_launches(lane), *_allocation(lane)]
        found += _idle(lane, [each for each in found if each.message])
    return [*found, *_changing_shapes(lane)]


def _data_loader(lane: Lane) -> Iterator[Bottleneck]:
    calls = lane.calls
    rows = lane.calls_where(calls.loader[:-1] == np.arange(len(calls.events)))
    if len(lane.steps):  # A loader on another thread prefetches, and nothing waits for it.
        rows = rows[np.isin(calls.events.thread[rows], lane.steps.thread)]
    waits, whole_ns = calls.spans(rows), Spans.union(lane.steps.start, lane.steps.end).total or lane.wall_ns
    exposed_ns = lane.idle.overlap(waits)
    if waits.total <= LOADER_SHARE * whole_ns or exposed_ns < NOTICEABLE * lane.wall_ns:
        yield saving(slight("dataloader", waits.total), exposed_ns)
        return
    alone = calls.named("SingleProcess")[rows].any()
    found = bottleneck(
        "dataloader",
        waits.total,
        f"The DataLoader takes {waits.total / whole_ns:.0%} of the step time "
        f"({duration(waits.total)} of {duration(whole_ns)}, in {counted(len(rows), 'batch')}).",
        cause="It has no workers, so each batch is made while the model waits."
        if alone
        else "Its workers make batches more slowly than the model uses them.",
        advice="Give it num_workers (start with 4 a GPU), pin_memory=True and persistent_workers=True."
        if alone
        else "Raise num_workers and prefetch_factor, keep persistent_workers=True, and decode or augment ahead of "
        "time or on the GPU.",
        location=calls.location(rows, calls.events.duration[rows]),
    )
    yield saving(found, exposed_ns)


def _as_written(name: str) -> str:
    return f".{name.split()[2]}()" if name.startswith("<built-in method") else _AS_WRITTEN.get(name, one_line(name, 60))


def _in_most_steps(lane: Lane, rows: np.ndarray) -> bool:
    steps = len(np.unique(lane.step_of(rows)))
    return steps > max(1, len(lane.steps) / 2)


def _synchronisation(lane: Lane) -> Iterator[Bottleneck]:
    """Finds costly host syncs. Each costs the idle time after it, up to the GPU work that the host waited for."""
    calls = lane.calls
    blocking = np.r_[calls.named(WAIT), False]
    blocking[lane.launch[lane.named(r"DtoH.*Pageable")]] |= True  # Such a copy returns only when it is done.
    rows = lane.calls_where(blocking[:-1] & calls.named(f"{WAIT}|{_ASYNC_COPY}"))
    last_launch = calls.events.start[lane.launch[lane.launch >= 0]].max(initial=-1)
    rows = rows[np.isin(calls.events.thread[rows], calls.events.thread[lane.launch[lane.launch >= 0]])]
    rows = rows[(calls.events.start[rows] < last_launch) | (calls.operator[rows] >= 0)]
    if not len(rows):
        return
    waits = calls.spans(rows)
    ahead = lane.compute.within(waits.start, waits.end)
    lost = lane.idle.within(waits.start, np.r_[waits.start[1:], lane.last])
    # Waits with little between them, such as a copy and its synchronise, drain the queue only once.
    drains = np.cumsum(np.r_[0, waits.start[1:] - waits.end[:-1] > LAUNCH_GAP_NS])
    cost_ns = np.minimum(np.bincount(drains, ahead), np.bincount(drains, lost)).sum()
    implicit = rows[calls.operator[rows] >= 0]
    reads = implicit[calls.named(_READS_BACK)[calls.operator[implicit]]]
    is_habit = _in_most_steps(lane, reads) and lane.busy_share < BUSY_ENOUGH
    # A benchmark waits once before its work and once after, which is not the hot path.
    is_costly = cost_ns >= NOTICEABLE * lane.wall_ns and (len(rows) > 3 or _in_most_steps(lane, rows))
    if not is_costly and not is_habit:
        yield slight("sync", cost_ns)
        return
    named = rows if is_costly else reads
    owners = np.where(calls.operator[named] >= 0, calls.operator[named], named)
    by_name = lane.totals(calls.events.name[owners], calls.events.duration[named])
    longest = sorted(by_name, key=lambda name: -by_name[name][1])[:3]
    yield bottleneck(
        "sync",
        cost_ns,
        f"The host waits for the GPU {counted(len(np.unique(owners)), 'time')}, for "
        f"{duration(calls.spans(named).total)} in all, in {', '.join(map(_as_written, longest))}.",
        cause="Each wait empties the GPU's queue, so the GPU idles through whatever the host does next.",
        advice=_SYNC_ADVICE,
        location=calls.location(named, calls.events.duration[named]),
    )


def _hazards(lane: Lane) -> Iterator[Bottleneck]:
    """Finds calls in the user's code, in a CPU-only trace, that would synchronise with a GPU."""
    calls = lane.calls
    reads = calls.named(_READS_BACK)
    is_frame = (calls.events.kind == events.PYTHON) & calls.named(r"\(\d+\): ") & ~calls.named(_TENSOR_METHODS)
    rows = lane.calls_where(reads & (calls.outermost(reads)[:-1] == np.arange(len(reads))))
    owner, caller = calls.operator[rows], calls.innermost(is_frame)[rows]
    rows = rows[
        ((owner == rows) | (owner < 0))
        & (calls.loader[rows] < 0)
        & (calls.innermost(calls.named(OPTIMIZER))[rows] < 0)
        & np.r_[calls.is_users_frame, True][caller]
    ]
    places = calls.places(rows)
    habits = [
        each
        for place, _ in Counter(places.tolist()).most_common(100)
        if _in_most_steps(lane, each := rows[places == place]) or len(lane.steps) < 2
    ]
    for each in habits[:HAZARDS_NAMED]:
        names = dict.fromkeys(_as_written(calls.texts[name]) for name in calls.events.name[each])
        often = f"{len(each) / len(lane.steps):.3g} a step" if len(lane.steps) else f"{len(each)} in all"
        yield bottleneck(
            "sync",
            None,
            f"{' and '.join(names)} in the hot path (calls: {often}) would make the host wait for a GPU. "
            "Without one, this is a hazard of unknown cost.",
            cause="Reading a tensor's value, as .item(), float() and print() do, waits for all the queued work.",
            advice=_SYNC_ADVICE,
            location=calls.location(each),
        )


def _launches(lane: Lane) -> Iterator[Bottleneck]:
    gpu = lane.gpu
    gaps = (gpu.start[1:] - np.maximum.accumulate(gpu.end)[:-1]).clip(0)
    is_tiny = gpu.duration < TINY_NS
    joined = is_tiny[:-1] & is_tiny[1:] & (gaps < LAUNCH_GAP_NS)
    runs = np.cumsum(np.r_[0, ~joined])
    rows = np.flatnonzero(np.bincount(runs)[runs] >= RUN_LENGTH)
    cost_ns = np.r_[0, gaps * joined][rows].sum()
    if cost_ns > LAUNCH_SHARE * lane.wall_ns:
        yield bottleneck(
            "launch_bound",
            cost_ns,
            f"Host-bound: {counted(len(rows), 'tiny launch')} of {duration(gpu.duration[rows].mean())} on average "
            f"come in runs, with {duration(cost_ns / len(rows))} of idle GPU for each.",
            cause="The host takes longer to launch each kernel than the GPU takes to run it. Profiling with stacks "
            "and shapes slows the host, so some of this may be the profiler's.",
            advice=LAUNCH_ADVICE,
            location=lane.location(rows),
        )
    else:
        yield slight("launch_bound", cost_ns)


def _allocation(lane: Lane) -> Iterator[Bottleneck]:
    rows = lane.calls_where(lane.calls.named(ALLOCATION))
    idle = lane.idle.within(lane.calls.events.start[rows], lane.calls.events.end[rows])
    if (cost_ns := lane.idle.overlap(lane.calls.spans(rows))) > NOTICEABLE * lane.wall_ns:
        yield bottleneck(
            "allocation",
            cost_ns,
            f"The GPU idles for {duration(cost_ns)} while the driver allocates or frees memory, in "
            f"{counted((idle > 0).sum(), 'call')}.",
            cause="Memory is not reused: shapes change, the cache is emptied or nearly full, or it is not yet warm.",
            advice="Reuse buffers, do not call torch.cuda.empty_cache() in the loop, and set "
            "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.",
            location=lane.calls.location(rows, idle),
        )
    else:
        yield slight("allocation", cost_ns)


def host_activity(lane: Lane) -> dict[str, float]:
    """Returns the GPU's idle time by what the host was doing meanwhile, longest first."""
    calls, idle = lane.calls, lane.idle_by_call
    rows = np.flatnonzero(idle)
    kinds, spent = calls.events.kind[rows], Counter[str]()
    in_loader = calls.loader[rows] >= 0
    in_operator = ~in_loader & (calls.innermost(calls.events.kind == events.OPERATOR)[rows] >= 0)
    spent["the DataLoader"] = idle[rows[in_loader]].sum()
    spent["PyTorch's operators"] = idle[rows[in_operator & (kinds != events.API)]].sum()
    api = rows[~in_loader & (kinds == events.API)]
    for name, (_, time_ns) in lane.totals(calls.events.name[api], idle[api]).items():
        spent[one_line(name, 60)] += time_ns
    rest = rows[~in_loader & ~in_operator & (kinds != events.API)]
    for place, time_ns in calls.by_place(rest, idle[rest]).items():
        spent[f"host code in {place}" if place else "Python"] += time_ns
    spent["code that the profiler did not see"] = max(0, lane.idle.total - idle.sum())
    return {name: float(time_ns) for name, time_ns in spent.most_common() if time_ns}


def _idle(lane: Lane, others: list[Bottleneck]) -> list[Bottleneck]:
    # Syncs are not subtracted: a sync only exposes host work, which could still be made shorter.
    idle_ns, causes = lane.idle.total, [each for each in others if each.id != "sync"]
    rest_ns = max(0, idle_ns - sum(each.saving_ns or 0 for each in causes))
    if lane.busy_share >= BUSY_ENOUGH or not idle_ns:
        return [slight("gpu_idle", rest_ns)]
    activity = host_activity(lane)
    doing = [f"{name} ({time_ns / idle_ns:.0%})" for name, time_ns in activity.items() if time_ns > idle_ns / 20]
    rows = np.flatnonzero(lane.idle_by_call * (lane.calls.loader[:-1] < 0))
    by_place = lane.calls.by_place(rows, lane.idle_by_call[rows]).most_common(2)
    return [
        bottleneck(
            "gpu_idle",
            rest_ns,
            f"The GPU is idle for {idle_ns / lane.wall_ns:.0%} of the time ({duration(idle_ns)})."
            + (f" The host is then in {', '.join(doing[:4])}." if doing and len(lane.calls.events) else "")
            + (f" The share here leaves out {' and '.join(each.id for each in causes)}." if causes else ""),
            cause="The host does not queue work as fast as the GPU finishes it.",
            advice="Shorten that host work, or move it to another thread or out of the loop. A larger batch or "
            "torch.compile spreads it over more work. Faster kernels do not shorten these gaps.",
            location=next((place for place, time_ns in by_place if place and time_ns > rest_ns / 10), None),
        )
    ]


def _changing_shapes(lane: Lane) -> Iterator[Bottleneck]:
    calls = lane.calls
    rows = lane.calls_where(calls.events.shapes > 0)
    steps = lane.step_of(rows)
    seen: dict[int, list[int]] = {}
    for step, row in zip(steps.tolist(), rows.tolist(), strict=True):
        seen.setdefault(step, []).append(row)
    kinds = list({frozenset(calls.events.shapes[each].tolist()): each for each in seen.values()}.values())
    # Two sets of shapes may be just an epoch's short last batch, and on a busy GPU the changes cost little.
    if len(kinds) < 3 or lane.compute.total >= BUSY_ENOUGH * lane.wall_ns:
        return
    shapes = calls.events.shapes
    pairs = (pair for pair in zip(kinds[0], kinds[1], strict=False) if shapes[pair[0]] != shapes[pair[1]])
    one, other = next(pairs, (kinds[0][-1], kinds[1][-1]))
    yield bottleneck(
        "changing_shapes",
        None,
        f"{len(seen)} steps have {len(kinds)} different sets of shapes: {calls.name(one)} gets "
        f"{one_line(calls.texts[shapes[one]], 80)}, then {one_line(calls.texts[shapes[other]], 80)}.",
        cause="Each new shape can cost an allocation, a cuDNN search or a recompilation, and rules out a CUDA graph.",
        advice="Sort the samples by length and pad to a few fixed sizes (multiples of 64), or use a static KV cache.",
        location=calls.location(np.array([other])),
    )
