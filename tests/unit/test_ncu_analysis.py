import csv
import io
import json
import subprocess
import sys

import pytest
from support import FIXTURES

from workbench.errors import UserError
from workbench.profiling.ncu import metrics, stalls
from workbench.profiling.ncu import plot as roofline_plot
from workbench.profiling.ncu.analysis import analyze_text

PROFILE = FIXTURES / "ncu" / "loop_profile.csv"
COALESCED = {metrics.IDEAL_SECTORS: 16777216}
QUIET = {**COALESCED, metrics.MEMORY_BUSY: 20, metrics.DRAM_BUSY: 20, metrics.L1_BUSY: 20, metrics.L2_BUSY: 20}
BF16 = "sm__ops_path_tensor_src_bf16_dst_fp32.sum"
FFMA = "smsp__sass_thread_inst_executed_op_ffma_pred_on.sum"


def profile(*launches):
    """The loop's own profile, with a launch for each set of changes."""
    header, units, values = csv.reader(io.StringIO(PROFILE.read_text()))
    text = io.StringIO()
    writer = csv.DictWriter(text, list({**dict.fromkeys(header), **launches[0]}), quoting=csv.QUOTE_ALL)
    writer.writeheader()
    writer.writerow(dict(zip(header, units, strict=True)))
    for number, changes in enumerate(launches):
        writer.writerow({**dict(zip(header, values, strict=True)), "ID": number, **changes})
    return text.getvalue()


def test_the_fixture_has_exactly_the_metrics_of_the_loop():
    header = next(csv.reader(io.StringIO(PROFILE.read_text())))
    assert {name for name in header if metrics.is_name(name) and "device__" not in name} == set(metrics.to_collect(90))


def test_counters_and_roofline_of_the_loop():
    (kernel,) = analyze_text(PROFILE.read_text()).kernels
    assert kernel.counters["DRAM throughput (% of peak)"] == 75.07
    assert kernel.counters["bytes used per 32-byte sector"] == 8
    flops = 2 * 33554432 + 67108864 + 10485760
    assert kernel.roofline.model_dump() == {
        "ceiling": "fp32",
        "tflops": pytest.approx(flops / 160e-6 / 1e12),
        "bandwidth_gbps": pytest.approx(402653184 / 160000),
        "flops_per_byte": pytest.approx(flops / 402653184),
        "peak_tflops": pytest.approx(132 * 128 * 2 * 1.755e-3),
        "peak_bandwidth_gbps": pytest.approx(1280 * 2.619),
        "sheet_tflops": 66.9,
        "sheet_bandwidth_gbps": 3350,
    }


def test_tensor_cores_get_their_own_dense_ceiling_and_are_counted_once():
    part = "sm__ops_path_tensor_op_hgmma_src_bf16_dst_fp32_sparsity_off.sum"
    point = analyze_text(profile({BF16: 64e9, part: 64e9, metrics.TENSOR_BUSY: 50})).kernels[0].roofline
    assert (point.ceiling, point.sheet_tflops) == ("tensor bf16", 989)
    assert (point.tflops, point.peak_tflops) == pytest.approx((400, 800))


def test_uncounted_tensor_work_is_not_put_under_the_fp32_ceiling():
    point = analyze_text(profile({metrics.TENSOR_BUSY: 50})).kernels[0].roofline
    assert (point.ceiling, point.tflops, point.flops_per_byte) == ("tensor", None, None)


@pytest.mark.parametrize(
    ("changes", "top", "evidence"),
    [
        ({}, "uncoalesced", "8 of the 32 bytes"),
        (COALESCED, "memory_bound", "DRAM 75%"),
        ({**QUIET, metrics.MEMORY_BUSY: 90, metrics.L1_BUSY: 90, metrics.SM_BUSY: 90}, "cache_traffic", "L1 cache"),
        ({**QUIET, metrics.MEMORY_BUSY: 90, metrics.L2_BUSY: 90}, "cache_traffic", "L2 cache"),
        ({**QUIET, metrics.SM_BUSY: 85, metrics.TENSOR_BUSY: 85}, "compute_bound", "tensor pipe"),
        (QUIET, "latency", "80% of their cycles waiting for loads"),
        ({**QUIET, metrics.WAVES: 0.06, metrics.GRID_SIZE: 64}, "tail", "64 blocks on 132 SMs"),
        (
            {
                **QUIET,
                metrics.MEMORY_BUSY: 90,
                metrics.L1_BUSY: 90,
                metrics.WAVEFRONTS: 8e8,
                metrics.IDEAL_WAVEFRONTS: 1e8,
            },
            "bank_conflicts",
            "88% of its shared-memory wavefronts",
        ),
    ],
)
def test_the_top_finding(changes, top, evidence):
    findings = analyze_text(profile(changes)).findings
    assert findings[0].id == top
    assert evidence in findings[0].message
    assert [finding.share for finding in findings] == sorted((finding.share for finding in findings), reverse=True)


@pytest.mark.parametrize(
    ("changes", "name", "evidence"),
    [
        ({metrics.LOCAL_LOAD_SECTORS: 16777216}, "spills", "50% of the sectors"),
        ({metrics.REGISTERS: 128}, "occupancy", "25%, limited by registers"),
        ({metrics.DYNAMIC_SHARED: 100000, metrics.SHARED_CARVEOUT: 233472}, "occupancy", "limited by shared memory"),
        ({metrics.ACTIVE_THREADS: 8}, "divergence", "8.0 of 32 threads"),
        ({FFMA: 4e9}, "tensor_cores_unused", "50 TFLOP/s of fp32"),
        ({metrics.WAVES: 1.1}, "tail", "fills 10%"),
        ({stalls.metric("long_scoreboard"): 1}, "stall", "lg_throttle"),
    ],
)
def test_a_finding_appears_with_its_cause_and_not_without(changes, name, evidence):
    def messages(changes):
        findings = analyze_text(profile({**COALESCED, metrics.WAVES: 8, **changes})).findings
        return " ".join(finding.message for finding in findings if finding.id == name)

    assert evidence in messages(changes)
    assert evidence not in messages({})


def test_shares_are_of_all_kernels_together():
    result = analyze_text(profile({"Kernel Name": "short"}, {**COALESCED, metrics.DURATION: 3 * 160000}))
    assert [kernel.name for kernel in result.kernels] == ["strided_rows", "short"]
    shares = {finding.id: finding.share for finding in result.findings}
    assert shares["uncoalesced"] == pytest.approx(0.75 * 0.7507 / 4, abs=1e-3)
    assert result.findings[0].message.startswith("strided_rows is memory-bound")


def test_a_missing_metric_is_unknown():
    gone = dict.fromkeys([metrics.DURATION, metrics.SM_BUSY, metrics.TENSOR_BUSY], "n/a")
    result = analyze_text(profile({**QUIET, **gone}))
    (kernel,) = result.kernels
    assert (kernel.duration_ns, kernel.roofline.tflops) == (None, None)
    assert not any(name.startswith(("SM", "tensor", "duration")) for name in kernel.counters)
    assert "latency" not in [finding.id for finding in result.findings]
    assert "no duration" in result.warnings[0]


def test_the_plot_shows_both_roofs_and_takes_names_as_text(tmp_path):
    result = analyze_text(profile({"Kernel Name": r"k$\nope{$"}))
    roofline_plot.draw(result, tmp_path / "roofline.svg")
    drawn = (tmp_path / "roofline.svg").read_text()
    assert "this report: 59.3 TFLOP/s" in drawn and "data sheet: 66.9 TFLOP/s" in drawn and r"k$\nope{$" in drawn
    with pytest.raises(UserError, match=r"\.png"):
        roofline_plot.draw(result, tmp_path / "roofline.doc")


def test_the_command_prints_names_as_text_and_needs_no_torch(tmp_path):
    (tmp_path / "p.csv").write_text(profile({"Kernel Name": "[/bold]k"}))
    script = (
        "import sys; from pathlib import Path; from workbench.cli.analyze import analyze;"
        "analyze(Path('p.csv')); print('\\f'); analyze(Path('p.csv'), as_json=True); assert 'torch' not in sys.modules"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    shown, printed = done.stdout.split("\f")
    assert "uncoalesced: [/bold]k has" in shown and "2517 / 3352 (3350)" in shown
    result = json.loads(printed)
    assert result["kind"] == "ncu"
    assert result["kernels"][0].items() >= {"name": "[/bold]k", "calls": 1, "duration_ns": 160000}.items()
    assert result["findings"][0].keys() >= {"id", "message", "advice"}
    assert result["findings"][0]["source"] == "counters"
