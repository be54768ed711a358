"""How a candidate stands against the earlier kernels of its run."""

from workbench.records import Evaluation, Record

LEAST_GAIN = 1.01


class Standing(Record):
    """What the verdict on a round depends on, besides its kernel."""

    start: Evaluation | None = None
    """The first kernel that passed. An estimated speedup is over it."""
    best: Evaluation | None = None
    """A measured kernel that beats it must also pass compute-sanitizer."""


def is_better(new: Evaluation, best: Evaluation | None) -> bool:
    """Measured kernels are compared through the baseline that each was timed beside, because clocks drift."""
    if new.verdict != "pass" or new.speedup is None:
        return False
    if best is None or best.speedup is None:
        return True
    if [each.skipped_baselines.keys() for each in new.shapes] != [
        each.skipped_baselines.keys() for each in best.shapes
    ]:
        # Two workers, or two days, had different baselines, and a speedup over a weaker one must not count for more.
        assert new.interval_us and best.interval_us
        return LEAST_GAIN * new.interval_us[1] < best.interval_us[0]
    apart = not (new.speedup_interval and best.speedup_interval) or new.speedup_interval[0] > best.speedup_interval[1]
    return apart and new.speedup > LEAST_GAIN * best.speedup
