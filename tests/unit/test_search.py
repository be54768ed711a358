"""The search, on small made-up spaces."""

import itertools
import math
import random
from statistics import mean

import pytest

from workbench.search import minimize

VALUES = [
    [16, 32, 48, 64],
    [0, 1, 2],
    [-1.5, 0.25, 1e300, math.inf],
    [True, False],
    ["rows", "columns", ""],
    [None, 128, 168],
    [(16, 16), (32, 64), (8,), (), None, ((1, 2), "x")],
    [[1, 2], [2, 1]],
    [7],
]


def grid(**values):
    return [dict(zip(values, choice, strict=True)) for choice in itertools.product(*values.values())]


TILES = grid(m=[8, 16, 32, 64, 128, 256], n=[8, 16, 32, 64, 128, 256], k=[1, 2, 3, 4, 5], order=["a", "b", "c", "d"])


def bowl(config):
    """Fastest, at 1, in a config that the search's own preferences are against."""
    away = math.log2(config["m"] / 256) ** 2 + math.log2(config["n"] / 64) ** 2 + (config["k"] - 3) ** 2
    return 1 + away / 10 + (config["order"] != "c") / 2


def trace(configs, time_of, **options):
    asked = []
    best = minimize(configs, lambda config: asked.append(config) or time_of(config), **options)
    return best, asked


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(60))
def test_on_any_space_it_keeps_its_budget_repeats_nothing_and_returns_the_best_that_it_saw(seed):
    chance = random.Random(seed)
    kinds = chance.sample(VALUES, chance.randint(0, 5))
    configs = [
        {f"p{place}": chance.choice(values) for place, values in enumerate(kinds) if chance.random() < 0.9}
        for _ in range(chance.choice([1, 2, 10, 80]))
    ]
    failing, budget = chance.choice([0, 0.3, 0.9, 1]), chance.randint(0, 25)
    times = {repr(c): None if chance.random() < failing else chance.choice([0, 1, chance.random()]) for c in configs}
    best, asked = trace(configs, lambda config: times[repr(config)], budget=budget, seed=-seed)
    assert len(set(map(repr, asked))) == len(asked) == min(budget, len(times))
    working = [config for config in asked if times[repr(config)] is not None]
    assert best is min(working, key=lambda config: times[repr(config)], default=configs[0])


def test_no_configs_is_an_error():
    with pytest.raises(ValueError, match="at least one config"):
        minimize([], bowl, budget=1, seed=0)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_time_that_is_not_finite_is_a_failure(bad):
    configs = grid(a=[1, 2, 3, 4])
    assert minimize(configs, lambda c: 5 if c["a"] == 3 else bad, budget=4, seed=0, first=configs[:1]) == {"a": 3}


def test_one_seed_gives_one_search_whatever_the_names_and_the_unit_of_time():
    _, asked = trace(TILES, bowl, budget=15, seed=1)
    assert trace(TILES, lambda config: 1000 * bowl(config), budget=15, seed=1)[1] == asked
    assert trace(TILES, bowl, budget=15, seed=2)[1] != asked
    renamed = [dict(enumerate(config.values())) for config in TILES]
    _, again = trace(renamed, lambda config: bowl(TILES[renamed.index(config)]), budget=15, seed=1)
    assert [list(config.values()) for config in again] == [list(config.values()) for config in asked]


def test_first_configs_come_first_within_the_budget():
    first = [TILES[9], {"m": 7}, dict(reversed(TILES[9].items())), TILES[3], TILES[5]]
    assert trace(TILES, bowl, budget=6, seed=0, first=first)[1][:3] == [TILES[9], TILES[3], TILES[5]]
    assert trace(TILES, bowl, budget=2, seed=0, first=first)[1] == [TILES[9], TILES[3]]


def test_ahead_names_the_next_config_and_likely_ones_and_changes_nothing():
    told = []

    def ahead(upcoming):
        told.append(upcoming.copy())
        upcoming.clear()

    _, asked = trace(TILES, bowl, budget=30, seed=0, first=TILES[:2], ahead=ahead)
    assert asked == trace(TILES, bowl, budget=30, seed=0, first=TILES[:2])[1] == [each[0] for each in told]
    for step, upcoming in enumerate(told):
        assert len(upcoming) <= 30 - step and not any(config in asked[:step] for config in upcoming)
    assert sum(config in upcoming for config, upcoming in zip(asked[1:], told, strict=False)) >= 8


@pytest.mark.parametrize("idle", [[1], range(1, 13)], ids=["small", "large"])
def test_it_finds_the_bottom_of_a_bowl(idle):
    configs = [config | {"idle": value} for config in TILES for value in idle]
    assert mean(bowl(minimize(configs, bowl, budget=40, seed=seed)) for seed in range(5)) < 1.05


def test_it_reads_the_sizes_inside_a_tuple():
    configs = grid(tile=list(itertools.product([2**power for power in range(16)], repeat=2)))

    def time_of(config):
        return 1 + math.log2(config["tile"][0] / 8) ** 2 + math.log2(config["tile"][1] / 512) ** 2

    assert all(minimize(configs, time_of, budget=25, seed=seed) == {"tile": (8, 512)} for seed in range(5))


def test_it_finds_the_best_at_the_edge_of_what_fits_and_fails_less_often_than_chance():
    def time_of(config):
        return None if config["m"] * config["n"] * config["k"] > 2048 else bowl(config)

    working = [time for time in map(time_of, TILES) if time]
    runs = [trace(TILES, time_of, budget=40, seed=seed) for seed in range(8)]
    assert mean(time_of(best) for best, _ in runs) < 1.05 * min(working)
    assert mean(time_of(config) is None for _, asked in runs for config in asked) < 1 - len(working) / len(TILES)


def test_it_finds_the_one_corner_that_works():
    def time_of(config):
        return bowl(config) if config["m"] * config["n"] * config["k"] <= 128 else None

    assert all(time_of(minimize(TILES[::-1], time_of, budget=20, seed=seed)) for seed in range(8))


@pytest.mark.slow
def test_a_long_search_reaches_every_config():
    best, asked = trace(TILES[-160:], bowl, budget=1000, seed=0)
    assert bowl(best) == 1 and len(set(map(repr, asked))) == len(asked) == 160
