"""Draws small SVG charts. They are a few readable lines in a diff, follow the reader's theme, and have tooltips."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from markupsafe import Markup

from workbench.pages.frame import HERE, render

WIDTH, LEFT, RIGHT, TOP, BOTTOM = 480, 60, 466, 34, 240
LEGEND_TOP, LEGEND_ROW, LETTER_WIDTH = 292, 17, 7.2
MARGIN = 0.06
"""The fraction of an axis's range that is left empty at each end."""


class Point(NamedTuple):
    x: float
    y: float
    tooltip: str = ""
    interval: tuple[float, float] | None = None
    label: str = ""
    link: str = ""
    """An anchor in the page that holds the chart."""


@dataclass(frozen=True)
class Series:
    name: str
    points: list[Point]
    colour: str = "c0"
    """The colour's name: c0 to c5, `grey` or `red`."""
    line: Literal["solid", "dashed", "steps"] | None = None
    marker: Literal["dot", "ring", "cross"] | None = "dot"


@dataclass(frozen=True)
class Axis:
    label: str
    log: bool = False
    whole: bool = False
    """Whether only whole numbers get a tick."""
    write: Callable[[float], str] = field(default="{:,g}".format)


class _Scale:
    def __init__(self, axis: Axis, values: list[float], start: float, end: float) -> None:
        self._warp = math.log10 if axis.log else float
        low, high = (self._warp(min(values)), self._warp(max(values))) if axis.log else (0.0, max(values) or 1.0)
        spare = MARGIN * (high - low) or 0.3
        self._low, self._high, self._start, self._end = low - spare * (axis.log or axis.whole), high + spare, start, end
        ticks = _log_ticks(10**self._low, 10**self._high) if axis.log else _ticks(0, self._high, axis.whole)
        self.ticks = [(self(tick), axis.write(tick)) for tick in ticks]

    def __call__(self, value: float) -> float:
        share = (self._warp(value) - self._low) / (self._high - self._low)
        return round(self._start + share * (self._end - self._start), 1)


def _ticks(low: float, high: float, whole: bool = False) -> list[float]:
    least = max((high - low) / 7, whole)
    unit = 10.0 ** math.floor(math.log10(least))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= least)
    return [step * count for count in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _log_ticks(low: float, high: float) -> list[float]:
    if high < 10 * low:
        return _ticks(low, high)
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    factors = (1, 2, 5) if high < 500 * low else (1,)
    return [tick for power in powers for factor in factors if low <= (tick := factor * 10.0**power) <= high]


def svg(title: str, x: Axis, y: Axis, series: list[Series], *, inline: bool) -> Markup:
    """Returns the chart's SVG, to embed in a page if `inline`, or else as a file. A linear axis starts at zero."""
    series = [each for each in series if each.points]
    points = [point for each in series for point in each.points]
    across = _Scale(x, [point.x for point in points], LEFT, RIGHT)
    up = _Scale(y, [value for point in points for value in (point.y, *(point.interval or ()))], BOTTOM, TOP)
    legend: list[tuple[Series, int, int]] = []
    left, top = 14.0, LEGEND_TOP
    for each in (each for each in series if each.name):
        width = 38 + LETTER_WIDTH * len(each.name)
        if legend and left + width > WIDTH:
            left, top = 14.0, top + LEGEND_ROW
        legend.append((each, round(left), top))
        left += width
    frame = {"width": WIDTH, "height": top + 12, "left": LEFT, "right": RIGHT, "top": TOP, "bottom": BOTTOM}
    drawing = {"title": title, "x": x, "y": y, "across": across, "up": up, "series": series, "legend": legend}
    return Markup(render(HERE / "chart.svg.j2", inline=inline, **frame, **drawing))
