"""When a candidate counts as better, and when a run ends."""

from collections.abc import Callable, Iterable
from itertools import groupby, takewhile

from workbench.costmodel.cost_model import SUSTAINED_CLOCK, SUSTAINED_DRAM
from workbench.records import Evaluation, Roofline
from workbench.runs.reader import Run
from workbench.runs.schema import Round, Stopped
from workbench.text import format_cost
from workbench.tuning import similarity
from workbench.tuning.effort import EFFORTS

LEAST_GAIN = 1.01
NEAR_ROOFLINE = 0.95
"""Of what the GPU sustains, which is less than its data sheet says."""


def is_better(new: Evaluation, best: Evaluation | None) -> bool:
    """Measured kernels are compared through the baseline that each was timed beside, because clocks drift."""
    if new.verdict != "pass" or new.speedup is None:
        return False
    if best is None or best.speedup is None:
        return True
    if [each.skipped_baselines.keys() for each in new.shapes] != [
        each.skipped_baselines.keys() for each in best.shapes
    ]:
        # Two workers, or two days, had different rivals, and a speedup over a weaker one must not count for more.
        assert new.interval_us and best.interval_us
        return LEAST_GAIN * new.interval_us[1] < best.interval_us[0]
    apart = not (new.speedup_interval and best.speedup_interval) or new.speedup_interval[0] > best.speedup_interval[1]
    return apart and new.speedup > LEAST_GAIN * best.speedup


def _latest(run: Run, condition: Callable[[Round], bool]) -> list[Round]:
    """The agent's last rounds, latest first, as far back as whole batches meet the condition."""
    rounds = (each for each in reversed(run.rounds[run.fresh_from :]) if each.number)
    batches = (list(batch) for _, batch in groupby(rounds, lambda each: each.batch))
    return [each for batch in takewhile(lambda batch: all(map(condition, batch)), batches) for each in batch]


def _tries(rounds: Iterable[Round]) -> int:
    """A batch is one try: the agent learns nothing within it."""
    return len({each.batch for each in rounds})


def rounds_left(run: Run) -> int:
    settings = run.settings
    most = EFFORTS[settings.effort].rounds * settings.jobs if settings.rounds is None else settings.rounds
    return most - run.agent_rounds


def _since_a_gain(run: Run) -> list[Round]:
    return _latest(run, lambda each: not each.judged.improved)


def needs_redesign(run: Run) -> bool:
    """Each plateau gets one try at a different design before it ends the run."""
    rounds = _since_a_gain(run)
    is_flat = _tries(each for each in rounds if each.outcome == "pass") >= EFFORTS[run.settings.effort].patience
    return is_flat and not any(each.proposed.redesign for each in rounds)


def parent_of_the_next(run: Run) -> Round | None:
    return similarity.least_like_the_best(run) if needs_redesign(run) else run.best


def reason_to_stop(run: Run) -> Stopped | None:
    settings, budgets = run.settings, EFFORTS[run.settings.effort]
    failures, flat = _latest(run, lambda each: each.outcome != "pass"), _since_a_gain(run)
    left = rounds_left(run)
    result = run.result
    places = [each.roofline for each in result.shapes] if result else []
    # A new hint asks for at least one more round.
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
    if left <= 0:
        most_rounds = run.agent_rounds + left
        return Stopped(
            reason="rounds", detail=f"the limit of {most_rounds} is reached. Resume with a higher --rounds to go on."
        )
    if settings.max_cost_usd is not None:
        if run.cost_usd is None:
            return Stopped(reason="cost", detail="the cost of a reply is unknown, so --max-cost cannot be kept.")
        if run.cost_usd >= settings.max_cost_usd:
            return Stopped(
                reason="cost",
                detail=f"{format_cost(run.cost_usd)} is spent, with a limit of {format_cost(settings.max_cost_usd)}.",
            )
    if settings.max_minutes is not None and run.minutes >= settings.max_minutes:
        return Stopped(
            reason="time", detail=f"{run.minutes:.1f} minutes are spent, with a limit of {settings.max_minutes:g}."
        )
    return None


def _at_the_roofline(place: Roofline) -> bool:
    """A share above 1 shows that the problem overstates its work, and says nothing about what is left."""
    sustained = place.data_sheet * (SUSTAINED_CLOCK if place.bound == "compute" else SUSTAINED_DRAM)
    return place.share <= 1 and place.achieved >= NEAR_ROOFLINE * (place.measured_ceiling or sustained)
