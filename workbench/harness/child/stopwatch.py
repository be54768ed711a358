"""Times calls with CUDA events. The GPU runs a spin kernel while the CPU queues a call, to hide the launch overhead."""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median
from typing import Any

import torch

from workbench.hardware.gpus import Gpu
from workbench.harness import wire
from workbench.harness.replies import MAX_SPIN_US, Timed

CYCLES_PER_US = 2500  # This is above any GPU's clock, so that a spin is at least as long as intended.
MIN_SPIN_US = 200
PACING_CALLS = 3
TimedCall = Callable[[list[Any]], list[Any]]


class _Sample:
    """One timed call, in spans. Where the call synchronizes, a span ends, and the next starts behind a new spin."""

    running: "_Sample | None" = None

    def __init__(self, later_spin_us: float) -> None:
        self.later_spin_us, self.stream = later_spin_us, torch.cuda.current_stream()
        self.spans: list[list[Any]] = []
        """The three CUDA events of each span: before its spin, before its work, and after its work."""
        self.host_us = 0.0
        """The longest that the CPU took to queue a span."""
        self.is_late = False
        """Whether a spin ended before its span was queued."""

    def start(self, spin_us: float) -> None:
        self.spans.append(events := [torch.cuda.Event(enable_timing=True) for _ in range(3)])
        events[0].record(self.stream)
        torch.cuda._sleep(int(spin_us * CYCLES_PER_US))
        self._began = time.perf_counter()
        events[1].record(self.stream)
        _Sample.running = self

    def stop(self) -> None:
        _Sample.running = None
        _, start, end = self.spans[-1]
        end.record(self.stream)
        self.is_late |= start.query()
        self.host_us = max(self.host_us, 1e6 * (time.perf_counter() - self._began))

    @property
    def spin_us(self) -> float:
        return sum(1000 * spin.elapsed_time(start) for spin, start, _ in self.spans)

    @property
    def work_us(self) -> float:
        return sum(1000 * start.elapsed_time(end) for _, start, end in self.spans)


@functools.cache
def _stop_the_clock_in_waits() -> None:
    def between_spans(synchronize: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(synchronize)
        def wait(*args: Any, **kwargs: Any) -> None:
            sample = _Sample.running
            if sample is None or torch.cuda.current_stream() != sample.stream:
                return synchronize(*args, **kwargs)
            sample.stop()
            try:
                return synchronize(*args, **kwargs)
            finally:
                sample.start(sample.later_spin_us)

        return wait

    for owner in (torch.cuda, torch.accelerator, torch.cuda.Stream, torch.cuda.Event):
        owner.synchronize = between_spans(owner.synchronize)  # type: ignore[method-assign, union-attr]


@dataclass
class _Pace:
    """The spin that a candidate or baseline needs so that the GPU never waits for the CPU."""

    spin_us: float
    """Microseconds to spin before each span."""
    spans: int
    is_always_late: bool = False
    """Whether the call waits for the GPU in a way that no spin can hide, such as .item()."""


class Stopwatch:
    def __init__(self, gpu: Gpu, *, cold: bool) -> None:
        _stop_the_clock_in_waits()
        self._flush = torch.empty(4 * gpu.l2_bytes if cold else 0, dtype=torch.uint8, device="cuda")
        self.stage([], [])

    def stage(self, sets: list[list[Any]], arguments: list[Any]) -> None:
        """Stages inputs. Each timed call gets `arguments` refilled from one of `sets`: new values, same addresses."""
        self._sets = [[wire.moved(value, "cuda") for value in values] for values in sets]
        self._arguments = arguments
        self._paces: dict[str, _Pace] = {}

    def time(
        self, name: str, call: TimedCall, order: list[int], keep: int | None, mutates: list[int], spin_us: float = 0.0
    ) -> tuple[Timed, list[torch.Tensor]]:
        """Returns one sample for each set in `order`, and the results of sample number `keep`.

        The GPU spins for `spin_us` in each call, or for as much longer as the CPU needs to queue it.
        """
        pace = self._paces.get(name) or self._find_pace(call)
        samples, kept = self._queue(call, order, keep, mutates, pace, spin_us)
        if _were_late(samples) and not pace.is_always_late:  # The CPU may have become slower.
            pace.spin_us = max(pace.spin_us, self._find_pace(call).spin_us)
            samples, kept = self._queue(call, order, keep, mutates, pace, spin_us)
            pace.is_always_late = _were_late(samples)
        self._paces[name] = pace
        samples_us = [sample.work_us for sample in samples]
        work_us, spun_us = median(samples_us), median(sample.spin_us for sample in samples)
        return Timed(
            samples_us=samples_us,
            outputs=max(len(kept) - len(mutates), 0),
            includes_host=_were_late(samples),
            synchronizes=pace.spans > 1,
            least_spin_us=pace.spin_us * pace.spans,
            duty_cycle=work_us / (work_us + spun_us),
        ), kept

    def _find_pace(self, call: TimedCall) -> _Pace:
        """Times the CPU's queueing on an idle GPU. Behind a spin, a call that waits would need an ever longer one."""
        samples = []
        for _ in range(PACING_CALLS):
            self._refill(0)
            torch.cuda.synchronize()
            samples.append(self._take(call, 0, 0)[0])
        host_us = median(sample.host_us for sample in samples)  # The median leaves out the first call's compilation.
        return _Pace(min(MIN_SPIN_US + 2 * host_us, MAX_SPIN_US), len(samples[-1].spans))

    def _queue(
        self, call: TimedCall, order: list[int], keep: int | None, mutates: list[int], pace: _Pace, spin_us: float
    ) -> tuple[list[_Sample], list[torch.Tensor]]:
        first_spin_us = max(pace.spin_us, spin_us - pace.spin_us * (pace.spans - 1))
        samples, kept = [], []
        for number, which in enumerate(order):
            self._refill(which)
            self._flush.zero_()
            sample, outputs = self._take(call, first_spin_us, pace.spin_us)
            samples.append(sample)
            if number == keep:  # The copy is queued right after the end event, so later work does not count.
                results = outputs + [self._arguments[position] for position in mutates]
                kept = [result.detach().clone(memory_format=torch.contiguous_format) for result in results]
        torch.cuda.synchronize()
        return samples, kept

    def _refill(self, which: int) -> None:
        for held, fresh in zip(self._arguments, self._sets[which], strict=True):
            if isinstance(held, torch.Tensor):
                wire.bytes_of(held).copy_(wire.bytes_of(fresh))

    def _take(self, call: TimedCall, first_spin_us: float, later_spin_us: float) -> tuple[_Sample, list[Any]]:
        sample = _Sample(later_spin_us)
        sample.start(first_spin_us)
        try:
            outputs = call(self._arguments)
        finally:
            _Sample.running = None
        sample.stop()
        return sample, outputs


def _were_late(samples: list[_Sample]) -> bool:
    return sum(sample.is_late for sample in samples) > len(samples) / 3
