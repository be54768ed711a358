"""Times calls on the GPU. With `gpu.py` beside it, these are the only lines of a worker that need one."""

import time
from collections.abc import Callable
from typing import Any

import torch

from workbench.hardware.gpus import Gpu
from workbench.workers import wire
from workbench.workers.replies import Timed

CYCLES_PER_US = 2500  # Above any GPU's clock, so that a wait is at least as long as intended.
MIN_LEAD_US = 200
RETRIES = 3


class Stopwatch:
    def __init__(self, gpu: Gpu, *, cold: bool) -> None:
        self._flush = torch.empty(4 * gpu.l2_bytes if cold else 0, dtype=torch.uint8, device="cuda")
        self._sets: list[list[Any]] = []
        self._arguments: list[Any] = []
        self._lead_us: dict[str, float] = {}

    def stage(self, sets: list[list[Any]], arguments: list[Any]) -> None:
        """Every timed call gets `arguments`, refilled from one of `sets`: fresh values at the same addresses."""
        self._sets = [[wire.moved(value, "cuda") for value in values] for values in sets]
        self._arguments = arguments

    def time(
        self, name: str, call: Callable[[list[Any]], list[Any]], order: list[int], keep: int | None, mutates: list[int]
    ) -> tuple[Timed, list[torch.Tensor]]:
        """One sample for each set in `order`, and the results of sample number `keep`."""
        for _ in range(RETRIES):
            events, kept, starved = self._queue(name, call, order, keep, mutates)
            torch.cuda.synchronize()
            if not starved:
                break
        samples_us = [1000 * start.elapsed_time(end) for start, end in events]
        return Timed(samples_us=samples_us, outputs=max(len(kept) - len(mutates), 0), includes_host=starved), kept

    def _queue(
        self, name: str, call: Callable[[list[Any]], list[Any]], order: list[int], keep: int | None, mutates: list[int]
    ) -> tuple[list[Any], list[torch.Tensor], bool]:
        events, kept, late, host_us = [], [], 0, []
        for number, which in enumerate(order):
            for held, fresh in zip(self._arguments, self._sets[which], strict=True):
                if isinstance(held, torch.Tensor):
                    wire.bytes_of(held).copy_(wire.bytes_of(fresh))
            self._flush.zero_()
            # The GPU spins while the CPU queues the call, so that the events enclose GPU work and no waiting.
            torch.cuda._sleep(int(self._lead_us.get(name, MIN_LEAD_US) * CYCLES_PER_US))
            began = time.perf_counter()
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            start.record()
            outputs = call(self._arguments)
            end.record()
            late += start.query()
            host_us.append(1e6 * (time.perf_counter() - began))
            if number == keep:  # Queued right behind the clock, so that work finished later does not count.
                results = outputs + [self._arguments[position] for position in mutates]
                kept = [result.detach().clone(memory_format=torch.contiguous_format) for result in results]
            events.append((start, end))
        # The median leaves out the first call's compilation. The cap is for calls that wait for the GPU themselves.
        self._lead_us[name] = min(MIN_LEAD_US + 2 * sorted(host_us)[(len(host_us) - 1) // 2], 20_000)
        return events, kept, late > len(order) / 3
