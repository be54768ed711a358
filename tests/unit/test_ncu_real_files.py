"""Other people's profiles, which are kept beside the repository and not in it."""

import csv
import random
import shutil
from functools import cache
from importlib.util import find_spec

import pytest
from support import SHARED

from workbench.errors import UserError
from workbench.profiling.ncu import metrics, reading
from workbench.profiling.ncu.analysis import analyze
from workbench.profiling.ncu.launch import launches

PROFILES = SHARED / "profiles"
REPORT = PROFILES / "ncu" / "a40_beamformer_tensor_full.ncu-rep"
pytestmark = pytest.mark.skipif(not PROFILES.is_dir(), reason="../shared/profiles is absent")
# The last column of truth.tsv, as a finding and the words that it must have.
TOP = {
    "a40_beamformer_tensor_full.ncu-rep": ("memory_bound", "DRAM 67%"),
    "a100_cutlass_int8_full.ncu-rep": ("tail", "too small to fill the GPU: 0.89 waves"),
    "rtx3070_scan_full.ncu-rep": ("latency", "58% of their cycles waiting for the rest of the block at a barrier"),
    "a6000_sgemm_raw.csv": ("cache_traffic", "L1/TEX 93%"),
    "t4_copy_details.csv": ("uncoalesced", "8 of the 32 bytes"),
    "rtx5090_gemv_details.csv": ("tail", "too small to fill the GPU: 0.7 waves"),
    "a100_elementwise_log.txt": ("latency", "DRAM 41%"),
    "rtx5070_mma_gemm_log.txt": ("compute_bound", "on the tensor pipe: SM 83%"),
}


@cache
def truth():
    with (PROFILES / "truth.tsv").open() as file:
        return {row["file"]: row for row in csv.DictReader(file, delimiter="\t")}


@pytest.fixture(params=TOP)
def path(request):
    if request.param.endswith(".ncu-rep") and not (find_spec("ncu_report") or shutil.which("ncu")):
        pytest.skip("neither the ncu-report package nor ncu is installed")
    return PROFILES / "ncu" / request.param


def test_the_longest_kernel_and_the_top_finding(path):
    result, expected = analyze(path), truth()[f"ncu/{path.name}"]
    longest = result.kernels[0]
    assert expected["kernel"] in longest.name
    assert (longest.calls, longest.duration_ns) == (int(expected["calls"]), int(expected["duration_ns"]))
    assert result.findings[0].id == TOP[path.name][0]
    assert TOP[path.name][1] in result.findings[0].message
    assert result.warnings == []


def test_occupancy_equals_ncus_own(path):
    for launch in launches(reading.read(path)):
        theirs = launch.values.pop(metrics.THEORETICAL_OCCUPANCY)
        if metrics.REGISTERS in launch.values:
            for limit in metrics.BLOCK_LIMITS.values():
                launch.values.pop(limit, None)
        assert 100 * launch.occupancy().fraction == pytest.approx(theirs, abs=0.006)


def test_the_flops_of_a_known_matrix_product():
    naive = analyze(PROFILES / "ncu" / "a6000_sgemm_raw.csv").kernels[0]
    assert naive.roofline.tflops * 1e3 * naive.duration_ns == pytest.approx(2 * 4096**3, rel=0.01)


def test_a_truncated_report_is_refused(tmp_path):
    whole = REPORT.read_bytes()
    for end in [4, 6, len(whole) - 1, *random.Random(0).sample(range(11, len(whole)), 30)]:
        (tmp_path / "cut.ncu-rep").write_bytes(whole[:end])
        with pytest.raises(UserError, match="truncated"):
            analyze(tmp_path / "cut.ncu-rep")


@pytest.mark.skipif(not (find_spec("ncu_report") and shutil.which("ncu")), reason="needs ncu-report, and ncu on PATH")
def test_an_installed_ncu_reads_a_report_as_the_package_does(monkeypatch):
    def summary():
        return [(k.calls, k.duration_ns, k.occupancy, [f.id for f in k.findings]) for k in analyze(REPORT).kernels]

    by_package = summary()
    monkeypatch.setattr(reading, "find_spec", lambda name: None)
    assert summary() == by_package
