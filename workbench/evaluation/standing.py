"""Decides whether a candidate beats the best earlier kernel of its run."""

from workbench.records import Evaluation, Record

LEAST_GAIN = 1.01


class Standing(Record):
    """The earlier results of a run that a round's evaluation depends on."""

    start: Evaluation | None = None
    """The first kernel that passed, which estimated speedups are relative to."""
    best: Evaluation | None = None
    """The best kernel so far. A measured kernel that beats it must also pass compute-sanitizer."""


def is_better(new: Evaluation, best: Evaluation | None) -> bool:
    """Whether `new` beats `best`. Clocks drift, so measured kernels are compared by speedup over their baselines."""
    if new.verdict != "pass" or new.speedup is None:
        return False
    if best is None or best.speedup is None:
        return True
    if [each.skipped_baselines.keys() for each in new.shapes] != [
        each.skipped_baselines.keys() for each in best.shapes
    ]:
        # The two were timed with different baselines, and a speedup over a weaker one must not count for more.
        assert new.interval_us and best.interval_us
        return LEAST_GAIN * new.interval_us[1] < best.interval_us[0]
    apart = not (new.speedup_interval and best.speedup_interval) or new.speedup_interval[0] > best.speedup_interval[1]
    return apart and new.speedup > LEAST_GAIN * best.speedup
