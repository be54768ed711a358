"""Tests the stopwatch by comparing it with `triton.testing.do_bench` and the profiler's kernel durations."""

from collections.abc import Iterator

from pydantic import TypeAdapter

from workbench.errors import DeviceError
from workbench.hardware.detect import choose_target
from workbench.harness.fork_server import ForkServer
from workbench.harness.gpu_lock import GpuLock
from workbench.harness.requests import Become, TimeTestKernel
from workbench.records import Progress, Record
from workbench.text import format_time

DURATIONS_US = (5, 50, 1000)
FACTOR, SLACK_US = 2, 10
"""The ratio and the gap that two timers may differ by. If they exceed both, one of them is broken."""


class TimerRow(Record):
    """The median times of one kernel, which was sized to take about `nominal_us`."""

    nominal_us: int
    times_us: dict[str, float] = {}
    failures: dict[str, str] = {}
    """The reason for each failure. Like `times_us`, it is keyed by the timer's name."""

    @property
    def agrees(self) -> bool:
        times = self.times_us.values()
        if "stopwatch" not in self.times_us or len(times) < 2:
            return False
        return max(times) <= max(FACTOR * min(times), min(times) + SLACK_US) and min(times) > 0


ROWS = TypeAdapter(list[TimerRow])


def compare(server: ForkServer, progress: Progress) -> Iterator[list[TimerRow]]:
    """Yields the rows again after each new figure."""
    from workbench.harness.child_process import Child, Failed, TimeLimit  # It imports PyTorch.

    target, rows = choose_target(None), [TimerRow(nominal_us=nominal_us) for nominal_us in DURATIONS_US]
    with GpuLock(target.uuid), Child(server, TimeLimit(float("inf"))) as child:
        try:
            child.ask(Become(kind="timers", gpu=target.gpu))
        except Failed as failed:
            raise DeviceError(failed.failure.reason) from None
        # The profiler comes last, because it leaves its hooks in the driver.
        for timers in (("stopwatch", "do_bench"), ("profiler",)):
            for row, timer in ((row, timer) for row in rows for timer in timers if child.alive):
                try:
                    reply = child.ask(TimeTestKernel(timer=timer, nominal_us=row.nominal_us))[0]
                    row.times_us[timer] = reply.time_us
                except Failed as failed:
                    row.failures[timer] = failed.failure.reason
                outcome = row.failures.get(timer) or format_time(row.times_us[timer])
                progress(f"{timer}, on a kernel of about {row.nominal_us} us: {outcome}")
                yield rows
