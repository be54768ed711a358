"""A small model, from its script to a package whose whole step is measured."""

from support import FIXTURES, needs_hardware

import workbench


@needs_hardware("models on its device")
def test_on_a_gpu_a_models_step_is_measured(tmp_path):
    places = {"package": tmp_path / "fast", "out": tmp_path / "results"}
    result = workbench.optimize(FIXTURES / "models" / "decoder.py", ["4", "1024"], effort="quick", **places)
    print(*result.regions_table()[1], *result.step_table()[1], *result.omissions, sep="\n")
    assert (result.evidence, result.parity.ok, result.parity.batch) == ("measured", True, [4, 24])
    assert result.step_us.after < result.step_us.before and result.measured["torch_compile"].peak_bytes
    assert not [each.reason for each in result.regions if "check" in each.reason]
