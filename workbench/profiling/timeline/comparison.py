"""Compares two analyses: how the step time and each bottleneck changed."""

from typing import Literal

from workbench.profiling.timeline.analysis import TimelineAnalysis
from workbench.profiling.timeline.bottleneck import duration
from workbench.records import Record


class BottleneckChange(Record):
    """One bottleneck before and after, with None where it is absent. Times are per step, or else per recording."""

    id: str
    status: Literal["gone", "new", "smaller", "larger", "same"]
    share_before: float | None
    share_after: float | None
    before_ns: int | None
    after_ns: int | None


class TimelineComparison(Record):
    basis: Literal["step", "recording"]
    before_ns: int
    after_ns: int
    speedup: float | None
    """The ratio of steps per second. It is None without steps, or between a CPU trace and a GPU trace."""
    gpu_busy_fraction_before: float | None
    findings: list[BottleneckChange]
    summary: list[str]


def compare(after: TimelineAnalysis, before: TimelineAnalysis) -> TimelineComparison:
    by_step = bool(after.step_ns and before.step_ns)
    old, new = (each.step_ns or 0 if by_step else _length_ns(each) for each in (before, after))
    alike = bool(after.kernels) == bool(before.kernels)
    if not by_step:
        summary = [
            f"The recordings take {duration(old)} before and {duration(new)} after. Without marked steps in both, "
            "that says something of throughput only if they hold the same work."
        ]
    elif not alike:
        summary = ["Only one of the two ran on a GPU, so their step times are not compared."]
    else:
        summary = [
            f"A step takes {duration(old)} before and {duration(new)} after (medians of {before.steps} and "
            f"{after.steps}, under the profiler): {old / new:.2f}x the steps a second."
        ]
        summary += _doubts(*([ns for part in each.parts for ns in part.steps_ns] for each in (before, after)))
    if before.gpu_busy_fraction is not None and after.gpu_busy_fraction is not None:
        summary.append(
            f"The GPU is {before.gpu_busy_fraction:.0%} busy before and {after.gpu_busy_fraction:.0%} after."
        )
    if before.gpus and after.gpus and before.gpus != after.gpus:
        summary.append(f"The GPUs differ: {', '.join(before.gpus)} before and {', '.join(after.gpus)} after.")
    ids = dict.fromkeys(each.id for each in (*before.findings, *after.findings))
    if "gpu_idle" in ids and len(ids) > 1:
        summary.append("gpu_idle is only the idle time that no other finding explains, so it can grow when one goes.")
    return TimelineComparison(
        basis="step" if by_step else "recording",
        before_ns=old,
        after_ns=new,
        speedup=old / new if by_step and alike else None,
        gpu_busy_fraction_before=before.gpu_busy_fraction,
        findings=[_change(id, _cost(before, id, by_step), _cost(after, id, by_step)) for id in ids],
        summary=summary,
    )


def table(comparison: TimelineComparison) -> tuple[list[str], list[list[str]]]:
    def cell(share: float | None, time_ns: int | None) -> str:
        if share is None:
            return "under threshold"
        return "unknown cost" if time_ns is None else f"{duration(time_ns)} ({share:.0%})"

    rows = [
        [each.id, cell(each.share_before, each.before_ns), cell(each.share_after, each.after_ns), each.status]
        for each in comparison.findings
    ]
    return ["bottleneck", f"before, a {comparison.basis}", f"after, a {comparison.basis}", "change"], rows


def _doubts(before: list[int], after: list[int]) -> list[str]:
    if min(len(before), len(after)) < 3:
        return ["So few steps cannot tell a change from noise."]
    overlap = min(before) <= max(after) and min(after) <= max(before)
    return ["The two ranges of step times overlap, so the difference may be noise."] if overlap else []


def _length_ns(analysis: TimelineAnalysis) -> int:
    if not analysis.parts:
        return sum(kernel.duration_ns for kernel in analysis.kernels)
    return sum(part.wall_ns for part in analysis.parts) // len({part.label for part in analysis.parts})


def _cost(analysis: TimelineAnalysis, id: str, by_step: bool) -> tuple[float | None, int | None]:
    found = next((each for each in analysis.findings if each.id == id), None)
    if found is None or found.cost_ns is None:
        return None if found is None else 0.0, None
    if not analysis.parts:
        return found.share, found.cost_ns
    steps = analysis.steps if by_step else 1
    return found.share, round(found.share * _length_ns(analysis) / steps)


def _change(
    id: str, before: tuple[float | None, int | None], after: tuple[float | None, int | None]
) -> BottleneckChange:
    status: Literal["gone", "new", "smaller", "larger", "same"] = "same"
    if before[0] is None or after[0] is None:
        status = "new" if before[0] is None else "gone"
    elif before[1] is not None and after[1] is not None and abs(after[1] - before[1]) > 0.1 * before[1]:
        status = "smaller" if after[1] < before[1] else "larger"
    return BottleneckChange(
        id=id, status=status, share_before=before[0], share_after=after[0], before_ns=before[1], after_ns=after[1]
    )
