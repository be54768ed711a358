"""Draws a run's charts, for its README and its report. Each title says whether it is measured or estimated."""

from itertools import accumulate

from markupsafe import Markup

from workbench.pages.chart import Axis, Point, Series, svg
from workbench.records import ShapeResult
from workbench.runs import wording
from workbench.runs.reader import Run
from workbench.runs.schema import Round
from workbench.text import one_line, shape_names

SHAPES_DRAWN = 6
Chart = tuple[str, Axis, Axis, list[Series]]
_ROUNDS = Axis("round", whole=True)


def charts(run: Run, *, inline: bool) -> dict[str, Markup]:
    """Returns the run's SVG charts by name. There are none before a kernel has passed."""
    if run.best is None:
        return {}
    drawn = {"speedup": _speedup(run), "roofline": _roofline(run)} | _spending(run)
    return {
        name: svg(f"{title} ({run.info.evidence})", x, y, series, inline=inline)
        for name, (title, x, y, series) in drawn.items()
    }


def _point(each: Round, x: float, y: float, figure: str) -> Point:
    tooltip = f"Round {each.number}, {figure}: {one_line(each.proposed.idea, 80)}"
    return Point(x, y, tooltip, link=f"round-{each.number}")


def _gain(each: Round, x: float) -> Point:
    speedup = each.judged.speedup or 0
    return _point(each, x, speedup, f"{speedup:.2f}x")._replace(interval=each.judged.speedup_interval)


def _speedup_axis(run: Run) -> Axis:
    return Axis(f"speedup over {wording.yardstick(run)}", write="{:g}x".format)


def _steps(winners: list[Point], end: float) -> list[Series]:
    reach = [*winners, winners[-1]._replace(x=end)]
    return [Series("", reach, line="steps", marker=None), Series("best so far", winners)]


def _speedup(run: Run) -> Chart:
    passing = [each for each in run.rounds if each.judged.speedup]
    # An unverified kernel has not failed, and has no time: it gets no point.
    lost = [each for each in run.rounds if each.outcome not in ("pass", "unverified") and not each.is_pytorchs]
    failed = [_point(each, each.number, 0, each.outcome) for each in lost]
    end = max(run.agent_rounds, 1)
    series = [
        Series("", [Point(0, 1), Point(end, 1)], "grey", "dashed", None),
        *_steps([_gain(each, each.number) for each in passing if each.judged.improved], run.agent_rounds),
        Series("no gain", [_gain(e, e.number) for e in passing if not e.judged.improved], "grey", marker="ring"),
        Series("failed", failed, "red", marker="cross"),
    ]
    return "Speedup by round", _ROUNDS, _speedup_axis(run), series


def _roofline(run: Run) -> Chart:
    """Draws the roofline. FLOPs and bytes are the problem's minimum, so a shape's arithmetic intensity is constant."""
    winners = [(each, run.evaluation(each.number)) for each in run.rounds if each.judged.improved]
    paths: list[list[tuple[Round, ShapeResult]]] = [
        list(path)
        for path in zip(*([(each, shape) for shape in found.shapes] for each, found in winners if found), strict=False)
    ][:SHAPES_DRAWN]
    names = [one_line(name, 60) for name in shape_names([path[0][1].shape for path in paths])]
    places = [path[-1][1].roofline for path in paths]
    peak_tflops = max((place.data_sheet for place in places if place.bound == "compute"), default=None)
    gbps = run.info.gpu.bandwidth_gbps
    # If every shape is memory-bound, the paths would overlap on a classic roofline, so they are plotted by round.
    is_classic = peak_tflops is not None and all(place.flops_per_byte for place in places)

    def placed(each: Round, result: ShapeResult) -> Point:
        place, figure = result.roofline, wording.roofline(result.roofline)
        if not is_classic:
            return _point(each, each.number, 100 * place.share, figure)
        label = str(each.number) if each is run.best or each is run.first_passing else ""
        return _point(each, place.flops_per_byte, place.tflops, figure)._replace(label=label)

    series = [
        Series(name, [placed(*step) for step in path], f"c{number}", "solid")
        for number, (name, path) in enumerate(zip(names, paths, strict=True))
    ]
    if not (is_classic and peak_tflops):
        name = "data sheet" if peak_tflops else f"data sheet: {gbps:,.0f} GB/s"
        roof = Series(name, [Point(0, 100), Point(max(run.agent_rounds, 1), 100)], "grey", "solid", None)
        return "The path to the roofline", _ROUNDS, Axis("% of the roofline"), [roof, *series]
    ridge = 1000 * peak_tflops / gbps
    marks = [ridge, *(place.flops_per_byte for place in places)]
    corners = [Point(x, min(peak_tflops, x * gbps / 1000)) for x in (min(marks) / 2, ridge, max(marks) * 1.5)]
    roof = Series(f"data sheet: {gbps:,.0f} GB/s, {peak_tflops:,.0f} TFLOP/s", corners, "grey", "solid", None)
    return "The path across the roofline", Axis("FLOPs per byte", log=True), Axis("TFLOP/s", log=True), [roof, *series]


def _spending(run: Run) -> dict[str, Chart]:
    """Returns the charts of speedup against tokens and dollars. A total that is unknown or zero gets no chart."""
    usage = [each.proposed.usage for each in run.rounds]
    amounts = {
        "tokens": (Axis("thousands of tokens, in and out"), [(e.input_tokens + e.output_tokens) / 1000 for e in usage]),
        "dollars": (Axis("dollars", write="${:g}".format), [e.cost_usd or 0 for e in usage if run.cost_usd]),
    }
    drawn = {}
    for name, (axis, each_round) in amounts.items():
        if any(each_round):
            spent = list(accumulate(each_round))
            winners = [_gain(each, x) for each, x in zip(run.rounds, spent, strict=True) if each.judged.improved]
            drawn[name] = (f"Gain against {name}", axis, _speedup_axis(run), _steps(winners, spent[-1]))
    return drawn
