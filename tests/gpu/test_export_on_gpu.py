"""Exported packages on a real device."""

import torch
from exporting import exports, run_their_tests, tuned  # noqa: F401
from support import SOFTMAX, needs_hardware

import workbench


@needs_hardware("driver that works without the workbench")
def test_on_a_gpu_every_exported_kernel_runs(exports):
    assert "SKIPPED" not in run_their_tests(exports)


def test_on_a_gpu_an_export_is_measured(tmp_path, tuned):
    done = workbench.export(tuned(SOFTMAX, SOFTMAX / "fast.py"), tmp_path / "measured")
    assert [row["mode"] for row in done.measured[torch.cuda.get_device_name()]["rows"]] == ["eager", "compiled"]
