"""Defines a Strategy, which chooses each round's parent and when to stop, and the user's limits, which always hold."""

from dataclasses import dataclass
from typing import Protocol

from workbench.runs.reader import Run
from workbench.runs.schema import Round, Stopped
from workbench.text import format_cost
from workbench.tuning.effort import EFFORTS


@dataclass(frozen=True)
class Move:
    parent: Round | None
    """The round whose kernel the agent starts from."""
    redesign: bool = False
    """Whether the agent is asked for a different design, and sees only the best kernel's figures."""


class Strategy(Protocol):
    """A strategy keeps no state and reads everything from the run, so that a resumed run goes on as it would have."""

    def next_move(self, run: Run) -> Move: ...

    def reason_to_stop(self, run: Run) -> Stopped | None: ...


def rounds_left(run: Run) -> int:
    settings = run.settings
    most = EFFORTS[settings.effort].rounds * settings.jobs if settings.rounds is None else settings.rounds
    return most - run.agent_rounds


def limit_reached(run: Run) -> Stopped | None:
    settings = run.settings
    if (left := rounds_left(run)) <= 0:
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
