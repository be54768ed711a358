"""Says how much faster a run's best kernel could still be."""

from workbench.costmodel.cost_model import LAUNCH_US, SUSTAINED_CLOCK, SUSTAINED_DRAM
from workbench.costmodel.whole_call import STOPWATCH_US
from workbench.judge import statistics
from workbench.records import Evaluation, Roofline


def of_the_sustained_peak(place: Roofline) -> float:
    """Returns a kernel's part of the peak that the GPU sustains, which is below the data sheet's.

    It is 0 for a kernel above the data sheet's, which only shows that the problem overstates its work.
    """
    sustained = place.data_sheet * (SUSTAINED_CLOCK if place.bound == "compute" else SUSTAINED_DRAM)
    return place.achieved / (place.measured_ceiling or sustained) if place.share <= 1 else 0.0


def is_within(result: Evaluation | None, share: float) -> bool:
    """Whether the kernel reaches this share of the sustained peak at every shape."""
    return min((of_the_sustained_peak(each.roofline) for each in (result.shapes if result else [])), default=0) >= share


def headroom(result: Evaluation | None) -> float:
    """Returns the factor to the sustained peak, with one launch. A gap to the best baseline counts twice."""
    if result is None or not result.shapes:
        return 1.0
    factors = [
        each.time_us / (each.time_us * of_the_sustained_peak(each.roofline) + LAUNCH_US + STOPWATCH_US)
        if each.roofline.share <= 1
        else 1.0
        for each in result.shapes
    ]
    behind = 1 / result.speedup if result.evidence == "measured" and result.speedup else 1.0
    return max(1.0, statistics.overall(factors, [1.0] * len(factors)), behind) * max(1.0, behind)
