"""Profiling a program on a real device."""

import time

import pytest
import torch
import torch._dynamo
from profiled import findings, here, train
from support import ROOT, needs_hardware
from torch import nn

import workbench


@needs_hardware("CUPTI")
def test_on_a_gpu_the_trace_has_kernels_and_the_wait_has_its_line(tmp_path):
    model, x = nn.Linear(4096, 4096, device="cuda"), torch.randn(4096, 4096, device="cuda")
    optimizer = torch.optim.SGD(model.parameters())
    with workbench.profile(tmp_path / "traces", problems=tmp_path / "problems") as recorder:
        for _ in range(10):
            train(model, optimizer, x)
            model.bias.sum().item()
            time.sleep(0.02)
    result, found = recorder.analyze(), findings(recorder)
    assert result.steps == 6 and result.kernels and 0 < result.gpu_busy_fraction < 1
    assert found["sync"].location == here(-4) and found["sync"].cost_ns
    assert found["gpu_idle"].location == here(-4)
    assert recorder.outcome.problems[0].summary.startswith("linear(4096x4096")


@needs_hardware("warp sampling")
def test_ncus_samples_find_the_lines_that_wait_for_memory():
    compiled = workbench.inspect("softmax", ROOT / "kernels" / "softmax" / "start.py")
    if refusal := next((each for each in compiled.warnings if each.startswith("No hardware counters")), None):
        pytest.skip(refusal)
    assert compiled.lines[0].source == "counters" and sum(each.share for each in compiled.lines) > 0.8
    assert any("long_scoreboard" in each.why for each in compiled.lines[:3])
