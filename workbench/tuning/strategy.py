"""Defines a Strategy, which chooses each round's parent and when to stop, and the user's limits, which always hold."""

from dataclasses import dataclass
from typing import Protocol

from workbench.agents.conversation import spending
from workbench.runs.reader import Run
from workbench.runs.schema import Round, Stopped
from workbench.runs.unfinished import opening
from workbench.text import format_cost
from workbench.tuning.effort import EFFORTS

MOST_ROUNDS = 1000
"""The limit on rounds in a run that is limited only in dollars or minutes. A free model never spends a dollar."""


@dataclass(frozen=True)
class Move:
    parent: Round | None
    """The round whose kernel the agent starts from."""
    redesign: bool = False
    """Whether the agent is asked for a different design."""
    is_maturing: bool = False
    """Whether the parent belongs to a young design, which gets more rounds although it is not the fastest."""
    is_stuck: bool = False
    """Whether changes to the parent have stopped paying, so that the agent is asked for another approach."""


class Strategy(Protocol):
    """A strategy keeps no state and reads everything from the run, so that a resumed run goes on as it would have."""

    def next_moves(self, run: Run, count: int) -> list[Move]:
        """Returns a move for each request of the next batch, the most promising first."""

    def reason_to_stop(self, run: Run) -> Stopped | None: ...


def has_a_limit(run: Run) -> bool:
    """Whether the user has said how much to spend, in rounds, dollars or minutes."""
    return any(each is not None for each in (run.settings.rounds, run.settings.max_cost_usd, run.settings.max_minutes))


def rounds_left(run: Run) -> int:
    settings = run.settings
    usual = (
        MOST_ROUNDS
        if has_a_limit(run) and settings.effort != "quick"
        else EFFORTS[settings.effort].rounds * settings.jobs
    )
    return (usual if settings.rounds is None else settings.rounds) - run.agent_rounds


def dollars_left(run: Run) -> float | None:
    """Returns what may still be spent, or None if there is no limit. A submission costs the workbench nothing."""
    limit = run.settings.max_cost_usd
    return None if limit is None or run.is_driven else max(0.0, limit - run.paid_usd)


def minutes_left(run: Run) -> float | None:
    return None if run.settings.max_minutes is None else max(0.0, run.settings.max_minutes - run.minutes)


def turns_of(run: Run) -> int:
    return run.settings.turns or EFFORTS[run.settings.effort].turns


def limit_reached(run: Run) -> Stopped | None:
    if (left := rounds_left(run)) <= 0:
        most_rounds = run.agent_rounds + left
        return Stopped(
            reason="rounds", detail=f"the limit of {most_rounds} is reached. Resume with a higher --rounds to go on."
        )
    return budget_spent(run)


def budget_spent(run: Run) -> Stopped | None:
    """Checks the limits in dollars and minutes, which hold between a round's attempts and turns too."""
    settings = run.settings
    if (usd := dollars_left(run)) is not None:
        ours = [each for each in run.unfinished.values() if opening(each).agent == run.agent_description]
        replies = [each for entries in ours for each in spending(entries).values() if not each.failure]
        if any(each.usage.cost_usd is None for each in run.paid[run.limited_from :]) or any(
            each.usage.cost_usd is None for each in replies
        ):
            detail = (
                "the cost of a reply is unknown, so --max-cost cannot be kept. Give the model's prices in a profile"
            )
            return Stopped(
                reason="cost", detail=f"{detail}, or resume with another --max-cost to leave that reply out."
            )
        if usd <= 0:
            limit = format_cost(settings.max_cost_usd)
            return Stopped(reason="cost", detail=f"{format_cost(run.paid_usd)} is spent, with a limit of {limit}.")
    if settings.max_minutes is not None and run.minutes >= settings.max_minutes:
        return Stopped(
            reason="time", detail=f"{run.minutes:.1f} minutes are spent, with a limit of {settings.max_minutes:g}."
        )
    return None
