"""Gives a candidate and its baselines the same duty cycle, so that none is timed on a cooler GPU than another."""

from collections.abc import Mapping
from statistics import median
from typing import TypeVar

from workbench.harness.replies import MAX_SPIN_US, Timed
from workbench.judge.statistics import RESOLUTION_US

Name = TypeVar("Name")


def spins_us(latest: Mapping[Name, Timed]) -> dict[Name, float]:
    """Returns how long the GPU is to spin in the calls of the candidate and of each baseline, from their latest blocks.

    The one that needs the most spin for each microsecond of its work sets the ratio for all.
    """
    times_us = {name: max(median(timed.samples_us), RESOLUTION_US) for name, timed in latest.items()}
    ratio = max(timed.least_spin_us / times_us[name] for name, timed in latest.items())
    return {name: min(ratio * time_us, MAX_SPIN_US) for name, time_us in times_us.items()}
