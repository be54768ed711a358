"""Writes report.html, which shows a run on one self-contained page."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from workbench.pages.frame import render
from workbench.records import Evaluation, Interval, ShapeResult
from workbench.reports.listing import Line, hunks
from workbench.runs import edits, wording
from workbench.runs.charts import charts
from workbench.runs.comparison import KernelComparison, Side, compare
from workbench.runs.reader import Run
from workbench.runs.schema import Round
from workbench.runs.writer import edited_problem, write_file, write_readme
from workbench.text import format_config, format_cost, format_shape, format_time, shorten

TEMPLATES = Path(__file__).parent / "pages"
TEXT_CHARACTERS = 60_000
"""The most characters shown of a reply or a kernel. The run's folder has the full text."""


@dataclass(frozen=True)
class RoundSection:
    """The report's section on one round, which compares its kernel with the one that it started from."""

    round: Round
    evaluation: Evaluation | None
    comparison: KernelComparison | None
    hunks: list[list[Line]]
    reply: str


class Bar(NamedTuple):
    name: str
    time_us: float
    interval_us: Interval | None
    is_best: bool = False
    range_us: Interval | None = None


def write_report(run: Run) -> Path:
    """Writes report.html, rewrites the README and its charts, and returns the report's path."""
    path = run.folder / "report.html"
    write_file(path, page(run))
    write_readme(run)
    return path


def notices(run: Run) -> list[str]:
    """Returns a notice for the problem and for each kernel that was edited or removed after it was judged."""
    return ["The problem has been edited since the run."] * bool(edited_problem(run)) + edits.notices(run, run.rounds)


def page(run: Run) -> str:
    first, best, result = run.first_passing, run.best, run.result
    result = result if result and result.verdict == "pass" else None
    start = run.evaluation(first.number) if first and first is not best else None
    starts: list[ShapeResult | None] = [*start.shapes] if start else [None] * len(result.shapes if result else [])
    return render(
        TEMPLATES / "report.html.j2",
        run=run,
        result=result,
        notices=notices(run),
        charts=charts(run, inline=True),
        pair=_step(run, best, first) if best and first is not best else None,
        shapes=[(each, _bars(each, old)) for each, old in zip(result.shapes, starts, strict=False)] if result else [],
        steps=[
            _step(run, each, None if each.proposed.parent is None else run.round(each.proposed.parent))
            for each in run.rounds
        ],
        spending=_spending(run),
        wording=wording,
        format_config=format_config,
        format_cost=format_cost,
        format_shape=format_shape,
        format_time=format_time,
    )


def _step(run: Run, each: Round, parent: Round | None) -> RoundSection:
    side, file = Side(run, each), run.file(each.number, "reply.md")
    old, new = (shorten((one and run.kernel(one.number)) or "", TEXT_CHARACTERS) for one in (parent, each))
    comparison = compare(Side(run, parent), side) if parent and each.outcome == "pass" else None
    hot = side.evaluation.lines if side.evaluation else []
    return RoundSection(
        round=each,
        evaluation=side.evaluation,
        comparison=comparison,
        hunks=hunks(old, new, comparison.lines_before if comparison else [], hot) if new else [],
        reply=shorten(file.read_text("utf-8-sig", errors="replace"), TEXT_CHARACTERS) if file.exists() else "",
    )


def _bars(best: ShapeResult, start: ShapeResult | None) -> list[Bar]:
    bars = [Bar("the best kernel", best.time_us, best.interval_us, True, best.range_us)]
    bars += [Bar("the first kernel", start.time_us, start.interval_us, range_us=start.range_us)] if start else []
    return bars + [Bar(name, timing.time_us, timing.interval_us) for name, timing in best.baselines.items()]


def _spending(run: Run) -> wording.Table:
    """Tabulates the tokens, cost and minutes of each improvement, including the fruitless rounds before it."""
    rows, since, before = [], [], None
    for each in run.rounds:
        since.append(each)
        if each.judged.improved or each is run.rounds[-1]:
            usage, speedup = [one.proposed.usage for one in since], each.judged.speedup
            costs = [one.cost_usd for one in usage]
            gain = (f"{speedup / before - 1:+.1%}" if speedup and before else "") if each.judged.improved else "none"
            rows.append(
                [
                    " to ".join(dict.fromkeys([str(since[0].number), str(each.number)])),
                    f"{sum(one.input_tokens for one in usage):,}",
                    f"{sum(one.output_tokens for one in usage):,}",
                    format_cost(None if None in costs else sum(filter(None, costs))),
                    f"{sum(one.proposed.seconds + one.judged.seconds for one in since) / 60:.1f}",
                    gain,
                ]
            )
            since, before = [], speedup
    gained = "est. gain in speed" if run.info.evidence == "estimated" else "gain in speed"
    return ["rounds", "tokens in", "tokens out", "cost", "minutes", gained], rows
