"""Compares the strategy with the first release's on simulated searches: python benchmarks/strategy.py [--seeds N]

No kernel is written, and no model is asked. A design has a ceiling that the strategy cannot see, and an agent closes
part of the gap to it in some rounds. Most new designs are dead ends, and all begin well short of their ceilings, so the
gains of a good one come late. The figures say only how the strategies behave in this model, which also guided the
choice of the strategy's constants, on other seeds. Exits 1 if a target is missed.
"""

import argparse
import random
import sys
from dataclasses import dataclass
from statistics import fmean, geometric_mean
from types import SimpleNamespace

import greedy

from workbench.costmodel.cost_model import SUSTAINED_DRAM
from workbench.evaluation.standing import LEAST_GAIN
from workbench.hardware import gpus, roofline
from workbench.records import Evaluation, ShapeResult, Work
from workbench.runs.reader import Run
from workbench.runs.schema import Judged, Proposed, Settings
from workbench.tuning import lineages
from workbench.tuning.strategy import Strategy, limit_reached

ROUNDS = 40
TARGET = 1.2
WORK = Work(flops=0, bytes=1e9, matrix_bits=None)
PEAK_US = WORK.bytes / (gpus.DEFAULT.bandwidth_gbps * SUSTAINED_DRAM) / 1e3


@dataclass(frozen=True)
class Landscape:
    start: float
    """The start's time, as a multiple of the time at the sustained peak. So are the next two."""
    first_ceiling: float
    best_ceiling: float
    dead_ends: float = 0.6
    """The share of new designs whose ceiling is no better than the first one's."""
    gains: float = 0.4
    """The chance that a correct change gains anything."""
    failures: float = 0.2
    drafts: tuple[float, float] = (2, 4)
    """The range of a new design's first time, as a multiple of its ceiling."""
    easy_gains: float = 0.7
    """The chance of a gain while a design still takes over 1.5 times as long as its ceiling."""


LANDSCAPES = {
    "late gains and dead ends": Landscape(8, 3, 1.1),
    "nine designs in ten are dead ends": Landscape(8, 3, 1.1, dead_ends=0.9),
    "a weak agent": Landscape(8, 3, 1.1, gains=0.2, easy_gains=0.4, failures=0.4),
    "first drafts often win at once": Landscape(8, 3, 1.1, drafts=(1.3, 2.5), easy_gains=0.4),
    "the first design is the best": Landscape(8, 1.5, 1.5, dead_ends=1),
    "no headroom": Landscape(1.1, 1.1, 1.1, dead_ends=1),
}


class SimulatedRun(Run):
    """A run that lives in memory. It has the fields that `Run.apply` and the strategies use."""

    def __init__(self, settings: Settings) -> None:
        self._begin(SimpleNamespace(settings=settings, agent_description="", evidence="estimated"))

    @property
    def result(self) -> Evaluation:
        time_us, known = self.best.judged.time_us, {"evidence": "estimated"}
        place = roofline.place(gpus.DEFAULT, WORK, time_us)
        shape = ShapeResult(
            shape={}, sizes=[], config={}, time_us=time_us, estimate_us=time_us, roofline=place, **known
        )
        return Evaluation(verdict="pass", reason="", gpu="", shapes=[shape], roofline_share=place.share, **known)


def search(strategy: Strategy, land: Landscape, rounds: int | None, seed: int) -> tuple[float, int]:
    """Returns the best time, as a multiple of the peak's, and the number of rounds that were spent."""
    chance, run = random.Random(seed), SimulatedRun(Settings(rounds=rounds))
    kernels: dict[int, tuple[float, float]] = {}  # Each round's time, had it been correct, and its design's ceiling.

    def log(number: int, time: float, ceiling: float, passes: bool, **fields: object) -> None:
        kernels[number] = time, ceiling
        figures = {"time_us": time * PEAK_US, "speedup": land.start / time} if passes else {}
        improved = passes and (run.best is None or land.start / time > LEAST_GAIN * run.best.judged.speedup)
        run.apply(Proposed(round=number, idea="", **fields))
        verdict = "pass" if passes else "wrong"
        run.apply(Judged(round=number, verdict=verdict, evidence="estimated", improved=improved, **figures))

    log(0, land.start, land.first_ceiling, True)
    while not (strategy.reason_to_stop(run) or limit_reached(run)):
        (move,) = strategy.next_moves(run, 1)
        time, ceiling = kernels[move.parent.number]
        last = run.rounds[-1]
        if last.outcome != "pass" and last.proposed.redesign:  # Both strategies let the agent repair a new design.
            time, ceiling = kernels[last.number]
        elif move.redesign:
            is_dead_end = chance.random() < land.dead_ends
            ceiling = (
                land.first_ceiling * chance.uniform(1, 2)
                if is_dead_end
                else chance.uniform(land.best_ceiling, land.first_ceiling)
            )
            time = ceiling * chance.uniform(*land.drafts)
        elif chance.random() < (land.easy_gains if time > 1.5 * ceiling else land.gains):
            time = ceiling * (time / ceiling) ** chance.uniform(0.2, 0.9)
        else:
            time *= chance.uniform(1, 1.1)
        passes = chance.random() > land.failures
        log(run.agent_rounds + 1, time, ceiling, passes, parent=move.parent.number, redesign=move.redesign)
    return run.best.judged.time_us / PEAK_US, run.agent_rounds


def restarted(land: Landscape, rounds: int, seed: int) -> tuple[float, int]:
    """The released strategy, resumed after each plateau until it has spent as many rounds as the new one."""
    never_stops = SimpleNamespace(next_moves=greedy.next_moves, reason_to_stop=lambda run: _resume(run))
    return search(never_stops, land, rounds, seed)


def _resume(run: Run) -> None:
    if greedy.reason_to_stop(run):
        run.fresh_from = len(run.rounds)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=300)
    seeds, is_met = range(parser.parse_args().seeds), True
    print("| simulated search | `--rounds` | speed over the old | rounds, old | new | over the old, resumed |")
    print("|---|---|---|---|---|---|")
    for name, land in LANDSCAPES.items():
        for rounds in (ROUNDS, None):
            old, new = ([search(each, land, rounds, seed) for seed in seeds] for each in (greedy, lineages))
            again = [restarted(land, spent, seed) for seed, (_, spent) in zip(seeds, new, strict=True)]
            gain, fair = (
                geometric_mean(t for t, _ in each) / geometric_mean(t for t, _ in new) for each in (old, again)
            )
            spent = [fmean(count for _, count in each) for each in (old, new)]
            print(f"| {name} | {rounds or 'none'} | {gain:.2f}x | {spent[0]:.1f} | {spent[1]:.1f} | {fair:.2f}x |")
            is_met &= gain >= TARGET if name.startswith("late") and rounds else True
            is_met &= spent[1] <= spent[0] if name == "no headroom" else True
    return int(not is_met)


if __name__ == "__main__":
    sys.exit(main())
