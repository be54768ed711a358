"""Analyzes a trace, or a folder of one per rank, into kernels, steps and bottlenecks ranked by their cost in time."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from statistics import fmean, median
from typing import Literal

from workbench.errors import UserError
from workbench.profiling.timeline import device_rules, host_rules, reading
from workbench.profiling.timeline.bottleneck import Bottleneck, bottleneck, duration
from workbench.profiling.timeline.calls import Calls
from workbench.profiling.timeline.lane import COLLECTIVE, Lane, Totals, lanes_of
from workbench.profiling.timeline.nsys_stats import Sums
from workbench.records import Record

MOST_SPEEDUP = 1000
"""A larger gain says only that the trace shows none of the program's real work, so none is given."""


class Total(Record):
    name: str
    calls: int
    duration_ns: int


class Part(Record):
    """The summary of one GPU in one file, or of the CPU if the file has no GPU work."""

    file: str
    rank: int | None
    device: int | None
    gpu: str | None
    busy_fraction: float | None
    wall_ns: int
    busy_ns: int
    start_up_ns: int
    communication_ns: int
    steps_ns: list[int]
    peak_memory_bytes: int | None

    @property
    def label(self) -> str:
        if self.rank is not None:
            return f"rank {self.rank}" + ("" if self.device in (None, self.rank) else f", GPU {self.device}")
        return "CPU" if self.device is None else f"GPU {self.device}"


class TimelineAnalysis(Record):
    kind: Literal["torch", "nsys"]
    gpus: list[str] = []
    gpu_busy_fraction: float | None = None
    steps: int = 0
    step_ns: int | None = None
    """The median duration of a step."""
    kernels: list[Total]
    operators: list[Total] = []
    """Each operator's total GPU time, or its CPU time if the trace has no GPU work."""
    findings: list[Bottleneck]
    parts: list[Part] = []
    warnings: list[str]


def analyze(path: Path) -> TimelineAnalysis:
    return analyze_files(reading.files_of(path))


def analyze_files(
    files: Sequence[Path], on_lane: Callable[[Part, Lane], None] = lambda part, lane: None
) -> TimelineAnalysis:
    """Analyzes the files together, holding only one in memory at a time."""
    found: list[tuple[Part, list[Bottleneck]]] = []
    kernels, operators, warnings = [], [], []
    for file in files:
        timeline = reading.read(file)
        if isinstance(timeline, Sums):
            return _of_sums(timeline)
        kind = timeline.kind
        warnings += [f"{file.name}: {each}" if len(files) > 1 else each for each in timeline.warnings]
        for lane in lanes_of(Calls(timeline)):
            part = _part(file, lane)
            found.append((part, [*host_rules.find(lane), *device_rules.find(lane)]))
            kernels.append(lane.kernels)
            operators.append(lane.operators)
            on_lane(part, lane)
        del timeline, lane
    parts = [part for part, _ in found]
    if not any(part.wall_ns > 1 or part.device is not None for part in parts):
        raise UserError(f"{files[0]} holds no event that takes time. Record at least one step.")
    busy = [part.busy_fraction for part in parts if part.busy_fraction is not None]
    steps = [time_ns for part in parts for time_ns in part.steps_ns]
    return TimelineAnalysis(
        kind=kind,
        gpus=sorted({part.gpu for part in parts if part.gpu}),
        gpu_busy_fraction=fmean(busy) if busy else None,
        steps=max(sum(len(part.steps_ns) for part in each) for each in _by_label(parts).values()),
        step_ns=round(median(steps)) if steps else None,
        kernels=_longest_first(kernels),
        operators=_longest_first(operators),
        findings=_ranked([*_pooled(found), *_slow_rank(parts)]),
        parts=parts,
        warnings=[*warnings, *_warnings(parts, kind)],
    )


def _part(file: Path, lane: Lane) -> Part:
    return Part(
        file=file.name,
        rank=lane.timeline.rank,
        device=lane.device,
        gpu=lane.gpu_name,
        busy_fraction=None if lane.device is None else lane.busy_fraction,
        wall_ns=lane.wall_ns,
        busy_ns=lane.busy.total,
        start_up_ns=lane.start_up.total,
        communication_ns=lane.spans(lane.named(COLLECTIVE)).total,
        steps_ns=lane.steps.duration.tolist(),
        peak_memory_bytes=lane.timeline.peak_memory_bytes,
    )


def _of_sums(sums: Sums) -> TimelineAnalysis:
    whole_ns = max(1, sum(time_ns for _, time_ns in (*sums.kernels.values(), *sums.copies.values())))
    return TimelineAnalysis(
        kind="nsys",
        kernels=_longest_first([sums.kernels]),
        findings=_ranked(_weighed(each, whole_ns) for each in device_rules.find_in_sums(sums, whole_ns)),
        warnings=[*sums.warnings, "Sums have no timeline: shares are of the GPU's work. The .sqlite shows idle time."],
    )


def _longest_first(many: Iterable[Totals]) -> list[Total]:
    summed: dict[str, tuple[int, int]] = defaultdict(lambda: (0, 0))
    for totals in many:
        for name, (calls, time_ns) in totals.items():
            summed[name] = (summed[name][0] + calls, summed[name][1] + time_ns)
    listed = (Total(name=name, calls=calls, duration_ns=time_ns) for name, (calls, time_ns) in summed.items())
    return sorted(listed, key=lambda each: -each.duration_ns)


def _by_label(parts: list[Part]) -> dict[str, list[Part]]:
    grouped = defaultdict(list)
    for part in parts:
        grouped[part.label].append(part)
    return grouped


def _pooled(found: list[tuple[Part, list[Bottleneck]]]) -> Iterable[Bottleneck]:
    """Merges bottlenecks by kind. Each keeps its costliest part's message, and sums its cost over the recordings.

    Its share is relative to the time of the GPUs that have it, since in a synchronous job the others wait for those.
    """
    alike = defaultdict(list)
    for part, bottlenecks in found:
        for each in bottlenecks:
            alike[each.id, each.location if each.cost_ns is None and each.id == "sync" else None].append((part, each))
    by_label = _by_label([part for part, _ in found])
    for group in alike.values():
        if not (notable := [(part, each) for part, each in group if each.message]):
            continue
        part, worst = max(notable, key=lambda pair: pair[1].cost_ns or 0)
        labels = {part.label for part, _ in notable}
        counted = [each for part, each in group if part.label in labels]
        summed = {
            name: None if getattr(worst, name) is None else sum(getattr(each, name) or 0 for each in counted)
            for name in ("cost_ns", "saving_ns")
        }
        rounds, where = len(by_label[part.label]), f"On {part.label}: " * (len(by_label) > 1)
        which = f" That is in one of {rounds} recordings; the share is of all." * (rounds > 1 and bool(worst.cost_ns))
        pooled = worst.model_copy(update=summed | {"message": where + worst.message + which})
        yield _weighed(pooled, sum(part.wall_ns for label in labels for part in by_label[label]))


def _slow_rank(parts: list[Part]) -> Iterable[Bottleneck]:
    """Finds a straggler. A collective ends on all ranks together, so the last to arrive spends the least time in it."""
    shares = {
        label: sum(part.communication_ns for part in each) / sum(part.wall_ns for part in each)
        for label, each in _by_label([part for part in parts if part.communication_ns]).items()
    }
    if len(shares) < 2:
        return
    slowest, *others = sorted(shares, key=shares.__getitem__)
    usual = median(shares[label] for label in others)
    if usual - shares[slowest] > device_rules.COLLECTIVE_SHARE:
        wall_ns = sum(part.wall_ns for part in parts)
        found = bottleneck(
            "slow_rank",
            (usual - shares[slowest]) * wall_ns,
            f"The slowest is {slowest}: it is in NCCL for {shares[slowest]:.0%} of the time, and the others for "
            f"{usual:.0%}.",
            cause="It comes last to the collectives, and the others wait for it there.",
            advice="Analyze that rank alone. Look for longer batches, logging or saving on it, and a throttled GPU.",
        )
        yield _weighed(found, wall_ns)


def _weighed(found: Bottleneck, wall_ns: int) -> Bottleneck:
    left = None if found.saving_ns is None else 1 - found.saving_ns / wall_ns
    speedup = round(1 / left, 3) if left and left > 1 / MOST_SPEEDUP else None
    return found.model_copy(update={"share": round(min(1, (found.cost_ns or 0) / wall_ns), 4), "max_speedup": speedup})


def _ranked(found: Iterable[Bottleneck]) -> list[Bottleneck]:
    return sorted(found, key=lambda each: -each.share)


def _warnings(parts: list[Part], kind: str) -> Iterable[str]:
    if all(part.device is None for part in parts):
        yield "No work on a GPU was recorded: all times are the CPU's, and a GPU's would differ."
    start_up_ns = sum(part.start_up_ns for part in parts)
    on_gpus = [part for part in parts if part.busy_fraction is not None]
    if on_gpus and fmean((part.busy_fraction or 0) - part.busy_ns / part.wall_ns for part in on_gpus) > 0.1:
        yield (
            "The busy fraction runs from the GPU's first work to its last. The findings also count the idle ends of "
            "the steps, which are long here. Record more steps."
        )
    if (share := start_up_ns / (start_up_ns + sum(part.wall_ns for part in parts))) > 0.05:
        yield (
            f"{duration(start_up_ns)} ({share:.0%}) is start-up: allocation and loading before kernels' first runs. "
            "The findings leave it out, and the busy fraction does not. Warm up before recording."
        )
