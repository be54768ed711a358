"""The strategy, on runs that live in memory."""

import random
from types import SimpleNamespace

import pytest

from workbench.hardware import gpus, roofline
from workbench.records import Evaluation, ShapeResult, Work
from workbench.runs.reader import Run
from workbench.runs.schema import Judged, Proposed, Settings
from workbench.tuning import lineages
from workbench.tuning.strategy import limit_reached

WORK = Work(flops=0, bytes=0.9 * gpus.DEFAULT.bandwidth_gbps * 1e6, matrix_bits=None)
"""It takes 1000 us at the sustained peak."""


class Scripted(Run):
    def __init__(self, start_us, baseline_us=None, **settings):
        self._begin(SimpleNamespace(settings=Settings(**settings), agent_description=""))
        self.evidence, self.yardstick_us = "measured" if baseline_us else "estimated", baseline_us or start_us
        self.log(0, start_us)

    def log(self, number, time_us, **fields):
        figures = {"time_us": time_us, "speedup": self.yardstick_us / time_us} if time_us else {}
        improved = bool(time_us) and (not self.best or 1.01 * time_us < self.best.judged.time_us)
        self.apply(Proposed(round=number, idea="", **fields))
        verdict = "pass" if time_us else "wrong"
        self.apply(Judged(round=number, verdict=verdict, evidence=self.evidence, improved=improved, **figures))

    @property
    def result(self):
        time_us, known = self.best.judged.time_us, {"evidence": self.evidence, "speedup": self.best.judged.speedup}
        place = roofline.place(gpus.DEFAULT, WORK, time_us)
        shape = ShapeResult(shape={}, sizes=[], config={}, time_us=time_us, estimate_us=0, roofline=place, **known)
        return Evaluation(verdict="pass", reason="", gpu="", shapes=[shape], roofline_share=place.share, **known)

    def play(self, agent, jobs=1):
        """`agent` gets a move and its parent's time, and returns the new kernel's. Returns why the run stopped."""
        while not (stopped := lineages.reason_to_stop(self) or limit_reached(self)):
            first = self.agent_rounds + 1
            for number, move in enumerate(lineages.next_moves(self, jobs), first):
                fields = {"parent": move.parent.number, "redesign": move.redesign, "batch": first}
                self.log(number, agent(move, move.parent.judged.time_us), **fields)
        return stopped.reason


def no_faster(move, time_us):
    return 1.05 * time_us


def test_patience_grows_with_the_headroom_to_the_roofline_and_to_the_baseline():
    runs = [Scripted(1100), Scripted(1700), Scripted(1700, baseline_us=1200), Scripted(9000)]
    assert [run.play(no_faster) for run in runs[:3]] == ["plateau"] * 3 and runs[3].play(no_faster)
    rounds = [run.agent_rounds for run in runs]
    assert rounds[0] == 4 and rounds == sorted(set(rounds))


@pytest.mark.parametrize("limit", [{"rounds": 30}, {"max_cost_usd": 5, "rounds": 30}])
def test_with_a_limit_only_a_plateau_near_the_roofline_ends_the_run(limit):
    far, near = Scripted(1700, **limit), Scripted(1100, **limit)
    assert (far.play(no_faster), near.play(no_faster), near.agent_rounds) == ("rounds", "plateau", 4)
    designs = [each for each in far.proposals if each.redesign]
    assert len(designs) >= 4 and {each.parent for each in designs} == {0}


def test_a_slower_design_matures_and_wins():
    def agent(move, time_us):
        return 6000 if move.redesign else time_us if move.parent.number == 0 else max(0.85 * time_us, 2000)

    run = Scripted(4000)
    run.play(agent)
    assert run.best.judged.time_us == 2000 and [each.parent for each in run.proposals[4:8]] == [0, 4, 5, 6]


def test_small_gains_add_up():
    run = Scripted(1200, rounds=12)
    assert run.play(lambda move, time_us: 0.996 * time_us) == "rounds" and run.best.number == 12


def test_parallel_requests_get_different_parents():
    run, chance = Scripted(9000, rounds=12), random.Random(0)
    run.play(lambda move, time_us: time_us * chance.uniform(0.8, 1.1), jobs=3)
    assert [len({each.parent for each in run.proposals[first : first + 3]}) for first in (4, 7, 10)] == [3, 3, 3]


@pytest.mark.parametrize("seed", range(20))
def test_without_a_limit_any_run_without_gains_ends_on_a_plateau(seed):
    chance = random.Random(seed)
    run = Scripted(start_us := chance.uniform(1100, 20_000), effort="thorough", jobs=2)
    assert run.play(lambda move, _: chance.choice([None, start_us * chance.uniform(1, 3)])) == "plateau"
