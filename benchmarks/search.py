"""Replays the search on exhaustive sweeps, and times it: python benchmarks/search.py [FOLDER] [--seeds N]

A sweep is a .csv.gz with a column for each parameter and `time_us`, which is empty where the config failed. The targets
for regret hold for the default folder, ../shared/recordings. Exits 1 if a target is missed.
"""

import argparse
import itertools
import math
import random
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd

from workbench.search import minimize

RECORDINGS = Path(__file__).resolve().parents[2] / "shared" / "recordings"
TARGETS = {20: 0.30, 60: 0.08}
TARGET_S = 5


def regrets(path: Path, seeds: int) -> dict[tuple[str, int], float]:
    """A run that finds nothing that works counts as the slowest config."""
    sweep = pd.read_csv(path)
    times = sweep.pop("time_us").to_numpy()
    configs = sweep.to_dict("records")
    recorded = {id(config): time_us for config, time_us in zip(configs, times, strict=True) if time_us > 0}
    slowest, fastest = np.nanmax(times), np.nanmin(times)
    ordered = np.sort(np.nan_to_num(times, nan=slowest))
    row = {}
    for budget in TARGETS:
        found = [minimize(configs, lambda c: recorded.get(id(c)), budget=budget, seed=seed) for seed in range(seeds)]
        row["search", budget] = np.mean([recorded.get(id(config), slowest) for config in found]) / fastest - 1
        row["random", budget] = best_of_random(ordered, budget) / fastest - 1
    return row


def best_of_random(ordered: np.ndarray, budget: int) -> float:
    """The exact expectation of the least of `budget` different times."""
    count, budget = len(ordered), min(budget, len(ordered))
    return sum(
        math.comb(count - 1 - rank, budget - 1) / math.comb(count, budget) * each for rank, each in enumerate(ordered)
    )


def own_time_s() -> float:
    """The CPU time that it takes to choose 60 configs out of 100,000."""
    configs = [dict(zip("abcde", values, strict=True)) for values in itertools.product(range(1, 11), repeat=5)]
    chance, began = random.Random(0), time.process_time()
    minimize(configs, lambda config: 1 + abs(config["a"] * config["b"] - 24) + chance.random(), budget=60, seed=0)
    return time.process_time() - began


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=RECORDINGS)
    parser.add_argument("--seeds", type=int, default=50)
    arguments = parser.parse_args()
    paths = sorted(arguments.folder.glob("*.csv.gz"))
    if not paths:
        parser.error(f"{arguments.folder} holds no .csv.gz file. Name a folder of sweeps.")
    table = pd.DataFrame({path.name.removesuffix(".csv.gz"): regrets(path, arguments.seeds) for path in paths}).T
    table.loc["geometric mean"] = overall = np.expm1(np.log1p(table).mean())
    print(table.to_string(float_format="{:.3f}".format))
    checks = [("seconds to choose 60 of 100,000", own_time_s(), TARGET_S)]
    if arguments.folder.resolve() == RECORDINGS.resolve():
        checks += [(f"regret with {budget}", overall["search", budget], most) for budget, most in TARGETS.items()]
    for name, figure, most in checks:
        print(f"{name}: {figure:.3f}, target under {most}: {'met' if figure < most else 'MISSED'}")
    return int(any(figure >= most for _, figure, most in checks))


if __name__ == "__main__":
    sys.exit(main())
