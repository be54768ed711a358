"""Formats a run's figures as text, for the terminal and the run's README. An estimate is always labelled as one."""

import re
from collections.abc import Sequence

from workbench.records import (
    ALLOWS,
    Compilation,
    EstimatedTime,
    Evaluation,
    Evidence,
    Fit,
    HotLine,
    Interval,
    Roofline,
    Table,
    keeps_libraries,
)
from workbench.runs.reader import Run
from workbench.runs.schema import Round
from workbench.text import format_config, format_cost, format_shape, format_time, one_line

_PYTORCHS = "The start is PyTorch's: it has no kernel of its own."
_DISTURBED = " The GPU was disturbed while it was timed."


def time_with_interval(time_us: float | None, interval_us: Interval | None) -> str:
    if time_us is None:
        return ""
    return format_time(time_us) + (f" ±{(interval_us[1] - interval_us[0]) / 2 / time_us:.1%}" if interval_us else "")


def round_headings(evidence: Evidence, over: str = "the start") -> list[str]:
    figures = (
        ["est. time", f"est. vs {over.removeprefix('the ')}", "est. roofline"]
        if evidence == "estimated"
        else ["time", "vs PyTorch", "roofline"]
    )
    return ["round", "idea", "verdict", *figures, "cost"]


def round_row(each: Round) -> list[str]:
    judged = each.judged
    return [
        str(each.number),
        one_line(each.proposed.idea, 100),
        ("PyTorch's" if each.is_pytorchs else each.outcome)
        + ", best" * (judged.improved and each.number > 0)
        + ", disturbed" * judged.disturbed,
        time_with_interval(judged.time_us, judged.interval_us),
        f"{judged.speedup:.2f}x" if judged.speedup else "",
        f"{judged.roofline_share:.0%}" if judged.roofline_share else "",
        format_cost(each.proposed.usage.cost_usd),
    ]


def rounds_table(run: Run, only: list[Round] | None = None) -> Table:
    rows = [round_row(each) for each in (run.rounds if only is None else only)]
    return round_headings(run.info.evidence, yardstick(run)), rows


def plan(each: Round) -> str:
    """Returns a round's plan with hard-wrapped lines joined, so that it can be rewrapped. Lists and code are kept."""
    return re.sub(r"(?<=[^\n]{70})\n(?=[A-Za-z])", " ", each.proposed.plan)


def yardstick(run: Run) -> str:
    """Returns the name of what the run's speedups are relative to."""
    if run.info.evidence == "measured":
        return "PyTorch"
    return f"round {run.first_passing.number}" if run.first_passing and run.first_passing.number else "the start"


def round_result(run: Run, each: Round) -> str:
    """Returns a round's outcome as one sentence."""
    judged = each.judged
    if judged.verdict is None:
        return f"The reply held no kernel ({each.outcome})."
    if each.is_pytorchs:
        return _PYTORCHS
    if judged.same_as is not None:
        return f"The same code as in round {judged.same_as}."
    if judged.verdict == "unverified":
        return "It is unverified: it may be right, but only a GPU can judge it."
    if judged.verdict != "pass":
        return f"The verdict is {judged.verdict}."
    time = f"{judged.evidence.capitalize()}: {time_with_interval(judged.time_us, judged.interval_us)}"
    if each is run.first_passing and judged.evidence == "estimated":
        return f"{time}."
    standing = "the best so far" if judged.improved else "no gain"
    return f"{time}, {judged.speedup or 0:.2f}x {yardstick(run)}, {standing}.{_DISTURBED * judged.disturbed}"


def environment_table(run: Run) -> Table:
    info, settings = run.info, run.settings
    facts = {"GPU": info.gpu.name + " (the target; not present)" * (info.evidence == "estimated"), **info.gpu_state}
    facts |= {"agent": settings.agent, "language": settings.language, "effort": settings.effort, "seed": settings.seed}
    facts |= {
        "allow": ", ".join(info.allow),
        "hint": settings.hint or "",
        "started": info.started[:10],
        **info.versions,
    }
    facts |= {"git commit": (info.git_commit or "")[:12], "problem's hash": info.problem_sha256[:12]}
    return ["what", "value"], [[name, str(value)] for name, value in facts.items() if value != ""]


def roofline(place: Roofline) -> str:
    unit = "TFLOP/s" if place.bound == "compute" else "GB/s"
    best = "the device's own best is" if place.bound == "compute" else "the device's copy reaches"
    reached = f"; {best} {place.measured_ceiling:.0f}" if place.measured_ceiling else ""
    return f"{place.share:.{int(place.share < 0.01)}%} ({place.achieved:.0f} of {place.data_sheet:.0f} {unit}{reached})"


def shapes_table(evaluation: Evaluation) -> Table:
    measured = evaluation.evidence == "measured"
    rows = [
        [
            format_shape(each.shape),
            format_config(each.config),
            time_with_interval(each.time_us, each.interval_us),
            roofline(each.roofline),
        ]
        + ([f"{each.speedup:.2f}x {each.baseline}"] if measured else [])
        for each in evaluation.shapes
    ]
    figures = ["time", "roofline", "vs fastest baseline"] if measured else ["est. time", "est. roofline"]
    return ["shape", "config", *figures], rows


def fits_table(fits: list[Fit]) -> Table:
    def most(fit: Fit, figure: str) -> str:
        return str(max((getattr(kernel, figure) for kernel in fit.kernels), default=""))

    def why_not(fit: Fit) -> str:
        return one_line(re.sub(r"^At the timed shape .*?: ", "", fit.reason).partition("\n")[0], 130)

    rows = [
        [
            fit.gpu,
            "yes" if fit.fits else "no",
            most(fit, "registers"),
            most(fit, "spill_bytes"),
            most(fit, "shared_bytes"),
            why_not(fit),
        ]
        for fit in fits
    ]
    return ["gpu", "fits", "registers", "spill bytes", "shared bytes", "why not"], rows


def speed(evaluation: Evaluation, over: str = "the starting kernel") -> str:
    """Returns one sentence that gives a timed evaluation's time and speedup."""
    time = time_with_interval(evaluation.time_us, evaluation.interval_us)
    if evaluation.evidence == "estimated":
        gain = f", {evaluation.speedup:.2f}x {over} by the same model" if evaluation.speedup not in (None, 1) else ""
        time += likely(evaluation.range_us) + gain
        return f"Estimated for the {evaluation.gpu} by a cost model, not measured: {time}.{_own_share(evaluation)}"
    low, high = evaluation.speedup_interval or (0, 0)
    return (
        f"Measured on the {evaluation.gpu}: {time}, {evaluation.speedup:.2f}x the fastest PyTorch baseline "
        f"(95% interval {low:.2f} to {high:.2f}).{_own_share(evaluation)}{_DISTURBED * evaluation.disturbed}"
    )


def likely(range_us: Interval | None) -> str:
    return f" (likely {format_time(range_us[0])} to {format_time(range_us[1])})" if range_us else ""


def are_tied(one: Evaluation | EstimatedTime, other: Evaluation | EstimatedTime) -> bool:
    """Returns whether the cost model cannot tell two kernels apart: either's estimate lies in the other's range."""
    pairs = ((a.time_us, b.range_us) for a, b in ((one, other), (other, one)))
    return any(time_us and range_us and range_us[0] <= time_us <= range_us[1] for time_us, range_us in pairs)


def against_torch_compile(run: Run) -> str:
    """Returns a sentence on whether an estimated winner is worth shipping, or nothing."""
    theirs, ours = run.info.torch_compile, run.result
    if not (theirs and ours and ours.time_us and ours.range_us):
        return ""
    ratio = theirs.time_us / ours.time_us
    verdict = "tied with it" if are_tied(ours, theirs) else "faster" if ratio > 1 else "slower"
    return (
        f"What torch.compile would run is estimated at {format_time(theirs.time_us)}{likely(theirs.range_us)}, so the "
        f"best kernel is {verdict}, at {ratio:.2f}x its speed."
    )


def ties(run: Run) -> str:
    """Returns a sentence that names the rounds which the cost model cannot tell from the best, or nothing."""
    best, numbers = run.best and run.evaluation(run.best.number), []
    for each in run.rounds if best and best.range_us else []:
        other = EstimatedTime(time_us=each.judged.time_us or 0, range_us=(0, 0))
        if best and each is not run.best and each.judged.same_as is None and are_tied(best, other):
            numbers.append(str(each.number))
    listed = ", ".join(numbers[:8]) + f" and {len(numbers) - 8} more" * (len(numbers) > 8)
    return f"The model cannot tell it from round{'s' * (len(numbers) > 1)} {listed}: they are tied." * bool(numbers)


def _own_share(evaluation: Evaluation) -> str:
    if evaluation.own_share in (None, 1) or not keeps_libraries(evaluation.allow):
        return ""
    return f" Its own kernels take {evaluation.own_share:.0%} of that time, and PyTorch's the rest."


def compiled_estimate(compiled: Compilation) -> str:
    if compiled.estimate_us is None:
        return ""
    each = "; ".join(f"{format_time(time_us)} with {name}" for name, time_us in compiled.estimates_us.items())
    parts = f", the geometric mean of {each}" * (len(compiled.estimates_us) > 1)
    return f"Estimated by a cost model, with no search and not measured: {format_time(compiled.estimate_us)}{parts}."


def rules(allow: Sequence[str]) -> str:
    """Returns a sentence on what candidates may do beyond the strict rules, or nothing."""
    return f"A candidate may {'; '.join(f'{ALLOWS[name]} ({name})' for name in allow)}." if allow else ""


def conclusion(run: Run) -> list[str]:
    """Returns lines that say why the run stopped, which kernel won, and what the run cost."""
    if run.is_open:
        lines = ["Open: it is waiting for `workbench submit`, until `workbench stop` closes it."]
    elif run.stopped:
        lines = [f"Stopped ({run.stopped.reason}): {run.stopped.detail}"]
    else:
        lines = ["Not finished: it is running, or was killed."]
    best, first, result = run.best, run.first_passing, run.result
    if best and first and result:
        name = (
            "The best kernel is the starting one." if best.number == 0 else f"The best kernel is round {best.number}'s."
        )
        if result.verdict == "pass":
            figures = speed(result, f"round {first.number}" if first.number else "the starting kernel")
            lines.append(" ".join(filter(None, [name, figures, ties(run), against_torch_compile(run)])))
        else:
            lines.append(f"{name} Do not ship it: timed again, it got the verdict {result.verdict}. {result.reason}")
    else:
        lines.append("No kernel has passed." + f" {_PYTORCHS}" * run.starts_from_pytorch)
    if (usage := run.usage).input_tokens:
        known = f", of which the workbench paid {format_cost(run.paid_usd)}" * (
            usage.cost_usd is None and run.paid_usd > 0
        )
        lines.append(
            f"Tokens: {usage.input_tokens:,} in ({usage.cache_read_tokens:,} from the cache), "
            f"{usage.output_tokens:,} out. Cost: {format_cost(usage.cost_usd)}{known}."
        )
    return lines


def state(run: Run) -> str:
    """Returns a word for the column that says whether a run has stopped, and why."""
    return "open" if run.is_open else run.stopped.reason if run.stopped else "not yet"


def lines_table(lines: Sequence[HotLine], most: int = 6) -> Table:
    """Returns the costliest lines. The heading says whether the shares are estimated, or sampled by ncu."""
    share = "ncu share" if any(each.source == "counters" for each in lines) else "est. share"
    rows = [
        [f"{each.file}:" * bool(each.file) + str(each.line), f"{each.share:.0%}", one_line(each.code, 70), each.why]
        for each in lines[:most]
    ]
    return ["line", share, "code", "why"], rows


def unexplained(share: float | None) -> str:
    if share is None:
        return ""
    return (
        f"The findings leave {share:.0%} of the distance to the roofline unexplained. That includes the launch, and "
        "the gap between the data sheet's peak and what a GPU sustains."
    )
