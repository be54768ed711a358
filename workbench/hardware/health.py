"""Watches a GPU for throttling and other processes during a timing, and repeats a timing that was disturbed."""

import time
from collections.abc import Callable
from typing import TypeVar

import psutil

from workbench.hardware.nvml import Card, Reading
from workbench.records import Health

Result = TypeVar("Result")
MAX_ATTEMPTS = 3
IDLE_PERCENT = 10
"""GPU utilization below which the GPU counts as idle. A desktop drawn by the same card takes a few percent."""
SETTLE_S = 2.2
"""Seconds to wait for our own work to drop out of NVML's utilization, which takes two of its samples."""
HARMLESS = {"power cap"}
"""Throttle reasons that do not spoil a timing. A big GPU under load always hits its power cap, in production too."""


def watched(card: Card, timing: Callable[[Callable[[], None]], Result]) -> tuple[Result, Health | None]:
    """Runs `timing` until it is undisturbed or MAX_ATTEMPTS is reached, and returns the last result and its Health.

    `timing` gets a function to call after each block of samples. The caller must hold the GPU's lock.
    """
    if card.unread:
        return timing(lambda: None), None
    readings: list[Reading] = []
    attempts, busy_before = 0, _others_busy_percent(card)
    while True:
        readings.clear()
        result = timing(lambda: readings.append(card.reading()))
        attempts, busy_after = attempts + 1, _others_busy_percent(card)
        health = _summary(readings, max(busy_before, busy_after), attempts)
        if not health.disturbances or attempts == MAX_ATTEMPTS:
            return result, health
        busy_before = busy_after


def _others_busy_percent(card: Card) -> int:
    """Returns the GPU utilization caused by other processes. The process list cannot tell: one may only hold memory,
    and containers hide PIDs. So unless all are ours, we idle (other workbenches wait on the lock) and see if it drops.
    """
    listed, judge = card.pids(), psutil.Process()
    if listed and listed <= {each.pid for each in (judge, *judge.children(recursive=True))}:
        return 0
    deadline = time.monotonic() + SETTLE_S
    while (busy := card.busy_percent() or 0) >= IDLE_PERCENT:
        if time.monotonic() > deadline:
            return busy
        time.sleep(0.05)
    return 0


def _summary(readings: list[Reading], others_percent: int, attempts: int) -> Health:
    def known(name: str) -> list:
        return [value for each in readings if (value := getattr(each, name)) is not None]

    throttled_by = sorted({reason for each in readings for reason in each.throttled_by})
    disturbances = [f"its clocks were cut ({reason})" for reason in throttled_by if reason not in HARMLESS]
    disturbances += [f"another process kept it {others_percent}% busy"] * bool(others_percent)
    clocks = known("sm_clock_mhz")
    return Health(
        sm_clock_mhz=(min(clocks), max(clocks)) if clocks else None,
        memory_clock_mhz=min(known("memory_clock_mhz"), default=None),
        power_w=max(known("power_w"), default=None),
        temperature_c=max(known("temperature_c"), default=None),
        throttled_by=throttled_by,
        disturbances=disturbances,
        attempts=attempts,
    )
