"""Times one plain kernel in three independent ways, for the self-test of `gpu-check`."""

import functools
from collections.abc import Callable
from statistics import median
from typing import Any

import torch
import triton
import triton.language as tl
import triton.testing

from workbench.hardware.gpus import Gpu
from workbench.harness.child.stopwatch import Stopwatch
from workbench.harness.replies import Duration, Handled
from workbench.harness.requests import TimeTestKernel
from workbench.records import Failure
from workbench.text import one_line

BLOCK = 4096
SAMPLES = 20
START_US = 2
"""The rough number of microseconds that a kernel runs before its memory traffic starts."""


@triton.jit
def timer_test_kernel(x_ptr: tl.tensor, y_ptr: tl.tensor, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y_ptr + at, 2 * tl.load(x_ptr + at))


class Timers:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._stopwatch = gpu, Stopwatch(gpu, cold=True)
        self._launcher = functools.lru_cache(1)(self._make_launcher)

    def handle(self, request: TimeTestKernel, _: list[Any]) -> Handled:
        timers = {"stopwatch": self._by_stopwatch, "do_bench": self._by_do_bench, "profiler": self._by_profiler}
        return Duration(time_us=timers[request.timer](request.nominal_us)), []

    def _make_launcher(self, nominal_us: float) -> Callable[[], Any]:
        moved_bytes = (nominal_us - START_US) * self._gpu.bandwidth_gbps * 1e3
        programs = max(round(moved_bytes / (8 * BLOCK)), 1)
        x, y = (torch.randn(programs * BLOCK, device="cuda") for _ in range(2))
        return lambda: timer_test_kernel[(programs,)](x, y, BLOCK)

    def _samples_us(self, nominal_us: float) -> list[float]:
        launch = self._launcher(nominal_us)
        self._stopwatch.stage([[]], [])
        return self._stopwatch.time("test", lambda _: [launch()], [0] * 2 * SAMPLES, None, [])[0].samples_us

    def _by_stopwatch(self, nominal_us: float) -> float:
        return median(self._samples_us(nominal_us)[-SAMPLES:])

    def _by_do_bench(self, nominal_us: float) -> float:
        return 1000 * triton.testing.do_bench(self._launcher(nominal_us), return_mode="median")

    def _by_profiler(self, nominal_us: float) -> float:
        """Returns the profiler's duration. The stopwatch launches the kernel, so its L2 state and duty cycle match."""
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as recording:
            self._samples_us(nominal_us)
        kernels = [event for event in recording.events() or [] if event.name == "timer_test_kernel"]
        if not kernels:
            raise RuntimeError("the profiler recorded no kernel. CUPTI may be missing, or in use")
        return median(event.time_range.elapsed_us() for event in kernels[-SAMPLES:])

    def failure(self, error: BaseException) -> Failure:
        return Failure(verdict="error", reason=one_line(f"{type(error).__name__}: {error}", 300))
