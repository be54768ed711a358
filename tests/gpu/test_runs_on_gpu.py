"""Tuning and replaying on a real device."""

from support import FIXTURES, FORMAT_1, ON_STAND_IN, cli

import workbench


def test_on_a_gpu_an_estimated_run_is_measured():
    result = cli("replay", FORMAT_1, "--best", "--require-gpu", "--json")
    assert (result.returncode, result.data["evidence"], result.data["ranking"]) == (0, "measured", [3]), result.stderr


def test_a_task_is_measured_from_inductors_kernel(tmp_path):
    shape = {"batch_size": 16, "features": 256} if ON_STAND_IN else {"batch_size": 1024}
    run = workbench.tune(FIXTURES / "tasks" / "1_scaled_tanh.py", shapes=[shape], effort="quick", out=tmp_path)
    assert run.result, run.evaluation(0).reason
    assert (run.result.verdict, run.result.evidence) == ("pass", "measured"), run.result.reason
    assert set(run.result.shapes[0].baselines) == {"eager", "torch.compile"}
