"""Defines Lane, the input of the bottleneck rules: one GPU's part of a timeline, or the CPU's if there is no GPU."""

import functools
from collections.abc import Iterator

import numpy as np

from workbench.profiling.timeline import events
from workbench.profiling.timeline.calls import Calls
from workbench.profiling.timeline.spans import Spans

COLLECTIVE = r"(?i)^(void )?[nr]ccl|mscclKernel|cross_device_reduce"
HOST_COPY = r"Memcpy (Hto[DA]|[DA]toH)|CopyHostToDevice|CopyDeviceToHost"
ALLOCATION = r"^(cuda|hip)(Malloc|Free|HostAlloc|HostRegister|HostMalloc|HostFree)(Host|Managed)?$|^cuMem(Alloc|Free)$"
_SET_UP = ALLOCATION + r"|StreamCreate|ModuleLoad|LibraryLoad|CtxCreate|PrimaryCtx|GetDeviceProperties|FuncGetAttr"
_LONG_NS = 1_000_000

Totals = dict[str, tuple[int, int]]
"""The number of calls and their total nanoseconds, by name."""


class Lane:
    """One device's events. Its wall time spans the steps and the GPU's work, less the waits for one-time set-up."""

    def __init__(self, calls: Calls, device: int | None) -> None:
        self.calls, self.timeline, self.device = calls, calls.timeline, device
        rows = np.flatnonzero(self.timeline.gpu.device == device)
        rows = rows[np.argsort(self.timeline.gpu.start[rows], kind="stable")]
        self.gpu, self.launch = self.timeline.gpu[rows], calls.launches[rows]
        processes = np.unique(self.gpu.process)
        self.is_ours = np.isin(calls.events.process, processes) | (device is None)
        """A mask of the calls made by the processes that use this GPU."""
        self.steps = calls.steps[np.isin(calls.steps.process, processes) | (device is None)]
        bounds = [each for each in (self.steps, self.gpu) if len(each)] or [calls.events]
        self.first = min(int(each.start.min(initial=2**62)) for each in bounds)
        self.last = max(self.first, *(int(each.end.max(initial=0)) for each in bounds))

        self.busy = self.spans(np.arange(len(self.gpu)))
        gaps = self.busy.gaps(self.first, self.last)
        is_start_up = self._is_start_up(gaps)
        self.start_up, self.idle = gaps[is_start_up], gaps[~is_start_up]
        self.wall_ns = max(1, self.last - self.first - self.start_up.total)

    @property
    def busy_fraction(self) -> float:
        span = int(self.busy.end[-1] - self.busy.start[0])
        return self.busy.total / span if span else 1.0

    @property
    def busy_share(self) -> float:
        """GPU busy time over wall time. `busy_fraction` divides by the span from first to last GPU work instead."""
        return self.busy.total / self.wall_ns

    @property
    def gpu_name(self) -> str | None:
        """The GPU's name. AMD traces number devices differently in header and events, so a sole name is used."""
        names = self.timeline.gpu_names
        if self.device is None:
            return None
        return names.get(self.device) or (next(iter(names.values())) if len(set(names.values())) == 1 else None)

    def named(self, pattern: str) -> np.ndarray:
        return self.timeline.named(self.gpu, pattern)

    def spans(self, rows: np.ndarray) -> Spans:
        return Spans.union(self.gpu.start[rows], self.gpu.end[rows])

    @functools.cached_property
    def is_compute(self) -> np.ndarray:
        return (self.gpu.kind == events.KERNEL) & ~self.named(COLLECTIVE)

    @functools.cached_property
    def compute(self) -> Spans:
        return self.spans(self.is_compute)

    def location(self, rows: np.ndarray) -> str | None:
        return self.calls.location(self.launch[rows], self.gpu.duration[rows])

    def totals(self, names: np.ndarray, durations: np.ndarray) -> Totals:
        counts, times = np.bincount(names), np.bincount(names, durations)
        return {self.timeline.texts[name]: (int(counts[name]), int(times[name])) for name in np.flatnonzero(counts)}

    @functools.cached_property
    def kernels(self) -> Totals:
        kernels = self.gpu[self.gpu.kind == events.KERNEL]
        return self.totals(kernels.name, kernels.duration)

    @functools.cached_property
    def operators(self) -> Totals:
        """Each operator's calls and GPU time, or its own CPU time if there is no GPU."""
        calls = self.calls
        if self.device is None:
            rows = np.flatnonzero(calls.operator[:-1] == np.arange(len(calls.events)))
            rows = rows[(calls.loader[rows] < 0) & self.in_window(rows)]
            return self.totals(calls.events.name[rows], calls.events.duration[rows])
        owners = calls.operator[self.launch]
        rows, which = np.unique(owners[owners >= 0], return_inverse=True)
        return self.totals(calls.events.name[rows], np.bincount(which, self.gpu.duration[owners >= 0]))

    def in_window(self, rows: np.ndarray) -> np.ndarray:
        start = self.calls.events.start[rows]
        return self.is_ours[rows] & (start >= self.first) & (start < self.last)

    def calls_where(self, chosen: np.ndarray) -> np.ndarray:
        rows = np.flatnonzero(chosen)
        return rows[self.in_window(rows)]

    def step_of(self, rows: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.steps.start, self.calls.events.start[rows], side="right") - 1

    def work_after(self, gaps: Spans) -> np.ndarray:
        """Returns the row of the GPU event that ends each gap, or for a trailing gap, of the event before it."""
        return np.searchsorted(self.gpu.start, gaps.end).clip(max=len(self.gpu) - 1)

    @functools.cached_property
    def idle_by_call(self) -> np.ndarray:
        """The GPU's idle time during each call, excluding callees, on the thread that launched the next work."""
        calls = self.calls
        threads = np.r_[calls.events.thread, -1][self.launch[self.work_after(self.idle)]]
        during = np.zeros(len(calls.events), np.int64)
        for thread in np.unique(threads):
            rows = np.flatnonzero(calls.events.thread == thread)
            during[rows] = self.idle[threads == thread].within(calls.events.start[rows], calls.events.end[rows])
        return (during - np.bincount(calls.parent + 1, during, minlength=len(during) + 1)[1:]).clip(0)

    def _is_start_up(self, gaps: Spans) -> np.ndarray:
        """Marks as start-up the long gaps before a kernel's first run with much time in allocation or loading."""
        if self.device is None:
            return np.zeros(len(gaps.start), bool)
        is_new = np.cumsum(self.gpu.kind == events.KERNEL) == 0
        is_new[np.unique(self.gpu.name, return_index=True)[1]] = True
        setting_up = np.r_[self.calls.named(_SET_UP) & self.is_ours, False]
        first_launches = self.launch[is_new & (self.gpu.kind == events.KERNEL) & (self.launch >= 0)]
        setting_up[first_launches[self.calls.events.duration[first_launches] > _LONG_NS]] = True
        spent = self.calls.spans(setting_up[:-1]).within(gaps.start, gaps.end)
        return is_new[self.work_after(gaps)] & (gaps.duration > _LONG_NS) & (spent > gaps.duration / 4)


def lanes_of(calls: Calls) -> Iterator[Lane]:
    return (Lane(calls, device) for device in np.unique(calls.timeline.gpu.device).tolist() or [None])
