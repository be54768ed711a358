"""Renders the timeline page that `--html` writes. Its size does not grow with the trace's."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from workbench.pages import frame
from workbench.profiling.timeline import comparison, events, wording
from workbench.profiling.timeline.analysis import Part, TimelineAnalysis
from workbench.profiling.timeline.bottleneck import duration
from workbench.profiling.timeline.comparison import TimelineComparison
from workbench.profiling.timeline.host_rules import WAIT
from workbench.profiling.timeline.lane import COLLECTIVE, Lane
from workbench.profiling.timeline.spans import Spans
from workbench.text import one_line

WIDTH, HEIGHT, GAPS_LISTED, STEPS_DRAWN, CHARTS_DRAWN = 1200, 20, 5, 40, 16


@dataclass
class Track:
    name: str
    colour: str
    outline: str
    share: float


@dataclass
class Chart:
    title: str
    ticks: list[str]
    steps: list[tuple[float, float, str]]
    """Each step's start and width, in percent of the chart, and its duration as text."""
    tracks: list[Track]
    gaps: list[list[str]] = field(default_factory=list)
    gap_places: list[float] = field(default_factory=list)


class Charts(list[Chart]):
    def add(self, part: Part, lane: Lane) -> None:
        if len(self) < CHARTS_DRAWN and lane.last > lane.first:
            self.append(_chart(f"{part.label} in {part.file}", lane))


def render(name: str, analysis: TimelineAnalysis, charts: Charts, change: TimelineComparison | None) -> str:
    return frame.render(
        Path(__file__).with_name("page.html.j2"),
        name=name,
        analysis=analysis,
        charts=charts,
        change=change,
        changes=comparison.table(change) if change else None,
        wording=wording,
        view_box=f"0 0 {WIDTH} {HEIGHT}",
    )


def _chart(title: str, lane: Lane) -> Chart:
    calls, length = lane.calls, lane.last - lane.first
    rows = [
        ("DataLoader", "other", calls.spans((calls.loader[:-1] >= 0) & lane.is_ours)),
        ("operators", "accent", calls.spans((calls.events.kind == events.OPERATOR) & lane.is_ours)),
        ("host waits", "warn", calls.spans(calls.named(WAIT) & lane.is_ours)),
    ]
    if lane.device is not None:
        rows += [
            ("GPU kernels", "good", lane.compute),
            ("NCCL", "other", lane.spans(lane.named(COLLECTIVE))),
            ("copies", "warn", lane.spans(lane.gpu.kind != events.KERNEL)),
            ("start-up", "muted", lane.start_up),
            ("GPU idle", "bad", lane.idle),
        ]
    steps = lane.steps[np.arange(min(len(lane.steps), STEPS_DRAWN))]
    chart = Chart(
        title,
        [duration(length * quarter / 4) if quarter else "0" for quarter in range(5)],
        [
            (100 * (start - lane.first) / length, 100 * time_ns / length, duration(time_ns))
            for start, time_ns in zip(steps.start, steps.duration, strict=True)
        ],
        [_track(name, colour, spans, lane) for name, colour, spans in rows if spans.total],
    )
    longest = np.argsort(-lane.idle.duration)[: 0 if lane.device is None else GAPS_LISTED]
    for number, row in enumerate(longest, 1):
        gap = lane.idle[np.array([row])]
        start, time_ns = int(gap.start[0]) - lane.first, gap.total
        chart.gaps.append([str(number), duration(start), duration(time_ns), *_during(lane, gap)])
        chart.gap_places.append(100 * (start + time_ns / 2) / length)
    return chart


def _track(name: str, colour: str, spans: Spans, lane: Lane) -> Track:
    """Draws spans as an SVG path. Each column's height is the fraction of its time that the spans cover."""
    edges = np.linspace(lane.first, lane.last, WIDTH + 1).astype(np.int64)
    covered = spans.within(edges[:-1], edges[1:])
    tops = HEIGHT - np.ceil(HEIGHT * covered / np.diff(edges).clip(1)).astype(int)
    turns = "".join(f"H{x}V{tops[x]}" for x in np.flatnonzero(np.diff(tops, prepend=HEIGHT)))
    return Track(name, colour, f"M0 {HEIGHT}{turns}H{WIDTH}V{HEIGHT}Z", covered.sum() / (lane.last - lane.first))


def _during(lane: Lane, gap: Spans) -> tuple[str, str]:
    """Returns the name and source location of the innermost call that covers most of an idle gap."""
    calls = lane.calls
    thread = np.r_[calls.events.thread, -1][lane.launch[lane.work_after(gap)[0]]]
    covers = 2 * gap.within(calls.events.start, calls.events.end) > gap.total
    rows = np.flatnonzero(covers & (calls.events.thread == thread))[-1:]
    if not len(rows):
        return "no single recorded call", ""
    name = "the DataLoader" if calls.loader[rows[0]] >= 0 else one_line(calls.name(rows[0]), 80)
    return name, calls.location(rows) or ""
