"""Seeded property tests of comparison, statistics, search and the wire format."""

import io
import math
import random

import pytest
import torch

from workbench.harness import wire
from workbench.judge import compare, statistics
from workbench.judge.budget import FLOAT32_EPS, Yardstick
from workbench.search import minimize
from workbench.text import fenced, printable, publishable, shorten


@pytest.mark.parametrize("seed", range(30))
def test_rounding_passes_and_one_bad_element_fails_at_any_scale(seed):
    chance, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    dtype = chance.choice([torch.float32, torch.bfloat16])
    rows, cols = chance.randint(1, 50), chance.randint(32, 300)
    scales = 10 ** (torch.rand(rows, 1, generator=generator).double() * 40 - 20)
    exact = torch.randn(rows, cols, generator=generator).double() * scales
    got = exact.to(dtype)
    expected = Yardstick(exact, got, torch.zeros(1), [], [], cols, FLOAT32_EPS).expected(tolerance=1)
    assert compare.excess(got, expected) < 0.2
    row, col = chance.randrange(rows), chance.randrange(cols)
    got[row, col] += chance.choice([0.1 * exact[row].abs().max(), math.nan, math.inf])
    assert compare.excess(got, expected) > 1
    assert compare.wrong_elements(got, expected).nonzero().tolist() == [[row, col]]


def test_the_error_is_the_same_in_chunks_and_infinities_must_agree(monkeypatch):
    exact = torch.randn(100, 64, generator=torch.Generator().manual_seed(0)).double()
    exact[3, 3] = -math.inf
    whole = compare.measure(exact.bfloat16(), exact, 0)
    monkeypatch.setattr(compare, "CHUNK_ELEMENTS", 500)
    pieces = compare.measure(exact.bfloat16(), exact, 0)
    assert (pieces.worst, pieces.rms) == pytest.approx((whole.worst, whole.rms))
    assert 0 < whole.worst < 2**-8
    assert compare.measure(exact.clamp(min=-1e30), exact, 0).worst == math.inf


def noisy_blocks(chance, time_us, drift):
    return [[time_us * factor * chance.lognormvariate(0, 0.03) for _ in range(9)] for factor in drift]


def test_intervals_hold_the_truth_19_times_in_20():
    chance = random.Random(0)
    intervals = [statistics.timing(noisy_blocks(chance, 50, [1] * 10)).interval_us for _ in range(1000)]
    assert 930 <= sum(low < 50 < high for low, high in intervals) <= 970


def test_a_drift_that_both_rivals_see_cancels_and_outliers_do_not_count():
    chance = random.Random(1)
    for _ in range(50):
        drift = [chance.uniform(0.7, 1.3) for _ in range(10)]
        candidate = noisy_blocks(chance, 50, drift)
        candidate[chance.randrange(10)][0] = 5000
        speedup, (low, high) = statistics.speedup(noisy_blocks(chance, 55, drift), candidate)
        assert 1.05 < low < speedup < high < 1.15


def test_a_warming_gpu_has_not_settled():
    assert not statistics.has_settled([[100], [105], [110]])
    assert not statistics.has_settled([[100], [100]])
    assert statistics.has_settled([[80], [100], [101], [100.5]])
    assert statistics.overall([1, 16], [3, 1]) == pytest.approx(2)


@pytest.mark.parametrize("seed", range(20))
def test_the_search_keeps_its_budget_and_returns_the_best_that_it_saw(seed):
    chance = random.Random(seed)
    configs = [{"a": a, "b": b, "c": c} for a in (16, 32, 64, 128) for b in (1, 2, 3) for c in ("x", None)]
    times = {repr(config): chance.choice([None, chance.random(), chance.random()]) for config in configs}
    budget, asked = chance.randint(8, 30), []
    best = minimize(configs, lambda config: asked.append(repr(config)) or times[repr(config)], budget=budget, seed=seed)
    assert len(set(asked)) == len(asked) == min(budget, len(configs))
    assert times[repr(best)] == min(times[key] for key in asked if times[key] is not None)


def through_the_wire(data):
    stream = io.BytesIO(data)

    def fill(room):
        if stream.readinto(room) < len(room):
            raise EOFError

    return wire.decode(fill, 2**20)


def test_tensors_keep_their_layout_and_damage_is_refused():
    base = torch.randn(6, 8).bfloat16()
    values = [base.t(), base[1:, ::2], base[0].expand(3, 8), torch.tensor(True), base[:0], 3, 0.5, None, (1, 2)]
    data = b"".join(wire.encode({"do": "it"}, values))
    message, back = through_the_wire(data)
    assert (message, back[5:]) == ({"do": "it"}, values[5:])
    assert all(torch.equal(a, b) and a.stride() == b.stride() for a, b in zip(back[:5], values, strict=False))
    chance, refused = random.Random(0), 0
    for _ in range(500):
        damaged = bytearray(data)
        damaged[chance.randrange(600)] = chance.choice(b'09"[{-x\xff')
        try:
            through_the_wire(bytes(damaged))
        except (ValueError, EOFError):
            refused += 1
    assert refused > 300


def test_text_stays_text(monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", "sk-0123456789abcdef")
    message = 'File "/home/someone/lib/jit.py", line 3: a / b, n//2, http://host/v1 sk-0123456789abcdef \x1b[2J'
    assert publishable(message) == 'File "jit.py", line 3: a / b, n//2, http://host/v1 <SOME_API_KEY> [2J'
    assert printable("a\tb\n\x07\x9b") == "a\tb\n"
    assert fenced("```\nx").startswith("````\n")
    assert shorten("a" * 50 + "b" * 50, 10) == "aaaaa\n[... 90 characters cut ...]\nbbbbb"
