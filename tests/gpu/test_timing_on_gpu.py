"""Judging and timing on a real device."""

from sources import PRODUCT, STORE, product_problem
from support import FAST, SOFTMAX, changed, needs_hardware

import workbench


@needs_hardware("memory system to saturate")
def test_on_a_gpu_a_softmax_is_timed_near_the_bandwidth(tmp_path):
    (tmp_path / "problem.py").write_text(
        changed((SOFTMAX / "problem.py").read_text(), '16, "cols": 512', '16384, "cols": 4096')
    )
    evaluation = workbench.evaluate(tmp_path, SOFTMAX / "fast.py")
    assert (evaluation.verdict, evaluation.evidence) == ("pass", "measured"), evaluation.reason
    (shape,) = evaluation.shapes
    assert shape.skipped_baselines == {} and not any("waited for the CPU" in each for each in evaluation.warnings)
    assert 0.4 < shape.roofline.achieved / shape.roofline.measured_ceiling < 1.1
    assert shape.interval_us[1] < 1.1 * shape.interval_us[0]
    assert shape.health.sm_clock_mhz[0] > 0 and shape.health.disturbances == []


def test_on_a_gpu_an_illegal_access_costs_one_verdict(softmax):
    wild = changed(
        FAST, STORE, f"{STORE}\n    if cols == 513:\n        tl.store(y_ptr + (tl.max(e) * 1e13).to(tl.int64), 0.0)"
    )
    assert softmax.check(wild).verdict == "crash"  # So the device has passed its probe.
    assert softmax.check(FAST).verdict == "pass"


def test_on_a_gpu_both_passes_are_timed_beside_pytorchs(open_evaluator, tmp_path):
    evaluation = open_evaluator(product_problem(tmp_path)).bench(PRODUCT)
    assert (evaluation.verdict, evaluation.evidence) == ("pass", "measured"), evaluation.reason
    assert evaluation.shapes[0].skipped_baselines == {}
