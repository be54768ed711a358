"""Gluon through the whole judge: each fault of synchronisation is named, whatever the values."""

import csv

import pytest
from support import ROOT, SHARED, changed, cli, needs_shared, write_problem
from triton.experimental.gluon.language.nvidia.hopper import tma

from workbench.hardware.gpus import GPUS
from workbench.languages import registry

SPECIALISED = (ROOT / "kernels/matmul/variants/gluon_3_warp_specialised.py").read_text()
INPUTS = "lambda m, n, k, dtype, device: (torch.randn(m, k, dtype=dtype), torch.randn(n, k, dtype=dtype))"
FAULTS = {
    # The change, the verdict, and words of the reason.
    "phase": (("done // STAGES % 2)", "0)"), ("wrong", "crash"), "phase"),
    "no arrival": (
        ("mbarrier.arrive(free.index((done + STAGES - 1) % STAGES), pred=start > 0)", "pass"),
        "crash",
        "of line 90's `barriers`[0]",
    ),
    "deadlock": (("(done // STAGES + 1) % 2", "done // STAGES % 2"), "crash", "a deadlock"),
    "early release": (("warpgroup_mma_wait(1,", "warpgroup_mma_wait(2,"), "wrong", "the wgmma at line"),
    "few bytes": ((" + w.block_type.nbytes", ""), ("wrong", "crash"), "bytes"),
    "early reuse": (("tma.store_wait(0)\n            staged", "staged"), "wrong", "the TMA store at line"),
    "early end": (("    tma.store_wait(0)\n\n\n", "\n\n"), "wrong", "the program may end"),
}


@pytest.fixture(scope="module")
def problem(tmp_path_factory):
    fields = {"shapes": [{"m": 384, "n": 512, "k": 512}], "multiple_of": {"n": 8, "k": 8}, "dtype": "torch.bfloat16"}
    return write_problem(tmp_path_factory.mktemp("product"), "lambda x, w: x @ w.T", INPUTS, **fields)


@pytest.fixture(scope="module")
def product(problem, softmax):
    with type(softmax)(problem, server=softmax.server) as evaluator:
        yield evaluator


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_named(product, name):
    change, verdicts, words = FAULTS[name]
    source = changed(SPECIALISED, *change)
    result = product.check(source)
    assert result.verdict in verdicts and words in result.reason and ", line " in result.reason, result.reason


def test_a_fault_in_a_persistent_programs_second_tile_is_found(tmp_path, open_evaluator):
    fields = {"shapes": [{"m": 4096, "n": 4096, "k": 64}], "multiple_of": {"n": 8, "k": 8}, "dtype": "torch.bfloat16"}
    first = "        acc = hopper.warpgroup_mma_init(gl"
    evaluator = open_evaluator(write_problem(tmp_path, "lambda x, w: x @ w.T", INPUTS, **fields))
    result = evaluator.check(changed(SPECIALISED, first, f"        done = 0\n{first}"))
    assert result.verdict in ("wrong", "crash") and "phase" in result.reason, result.reason


def test_a_run_goes_on_to_gluon_unless_a_language_is_named(problem, tmp_path):
    (problem / "variants").mkdir()
    (problem / "variants/gluon_1.py").write_text(changed(SPECIALISED, 'BUILDS_ON = "gluon_2_persistent.py"\n', ""))
    (problem / "start.py").write_text((ROOT / "kernels/matmul/start.py").read_text())
    options = ("tune", problem, "--out", tmp_path, "--effort", "quick", "--json")
    assert cli(*options, "--language", "triton").returncode == 0
    assert cli(*options).returncode == 0
    runs = sorted(tmp_path.glob("*/rounds"), key=lambda folder: len(list(folder.iterdir())))
    assert [len(list(each.iterdir())) for each in runs] == [1, 2]
    assert '"language": "gluon"' in (runs[1] / "001/evaluation.json").read_text()
    assert '"verdict": "pass"' in (runs[1] / "001/evaluation.json").read_text()
    assert "What torch.compile would run is estimated at" in (runs[1].parent / "README.md").read_text()


def test_a_variant_says_which_gpus_it_is_for():
    assert [key for key, gpu in GPUS.items() if registry.runs_on(SPECIALISED, gpu)] == ["h100", "h100-pcie", "h200"]
    assert all(registry.runs_on("run = None", gpu) for gpu in GPUS.values())


@needs_shared
def test_a_fence_between_partitions_is_needed(open_evaluator):
    with (SHARED / "hopper/cases.tsv").open() as table:
        (case,) = (row for row in csv.DictReader(table, delimiter="\t") if "no fence_async" in row["what it shows"])
    source = (SHARED / "hopper" / case["file"]).read_text()
    for old, new in {"async_copy_global_to_shared": "async_load", "async_copy_shared_to_global": "async_store"}.items():
        source = source.replace(old, new) if hasattr(tma, new) else source
    result = open_evaluator(SHARED / "hopper/matmul").check(source)
    assert result.verdict == "wrong" and "a missing fence" in result.reason
