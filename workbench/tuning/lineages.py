"""The Strategy that keeps several designs alive, and grows more patient the further the best kernel is from the peak.

A lineage is a design: a kernel that was a fresh start, and all that descend from it. The leader, which has the fastest
kernel, gets the rounds while it gains. On a plateau, new designs get rounds for as long as they are catching up, and
now and then the leader gets another. This goes on until the patience or the user's limit is used up. A batch of
parallel rounds is one try.
"""

import math
from dataclasses import dataclass, field
from itertools import cycle, groupby, islice

from workbench.runs.reader import Run
from workbench.runs.schema import Round, Stopped
from workbench.tuning.effort import EFFORTS
from workbench.tuning.headroom import headroom, is_within
from workbench.tuning.strategy import Move, has_a_limit, rounds_left

AT_THE_ROOFLINE, NEAR_THE_ROOFLINE = 0.95, 0.85
"""The shares of the sustained peak at which a run stops at once, and at which a plateau stops it despite a limit."""
LITTLE_HEADROOM = 1.25
"""Up to this factor, patience is the effort's own. Each doubling beyond it adds as much again."""
MOST_PATIENCE = 3
SMALL_GAIN = 1.002
"""A gain that is too small to make a new best, but is built on, so that several add up."""
CATCHING_UP = 0.2
"""The part of its distance to the best kernel that a design must make up in a round, to earn more rounds."""
CLOSE, FAR = 1.25, 2.5
"""The factors behind the leader at which a design gets fewer tries."""
DESIGNS_PER_RETURN = 2
"""The leader gets another try after this many new designs have failed to beat it."""
MOST_PARENTS = 4


@dataclass
class Lineage:
    born: int
    """The number of the try that began it. The next two fields count tries too."""
    promised: float = -math.inf
    """When it last was catching up."""
    flat: set[int] = field(default_factory=set)
    """The tries since the run's last gain in which it passed and gained nothing."""
    head: Round | None = None
    """Its fastest kernel."""
    latest: Round | None = None


class Survey:
    """The state of the search, read from the run's rounds."""

    def __init__(self, run: Run) -> None:
        self.lineages, self.now = [Lineage(born=0)], 0
        self.gained, self.failed = 0, list[list[Round]]()
        """The try of the last gain, and the batches that have failed in a row."""
        of_round: dict[int | None, Lineage] = {}
        fresh = {each.number for each in run.rounds[run.fresh_from :] if each.number}
        for self.now, (_, grouped) in enumerate(groupby(run.rounds, lambda each: each.batch)):
            batch, heads = list(grouped), {id(each): _speed(each.head) for each in self.lineages}
            for each in batch:
                if each.proposed.redesign or each.proposed.new_design:
                    self.lineages.append(Lineage(born=self.now))
                    of_round[each.number] = self.lineages[-1]
                self._add(of_round.setdefault(each.number, of_round.get(each.proposed.parent, self.lineages[0])), each)
            for lineage in (of_round[each.number] for each in batch if each.outcome == "pass"):
                if _speed(lineage.head) <= SMALL_GAIN * heads.get(id(lineage), 0):
                    lineage.flat.add(self.now)
            is_counted = batch[0].number in fresh
            self.failed = [*self.failed, batch] if is_counted and all(e.outcome != "pass" for e in batch) else []
            if not is_counted or any(each.judged.improved for each in batch):
                self.gained = self.now
                for lineage in self.lineages:
                    lineage.flat.clear()
        self.leader = max(self.lineages, key=lambda each: _speed(each.head))
        self.designs = len({each.born for each in self.lineages if each.born > self.gained})
        """The number of tries at a new design since the last gain."""
        result, self.base = run.result, EFFORTS[run.settings.effort].patience
        factor = min(MOST_PATIENCE, 1 + math.log2(max(1.0, headroom(result) / LITTLE_HEADROOM)))
        self.patience = round(self.base * factor)
        self.goes_on = has_a_limit(run) and not is_within(result, NEAR_THE_ROOFLINE)
        self._explores = self.goes_on or self.patience > self.base

    def _add(self, lineage: Lineage, each: Round) -> None:
        ours, best = _speed(lineage.head), max(_speed(other.head) for other in self.lineages)
        if ours and _speed(each) > ours * max(SMALL_GAIN, (best / ours) ** CATCHING_UP):
            lineage.promised = self.now
        if _speed(each) > _speed(lineage.head):
            lineage.head = each
        lineage.latest = each if each.judged.verdict else lineage.latest

    @property
    def challengers(self) -> list[Lineage]:
        """The designs that are young or catching up, the fastest first. One that has only failed gets a repair."""
        alive = [
            each
            for each in self.lineages[1:]
            if each is not self.leader and each.latest and self.now - max(each.born, each.promised) < self._grace(each)
        ]
        return sorted(alive, key=lambda each: -_speed(each.head))

    def _grace(self, lineage: Lineage) -> int:
        """Returns the tries that a design gets without catching up. The nearer it is to the leader, the more."""
        if lineage.head is None:
            return 1
        behind = _speed(self.leader.head) / _speed(lineage.head)
        return (self.base if behind < CLOSE else 2 if behind < FAR else 1) if self._explores else 0

    @property
    def is_leaders_turn(self) -> bool:
        allowed = self.base + self.designs // DESIGNS_PER_RETURN
        return len(self.leader.flat) < allowed


def _speed(each: Round | None) -> float:
    return (each.judged.speedup or 0.0) if each and each.outcome == "pass" else 0.0


def next_moves(run: Run, count: int) -> list[Move]:
    survey = Survey(run)
    head = survey.leader.head
    leading = Move(head, is_stuck=len(survey.leader.flat) >= survey.base)
    moves = [Move(each.head or each.latest, is_maturing=True) for each in survey.challengers]
    if head and not moves and not survey.is_leaders_turn:
        moves, leading = [Move(head, redesign=True)], Move(head, redesign=True)
    # The other requests of a batch start from the other designs, and then from the fastest other kernels.
    passing = [each for each in run.rounds if each.outcome == "pass" and each.judged.same_as is None]
    others = [
        *sorted((e.head for e in survey.lineages if e.head), key=_speed, reverse=True),
        *sorted(passing, key=_speed, reverse=True),
    ]
    by_parent: dict[int | None, Move] = {}
    for move in [*moves, leading, *map(Move, others)]:
        by_parent.setdefault(move.parent.number if move.parent else None, move)
    return list(islice(cycle(list(by_parent.values())[:MOST_PARENTS]), count))


def reason_to_stop(run: Run) -> Stopped | None:
    survey, result = Survey(run), run.result
    # After a new hint, the agent gets at least one more round.
    if run.fresh_from < len(run.rounds) and result and is_within(result, AT_THE_ROOFLINE):
        share = f"{result.roofline_share:.0%} of the data sheet's roofline ({result.evidence})"
        return Stopped(reason="roofline", detail=f"the best kernel is at {share}, about all that this GPU sustains.")
    if len(survey.failed) >= EFFORTS[run.settings.effort].failures * (2 if survey.goes_on else 1):
        rounds = [each for batch in survey.failed for each in batch]
        return Stopped(
            reason="plateau", detail=f"{len(rounds)} rounds in a row failed, the last as {rounds[-1].outcome}."
        )
    # With no round left for a new design, the plateau is still the reason.
    has_tried = (survey.designs and not survey.challengers) or rounds_left(run) <= 0
    tries = len(survey.leader.flat) + max(
        survey.designs - 1, 0
    )  # A new design counts as one try, however long it lived.
    is_flat = has_tried and len(survey.leader.flat) >= survey.base and tries >= survey.patience
    if survey.goes_on or not run.best or not (is_flat or survey.now - survey.gained >= 4 * survey.patience):
        return None
    count = run.agent_rounds - max(run.best.number, run.rounds[run.fresh_from - 1].number if run.fresh_from else 0)
    return Stopped(reason="plateau", detail=f"the last {count} rounds found nothing faster than the best.")
