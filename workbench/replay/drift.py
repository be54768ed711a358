"""Decides whether a kernel that is judged and timed again holds, has drifted or is broken."""

from collections.abc import Callable, Sequence
from typing import Literal

from workbench.judge import statistics
from workbench.records import Evaluation, ShapeResult
from workbench.runs.comparison import speedup_between
from workbench.text import one_line

Status = Literal["holds", "drifted", "broke", "not comparable"]
THRESHOLDS = {"measured": 0.05, "estimated": 0.001}
"""The default relative drift allowed. An estimate has no noise: the same kernel, compiler and model give one figure."""
MAX_TIMINGS = 3


def same_footing(then: Evaluation, now: Evaluation) -> bool:
    return (then.evidence, then.gpu) == (now.evidence, now.gpu)


def status_of(then: Evaluation, now: Evaluation, threshold: float, *, same_model: bool = True) -> tuple[Status, str]:
    """Returns the status and its reason. Without `same_model`, two estimates come from different cost models."""
    alike = same_footing(then, now)
    if then.verdict != "pass":
        if then.verdict == now.verdict:
            return "holds", ""
        # A timeout says as much about the machine as about the kernel, and an error says nothing about the kernel.
        is_drift = alike and not {"timeout", "error"} & {then.verdict, now.verdict}
        return "drifted" if is_drift else "not comparable", f"It was {then.verdict}, and is now {now.verdict}."
    if now.verdict != "pass":
        status: Status = "not comparable" if now.verdict == "unverified" and not alike else "broke"
        return status, f"{now.verdict}: {one_line(now.reason, 600)}"
    if not alike or not same_model:
        return "holds", ""
    ratio, is_noise = speedup_between(then, now)
    if now.evidence == "estimated":
        change = 1 / ratio - 1
        return ("drifted", f"Its estimated time moved by {change:+.1%}.") if abs(change) > threshold else ("holds", "")
    baselines = [
        f" The fastest baseline was {old.baseline}, and is now {new.baseline}."
        for old, new in zip(then.shapes, now.shapes, strict=False)
        if old.baseline != new.baseline
    ]
    if abs(ratio - 1) <= threshold:
        return "holds", ""
    moved = f"Its speedup over the baseline {'fell' if ratio < 1 else 'rose'} by {abs(ratio - 1):.1%}"
    if now.disturbed or then.disturbed:
        return "not comparable", f"{moved}, but the GPU was disturbed {'now' if now.disturbed else 'then'}."
    moved += f"{', but the intervals overlap' * is_noise}.{''.join(dict.fromkeys(baselines))}"
    return "drifted" if ratio < 1 and not is_noise else "holds", moved


def confirmed(
    then: Evaluation,
    now: Evaluation,
    threshold: float,
    time_again: Callable[[], Evaluation],
    with_times: Callable[[Evaluation, list[ShapeResult]], Evaluation],
) -> Evaluation:
    """Retimes while the interval allows a slowdown beyond the threshold, and returns the pooled samples' evaluation."""
    timings = [now]
    while len(timings) < MAX_TIMINGS and same_footing(then, now) and then.speedup and now.speedup_interval:
        if now.speedup_interval[0] >= (1 - threshold) * then.speedup:
            break
        timings.append(time_again())
        if timings[-1].verdict != "pass":
            return timings[-1]
        shapes = [_pooled(results) for results in zip(*(each.shapes for each in timings), strict=True)]
        now = with_times(timings[-1], shapes)
    return now


def _pooled(results: Sequence[ShapeResult]) -> ShapeResult:
    ours = [block for each in results for block in each.samples_us]
    theirs = [block for each in results for block in each.baselines[each.baseline or ""].samples_us]
    speedup, interval = statistics.speedup(theirs, ours)
    last = results[-1]
    baselines = last.baselines | {last.baseline or "": statistics.timing(theirs)}
    paired: dict = {"speedup": speedup, "speedup_interval": interval, "baselines": baselines}
    paired["health"] = next((each.health for each in results if each.disturbances), last.health)
    return last.model_copy(update=statistics.timing(ours).model_dump(exclude={"duty_cycle"}) | paired)
