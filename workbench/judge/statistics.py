"""Times, intervals and speedups from samples that were taken in alternating blocks."""

import math
from collections.abc import Sequence
from statistics import fmean, median, stdev

from scipy.special import stdtrit

from workbench.records import Interval, Timing

SETTLED = 0.03
RESOLUTION_US = 0.032  # Of CUDA's events. A reading of zero would have no logarithm.


def _interval(logs: Sequence[float]) -> tuple[float, Interval]:
    """Student's 95% interval, on logarithms because noise in a time is relative."""
    centre, half = fmean(logs), float(stdtrit(len(logs) - 1, 0.975)) * stdev(logs) / math.sqrt(len(logs))
    return math.exp(centre), (math.exp(centre - half), math.exp(centre + half))


def _logs(blocks: Sequence[Sequence[float]]) -> list[float]:
    """Samples in a block share a clock speed and are not independent, so each block counts once, by its median."""
    return [math.log(max(median(block), RESOLUTION_US)) for block in blocks]


def timing(blocks: list[list[float]]) -> Timing:
    time_us, interval_us = _interval(_logs(blocks))
    return Timing(time_us=time_us, interval_us=interval_us, samples_us=blocks)


def speedup(baseline: list[list[float]], candidate: list[list[float]]) -> tuple[float, Interval]:
    """Block by block, so that a drift that both saw cancels."""
    return _interval([theirs - ours for theirs, ours in zip(_logs(baseline), _logs(candidate), strict=True)])


def has_settled(blocks: Sequence[Sequence[float]]) -> bool:
    last = _logs(blocks[-3:])
    return len(last) == 3 and max(last) - min(last) < SETTLED


def overall(values: Sequence[float], weights: Sequence[float]) -> float:
    return math.exp(fmean([math.log(v) for v in values], weights))


def overall_interval(intervals: Sequence[Interval | None], weights: Sequence[float]) -> Interval | None:
    """The bounds are averaged, which holds however the shapes' errors are correlated."""
    known = [interval for interval in intervals if interval]
    if len(known) < len(intervals):
        return None
    return overall([low for low, _ in known], weights), overall([high for _, high in known], weights)
