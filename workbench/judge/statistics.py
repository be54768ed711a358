"""Computes times, confidence intervals and speedups from samples that were taken in alternating blocks."""

import math
from collections.abc import Sequence
from statistics import fmean, median, stdev

from scipy.special import stdtrit

from workbench.records import Interval, Timing

SETTLED = 0.03
RESOLUTION_US = 0.032  # The resolution of CUDA events. Times are clamped to it, because zero has no logarithm.


def _interval(logs: Sequence[float]) -> tuple[float, Interval]:
    """Returns the geometric mean and its 95% Student's t interval. Logarithms are used as timing noise is relative."""
    centre, half = fmean(logs), float(stdtrit(len(logs) - 1, 0.975)) * stdev(logs) / math.sqrt(len(logs))
    return math.exp(centre), (math.exp(centre - half), math.exp(centre + half))


def _logs(blocks: Sequence[Sequence[float]]) -> list[float]:
    """Returns the log of each block's median. Samples in a block share a clock speed, so they are not independent."""
    return [math.log(max(median(block), RESOLUTION_US)) for block in blocks]


def timing(blocks: list[list[float]]) -> Timing:
    time_us, interval_us = _interval(_logs(blocks))
    return Timing(time_us=time_us, interval_us=interval_us, samples_us=blocks)


def speedup(baseline: list[list[float]], candidate: list[list[float]]) -> tuple[float, Interval]:
    """Returns the speedup and its interval from paired blocks, so that clock drift that affects both cancels."""
    return _interval([theirs - ours for theirs, ours in zip(_logs(baseline), _logs(candidate), strict=True)])


def has_settled(blocks: Sequence[Sequence[float]]) -> bool:
    last = _logs(blocks[-3:])
    return len(last) == 3 and max(last) - min(last) < SETTLED


def overall(values: Sequence[float], weights: Sequence[float]) -> float:
    return math.exp(fmean([math.log(v) for v in values], weights))


def overall_interval(intervals: Sequence[Interval | None], weights: Sequence[float]) -> Interval | None:
    """Returns the geometric means of the bounds, which are valid however the shapes' errors are correlated."""
    known = [interval for interval in intervals if interval]
    if len(known) < len(intervals):
        return None
    return overall([low for low, _ in known], weights), overall([high for _, high in known], weights)
