"""The first release's strategy, as the control of strategy.py.

It always builds on the best kernel. After a few flat rounds it asks once for a different design, and then it stops.
"""

from collections.abc import Callable, Iterable
from itertools import groupby, takewhile

from workbench.costmodel.cost_model import SUSTAINED_CLOCK, SUSTAINED_DRAM
from workbench.records import Roofline
from workbench.runs.reader import Run
from workbench.runs.schema import Round, Stopped
from workbench.tuning.effort import EFFORTS
from workbench.tuning.strategy import Move, rounds_left

NEAR_ROOFLINE = 0.95
"""The fraction of the GPU's sustained peak, which is below the data sheet's, at which a run stops."""


def _latest(run: Run, condition: Callable[[Round], bool]) -> list[Round]:
    """Returns the agent's last rounds, latest first, as far back as whole batches meet the condition."""
    rounds = (each for each in reversed(run.rounds[run.fresh_from :]) if each.number)
    batches = (list(batch) for _, batch in groupby(rounds, lambda each: each.batch))
    return [each for batch in takewhile(lambda batch: all(map(condition, batch)), batches) for each in batch]


def _tries(rounds: Iterable[Round]) -> int:
    """Counts the batches. A batch is one try, because the agent gets no feedback within it."""
    return len({each.batch for each in rounds})


def _since_a_gain(run: Run) -> list[Round]:
    return _latest(run, lambda each: not each.judged.improved)


def needs_redesign(run: Run) -> bool:
    """Whether the run is on a plateau that has not yet had its one try at a different design."""
    rounds = _since_a_gain(run)
    is_flat = _tries(each for each in rounds if each.outcome == "pass") >= EFFORTS[run.settings.effort].patience
    return is_flat and not any(each.proposed.redesign for each in rounds)


def next_moves(run: Run, count: int) -> list[Move]:
    return [Move(run.best, redesign=needs_redesign(run))] * count


def reason_to_stop(run: Run) -> Stopped | None:
    budgets = EFFORTS[run.settings.effort]
    failures, flat = _latest(run, lambda each: each.outcome != "pass"), _since_a_gain(run)
    left = rounds_left(run)
    result = run.result
    places = [each.roofline for each in result.shapes] if result else []
    # After a new hint, the agent gets at least one more round.
    if run.fresh_from < len(run.rounds) and result and places and all(map(_at_the_roofline, places)):
        share = f"{result.roofline_share:.0%} of the data sheet's roofline ({result.evidence})"
        return Stopped(reason="roofline", detail=f"the best kernel is at {share}, about all that this GPU sustains.")
    if _tries(failures) >= budgets.failures:
        return Stopped(
            reason="plateau", detail=f"{len(failures)} rounds in a row failed, the last as {failures[0].outcome}."
        )
    no_faster = [each for each in flat if each.outcome == "pass"]
    may_repair = bool(failures) and failures[0].proposed.redesign
    # With no round left for a redesign, the plateau is still the reason.
    if _tries(no_faster) >= budgets.patience and (left <= 0 or not (needs_redesign(run) or may_repair)):
        return Stopped(
            reason="plateau", detail=f"the last {len(no_faster)} passing kernels were no faster than the best."
        )
    return None


def _at_the_roofline(place: Roofline) -> bool:
    """Whether a kernel is near the sustained peak. A share above 1 only shows that the problem overstates its work."""
    sustained = place.data_sheet * (SUSTAINED_CLOCK if place.bound == "compute" else SUSTAINED_DRAM)
    return place.share <= 1 and place.achieved >= NEAR_ROOFLINE * (place.measured_ceiling or sustained)
