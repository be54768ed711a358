"""Bottlenecks: on traces with known faults, and on other people's."""

import csv
import random

import numpy as np
import pytest
from support import SHARED, cli, needs_shared
from timelines import GEMM, LOADER, NCCL, POINTWISE, Program, program

from workbench.profiling.timeline.analysis import analyze
from workbench.profiling.timeline.spans import Spans


@pytest.fixture
def findings(tmp_path):
    return lambda made: {each.id: each for each in analyze(made.write(tmp_path / "trace.json")).findings}


def healthy(p):
    for _ in range(4):
        p.launch(GEMM, 1000, dims=[[8, 8]])


def starved(p):
    p.line("train.py:7")
    p.host(LOADER, 6000)
    p.line("train.py:8")
    healthy(p)
    p.line("train.py:9")
    p.wait()


def test_a_healthy_program_is_only_called_gpu_bound(findings):
    assert list(findings(program(healthy))) == ["gpu_bound"]


def test_a_slow_loader_and_a_wait_are_named_with_their_lines_and_bounds(findings):
    found = findings(program(starved))
    assert next(iter(found)) == "dataloader"
    assert (found["dataloader"].location, found["sync"].location) == ("train.py:7", "train.py:9")
    assert found["dataloader"].share == pytest.approx(0.6, abs=0.01)
    assert found["dataloader"].max_speedup == pytest.approx(2.5, abs=0.05)
    assert found["sync"].cost_ns == pytest.approx(3 * 4e6, rel=0.05)  # Three steps' kernels could have run under it.
    assert "the DataLoader (100%)" in found["gpu_idle"].message and found["gpu_idle"].share < 0.01


def test_a_loader_that_the_gpu_hides_is_no_finding(findings):
    assert list(findings(program(lambda p: (healthy(p), p.host(LOADER, 3000))))) == ["gpu_bound"]


def copies(kind, length, stream=7):
    return lambda p: (p.launch(f"Memcpy HtoD ({kind} -> Device)", length, "aten::to", "gpu_memcpy", stream), healthy(p))


def reduces(stream):
    return lambda p: (p.launch(NCCL, 2000, stream=stream), healthy(p))


@pytest.mark.parametrize(
    ("fault", "step", "share"),
    [
        ("transfers", copies("Pinned", 1000), 0.2),
        ("pageable_memory", copies("Pageable", 200), 0.048),
        ("communication", reduces(stream=7), 0.333),
        ("launch_bound", lambda p: [p.launch(GEMM, 5, host=46) for _ in range(50)], 0.9),
        ("fusion", lambda p: [healthy(p), *(p.launch(POINTWISE, 500, "aten::mul") for _ in range(4))], 0.25),
        ("tensor_cores_unused", lambda p: (healthy(p), p.launch("ampere_sgemm_128x64_nn", 4000)), 0.5),
        ("unaligned_shapes", lambda p: (healthy(p), p.launch("cutlass_75_tensorop_s1688gemm_tn_align1", 1000)), 0.2),
        ("gpu_idle", lambda p: (p.launch(GEMM, 1000), p.host("logging", 4000)), 0.75),
        ("changing_shapes", lambda p: p.launch(GEMM, 100, host=1000, dims=[[p.steps, 8]]), 0),
    ],
)
def test_each_fault_is_found_at_its_cost(findings, fault, step, share):
    found = findings(program(step))
    assert found[fault].share == pytest.approx(share, abs=0.012)
    assert set(found) <= {fault, "gpu_bound", "hot_kernel", "gpu_idle"}


@pytest.mark.parametrize("step", [copies("Pinned", 1000, stream=8), reduces(stream=8), copies("Pinned", 200)])
def test_what_is_hidden_or_small_is_no_finding(findings, step):
    assert list(findings(program(step))) == ["gpu_bound"]


def test_allocation_is_start_up_only_before_a_kernels_first_run(tmp_path):
    made = Program()
    for name in ("first", "second", "second", "second"):
        made.host("cudaMalloc", 5000, "cuda_runtime")
        made.launch(name, 100)
    result = analyze(made.write(tmp_path / "trace.json"))
    assert result.parts[0].start_up_ns == pytest.approx(5e6, rel=0.03) and "start-up" in result.warnings[0]
    assert (result.findings[0].id, result.findings[0].cost_ns) == ("allocation", pytest.approx(1e7, rel=0.03))


def test_a_folder_of_ranks_names_the_slowest(tmp_path):
    for rank in range(4):
        work = 3000 if rank == 2 else 1000
        made = program(lambda p, work=work: (p.launch(GEMM, work), p.launch(NCCL, 3200 - work)), rank=rank)
        made.write(tmp_path / f"{rank}.json")
    (tmp_path / "config.json").write_text('{"lr": 1}')
    result = analyze(tmp_path)
    assert "rank 2" in next(each.message for each in result.findings if each.id == "slow_rank")
    assert (result.steps, len(result.parts), result.kernels[0].calls) == (4, 4, 16)


def test_one_slow_rank_is_not_diluted_by_the_healthy_ones(tmp_path):
    for rank in range(4):
        program(healthy if rank else starved, rank=rank).write(tmp_path / f"{rank}.json")
    found = next(each for each in analyze(tmp_path).findings if each.id == "dataloader")
    assert found.message.startswith("On rank 0") and found.share == pytest.approx(0.6, abs=0.01)


def test_a_round_under_the_threshold_still_counts_towards_the_cost(tmp_path):
    for name, load_us in (("first", 1500), ("second", 4000)):
        made = program(lambda p, us=load_us: (p.host(LOADER, us), p.launch(GEMM, 10_000 - us), p.wait()))
        made.write(tmp_path / f"{name}.json")
    assert "dataloader" not in [each.id for each in analyze(tmp_path / "first.json").findings]
    found = {each.id: each for each in analyze(tmp_path).findings}
    assert found["dataloader"].share == pytest.approx(0.275, abs=0.005)
    assert found["gpu_bound"].share == pytest.approx(0.725, abs=0.005)
    assert "40%" in found["dataloader"].message and "one of 2 recordings" in found["dataloader"].message


def test_a_busy_fraction_that_misses_most_of_the_step_is_explained(tmp_path):
    result = analyze(program(starved, steps=1).write(tmp_path / "trace.json"))
    assert result.gpu_busy_fraction == 1 and "idle ends" in result.warnings[0]


def test_spans_agree_with_counting():
    draw = random.Random(0)
    for _ in range(200):
        sets = []
        for _ in range(2):
            start = np.array([draw.randrange(50) for _ in range(draw.randrange(8))], int)
            end = start + np.array([draw.randrange(12) for _ in start], int)
            sets.append((Spans.union(start, end), {t for pair in zip(start, end, strict=True) for t in range(*pair)}))
        (one, ticks), (other, other_ticks) = sets
        assert (one.total, one.overlap(other)) == (len(ticks), len(ticks & other_ticks))
        assert one.gaps(10, 40).total == len(set(range(10, 40)) - ticks)


def test_before_and_after_on_screen_in_json_and_as_a_page(tmp_path):
    name = "<script>[red]\x1b[2J"
    before = program(starved).write(tmp_path / "before.json")
    after = program(lambda p: (p.launch(name, 4000), p.wait(), p.host(name, 1000))).write(tmp_path / "after.json")
    change = cli("analyze", after, "--against", before, "--json").data["against"]
    assert change["speedup"] == pytest.approx(2, abs=0.02)
    assert {each["id"]: each["status"] for each in change["findings"]}["dataloader"] == "gone"
    shown = cli("analyze", after, "--against", before, "--html", tmp_path / "page.html").stdout
    assert "<script>[red][2J" in shown and "x the steps a second" in shown
    page = (tmp_path / "page.html").read_text()
    assert "<script" not in page and all(each in page for each in ("&lt;script&gt;", "GPU idle", "longest gaps"))
    refused = cli("analyze", after, "--html", before)
    assert refused.returncode == 2 and "write over" in refused.stderr and analyze(before)


@needs_shared
def test_other_peoples_timelines():
    tops = {
        "memcpy": "transfers",
        "nccl": "communication",
        "small_idle": "launch_bound",
        "busy": "gpu_bound",
        "workers0": "dataloader",
        "workers4": "tensor_cores_unused",
        "power": "hot_kernel",
        "2gpu": "gpu_bound",
        "decode": "launch_bound",
    }
    rows = csv.DictReader((SHARED / "profiles" / "truth.tsv").read_text().splitlines(), delimiter="\t")
    for row in (row for row in rows if row["kind"] != "ncu"):
        result = analyze(SHARED / "profiles" / row["file"])
        longest, ids = result.kernels[0], [each.id for each in result.findings]
        assert result.kind == row["kind"] and row["kernel"] in longest.name
        assert (longest.calls, longest.duration_ns) == (int(row["calls"]), int(row["duration_ns"]))
        busy = row["gpu_busy_fraction"]
        assert result.gpu_busy_fraction == (pytest.approx(float(busy), abs=5e-5) if busy else None)
        assert ids[0] == next(top for word, top in tops.items() if word in row["file"])
        assert ("dataloader" in ids) == ("workers0" in row["file"])
        assert "busy" not in row["file"] or ids == ["gpu_bound", "fusion"]
