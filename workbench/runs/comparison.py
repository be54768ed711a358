"""Compares two kernels, from one run or from two. Times that cannot be compared get no ratio."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from workbench.records import Evaluation, Finding, HotLine, KernelInfo, Record
from workbench.runs import wording
from workbench.runs.environment import COST_MODEL
from workbench.runs.reader import Run
from workbench.runs.schema import Round
from workbench.text import format_shape, shape_names

INSTRUCTIONS_SHOWN = 8


@dataclass(frozen=True)
class Side:
    run: Run
    round: Round

    @cached_property
    def evaluation(self) -> Evaluation | None:
        return self.run.result if self.round is self.run.best else self.run.evaluation(self.round.number)


class FigureChange(Record):
    what: str
    before: str
    after: str
    change: str = ""

    @property
    def row(self) -> list[str]:
        return [self.what, self.before, self.after, self.change]


class KernelComparison(Record):
    names: tuple[str, str]
    speedup: float | None
    """The speedup of the second kernel over the first, or None if their times cannot be compared."""
    summary: str
    figures: list[FigureChange]
    shapes: list[FigureChange]
    instructions: list[FigureChange]
    """The instructions whose count in the machine code differs, the greatest difference first."""
    counters: list[FigureChange]
    findings_gone: list[Finding]
    findings_new: list[Finding]
    lines_before: list[HotLine] = []
    lines_after: list[HotLine] = []

    def table(self, heading: str, changes: list[FigureChange]) -> wording.Table:
        return [heading, *self.names, "change"], [each.row for each in changes]

    def tables(self) -> list[wording.Table]:
        most = f", {INSTRUCTIONS_SHOWN} of {len(self.instructions)}" * (len(self.instructions) > INSTRUCTIONS_SHOWN)
        parts = {
            "figure": self.figures,
            "shape": self.shapes,
            f"instructions{most}": self.instructions[:INSTRUCTIONS_SHOWN],
            "ncu counter": self.counters,
        }
        return [self.table(heading, changes) for heading, changes in parts.items() if changes]


def conditions(run: Run) -> dict[str, str]:
    """Returns what two runs must share for their figures to be compared."""
    info = run.info
    model = info.versions.get(COST_MODEL, f"that of {info.git_commit or info.started}")
    shared = {"problems": info.problem_sha256, "kinds of evidence": info.evidence, "GPUs": info.gpu.name}
    return shared | ({"cost models": model} if info.evidence == "estimated" else {})


def speedup_between(before: Evaluation, after: Evaluation) -> tuple[float, bool]:
    """Returns the speedup and whether it is within the noise. Measured kernels are compared through their baselines."""
    if not (before.speedup_interval and after.speedup_interval):
        return (before.time_us or 0) / (after.time_us or 1), False
    lows, highs = zip(before.speedup_interval, after.speedup_interval, strict=True)
    return (after.speedup or 0) / (before.speedup or 1), max(lows) <= min(highs)


def lineage(before: Side, after: Side) -> list[Round]:
    """Returns the rounds that lead from `before` to `after`, or only `after`'s if it does not descend from `before`."""
    steps = [after.round]
    while before.run is after.run and (parent := steps[-1].proposed.parent) is not None:
        if parent == before.round.number:
            return steps[::-1]
        steps.append(after.run.round(parent))
    return [after.round]


def compare(before: Side, after: Side) -> KernelComparison:
    prefixes = ("", "") if before.run is after.run else ("A ", "B ")
    names = (f"{prefixes[0]}round {before.round.number}", f"{prefixes[1]}round {after.round.number}")
    old, new = (
        side.evaluation or Evaluation(verdict="error", reason="", evidence=side.run.info.evidence, gpu="")
        for side in (before, after)
    )
    ours, theirs = conditions(before.run), conditions(after.run)
    unlike = next((name for name in ours if ours[name] != theirs.get(name)), None)
    both_timed, speedup = bool(old.time_us and new.time_us), None
    if not both_timed:
        summary = f"Not compared in time: {names[bool(old.time_us)]} did not pass."
    elif unlike:
        summary = f"Not compared in time: the two runs have different {unlike}."
    else:
        speedup, is_noise = speedup_between(old, new)
        how = "Estimated, not measured" if new.evidence == "estimated" else "Measured, each beside its baseline"
        summary = f"{how}: {speedup:.2f}x the speed of {names[0]}{', which is within the noise' * is_noise}."
        summary += " The model cannot tell them apart: they are tied." * wording.are_tied(old, new)
    verdicts = [FigureChange(what="verdict", before=old.verdict, after=new.verdict)] * (not both_timed)
    ids = [{finding.id for finding in each.findings} for each in (old, new)]
    return KernelComparison(
        names=names,
        speedup=speedup,
        summary=summary,
        figures=verdicts + _times(old, new, alike=not unlike) + _resources(old.kernels, new.kernels),
        shapes=_shapes(old, new) if speedup else [],
        instructions=_instructions(old.kernels, new.kernels),
        counters=_counters(old, new),
        findings_gone=[each for each in old.findings if both_timed and each.id not in ids[1]],
        findings_new=[each for each in new.findings if both_timed and each.id not in ids[0]],
        lines_before=old.lines,
        lines_after=new.lines,
    )


def _percent(before: float | None, after: float | None) -> str:
    return f"{after / before - 1:+.1%}" if before and after and before != after else ""


def _times(old: Evaluation, new: Evaluation, *, alike: bool) -> list[FigureChange]:
    """Returns the rows for time, speedup and roofline share. Estimates and measurements never share a row."""
    rows: list[FigureChange] = []
    for evidence in dict.fromkeys([old.evidence, new.evidence]):
        sides = [each if each.evidence == evidence and each.time_us else None for each in (old, new)]
        est = "est. " * (evidence == "estimated")
        figures: list[tuple[str, str, Callable[[Evaluation], str]]] = [
            (f"{est}time", "time_us", lambda each: wording.time_with_interval(each.time_us, each.interval_us)),
            (f"{est}roofline", "", lambda each: f"{each.roofline_share:.0%}"),
        ]
        if evidence == "measured":
            figures.insert(1, ("vs PyTorch", "speedup", lambda each: f"{each.speedup:.2f}x"))
        for what, field, written in figures if any(sides) else []:
            before, after = (written(each) if each else "" for each in sides)
            change = _percent(*(getattr(each, field, None) for each in sides)) if alike else ""
            rows.append(FigureChange(what=what, before=before, after=after, change=change))
    return rows


def _resources(old: list[KernelInfo], new: list[KernelInfo]) -> list[FigureChange]:
    """Returns the rows for registers, spills, shared memory and occupancy, each the worst over kernels and configs."""
    rows = []
    for what, field, worst, style in (
        ("registers", "registers", max, ","),
        ("spill bytes", "spill_bytes", max, ","),
        ("shared bytes", "shared_bytes", max, ","),
        ("occupancy", "occupancy", min, ".0%"),
    ):
        before, after = (worst((getattr(kernel, field) for kernel in each), default=None) for each in (old, new))
        texts = ["" if value is None else format(value, style) for value in (before, after)]
        change = format(after - before, f"+{style}") if before is not None and after not in (None, before) else ""
        rows.append(FigureChange(what=what, before=texts[0], after=texts[1], change=change))
    cores = [("yes" if any(k.tensor_cores for k in each) else "no") if each else "" for each in (old, new)]
    return [*rows, FigureChange(what="tensor cores", before=cores[0], after=cores[1])] if old or new else []


def _shapes(old: Evaluation, new: Evaluation) -> list[FigureChange]:
    rows = []
    names = shape_names([each.shape for each in new.shapes])
    for name, before, after in zip(names, old.shapes, new.shapes, strict=False):
        times = [wording.time_with_interval(each.time_us, each.interval_us) for each in (before, after)]
        what = f"{name}, est." if new.evidence == "estimated" else name
        rows.append(
            FigureChange(what=what, before=times[0], after=times[1], change=_percent(before.time_us, after.time_us))
        )
        for key in before.config | after.config:
            values = [str(each.config.get(key, "")) for each in (before, after)]
            rows += [FigureChange(what=f"· {key}", before=values[0], after=values[1])] * (values[0] != values[1])
    return rows if len(rows) > 1 else []


def _instructions(old: list[KernelInfo], new: list[KernelInfo]) -> list[FigureChange]:
    """Returns the instruction counts that differ. A kernel with several configs counts once, with its first."""
    if not (old and new):
        return []
    before, after = (
        sum((Counter(mix) for mix in {kernel.name: kernel.instructions for kernel in each[::-1]}.values()), Counter())
        for each in (old, new)
    )
    differences = {name: after[name] - before[name] for name in sorted(before | after) if after[name] != before[name]}
    return [
        FigureChange(what=name, before=str(before[name]), after=str(after[name]), change=f"{differences[name]:+}")
        for name in sorted(differences, key=lambda name: -abs(differences[name]))
    ]


def _counters(old: Evaluation, new: Evaluation) -> list[FigureChange]:
    """Compares the ncu counters of each side's longest kernel. ncu profiles one shape, which may differ by side."""
    sides = [each.counters[0] if each.counters else None for each in (old, new)]
    if not any(sides):
        return []
    kernels, shapes = zip(
        *((each.kernel, format_shape(each.shape)) if each else ("", "") for each in sides), strict=True
    )
    values = [each.values if each else {} for each in sides]
    labels = {"kernel": kernels, "shape": shapes}
    rows = [
        FigureChange(what=what, before=pair[0], after=pair[1]) for what, pair in labels.items() if pair[0] != pair[1]
    ]
    for name in values[0] | values[1]:
        before, after = (f"{each[name]:.4g}" if name in each else "" for each in values)
        change = _percent(values[0].get(name), values[1].get(name)) if shapes[0] == shapes[1] else ""
        rows.append(FigureChange(what=name, before=before, after=after, change=change))
    return rows
