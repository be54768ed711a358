"""Adds up the launches of one call, and says how far to trust the sum."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from workbench.costmodel import cost_model
from workbench.costmodel.cost_model import Workload
from workbench.hardware import roofline
from workbench.hardware.gpus import Gpu
from workbench.records import EstimatedTime, Work

STOPWATCH_US = 4.5  # What two events, and the cold caches after the flush of L2, add to any call that is timed.
LEAST_SPLIT_TRIPS = 4

KernelClass = Literal["streaming", "tensor cores", "other", "library product", "library convolution"]
RANGES: dict[KernelClass, tuple[float, float]] = {
    "streaming": (0.96, 1.08),
    "tensor cores": (0.88, 1.19),
    "other": (0.75, 1.35),
    "library product": (0.97, 1.05),
    "library convolution": (0.78, 2.3),
}
"""The factors on an estimate that enclose four in five of an H100's recorded times, by benchmarks/estimates.py."""
OTHER_GPUS = (0.87, 1.1)
"""How much further they reach for any other GPU."""


def class_of(gpu: Gpu, work: Workload) -> KernelClass:
    if work.library:
        return "library convolution" if work.library.kind == "convolution" else "library product"
    estimate = cost_model.estimate(gpu, work)
    if estimate.dram_us > 0.8 * (estimate.time_us - cost_model.LAUNCH_US):
        return "streaming"
    return "tensor cores" if any(section.matrix_flops for section in work.sections) else "other"


def estimate(gpu: Gpu, launches: Sequence[Workload], needed: Work | None = None) -> EstimatedTime:
    """Returns what the workbench's stopwatch would read. It is never under the roofline of the `needed` work."""
    times_us = [cost_model.estimate(gpu, work).time_us for work in launches]
    factors = np.array([RANGES[class_of(gpu, work)] for work in launches] + [RANGES["streaming"]])
    factors *= 1 if gpu.key == "h100" else np.array(OTHER_GPUS)
    total_us, (low, high) = STOPWATCH_US + sum(times_us), np.array([*times_us, STOPWATCH_US]) @ factors
    least_us = roofline.place(gpu, needed, 1).floor_us + cost_model.LAUNCH_US if needed else 0.0
    raised = max(1.0, (least_us + STOPWATCH_US) / total_us)
    return EstimatedTime(time_us=raised * total_us, range_us=(max(raised * low, least_us), raised * high))


def split(gpu: Gpu, work: Workload) -> Workload:
    """Returns a launch with its long loops shared among enough programs to fill the GPU, as torch.compile does."""
    longest = max((section.trips.max(initial=0) for section in work.sections), default=0)
    parts = int(min(4 * gpu.sms * work.blocks_per_sm / max(work.programs, 1), longest / LEAST_SPLIT_TRIPS))
    if parts < 2:
        return work
    sections = [replace(each, trips=np.full(1, max(each.trips.mean() / parts, 1))) for each in work.sections]
    return replace(work, programs=work.programs * parts, sections=sections)
