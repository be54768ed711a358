"""`profile`, `replay` and `export` on the stand-in device."""

import json
import shutil
from importlib.metadata import version

import pytest
import torch
import torch._dynamo
from stand_in_tools import STAND_IN, install_ncu, install_tool
from support import FAST, FORMAT_1, ROOT, SOFTMAX, cli

from workbench.packaging.runtime.operator import _slower_sizes


@pytest.mark.slow
def test_nsys_records_the_steps_and_ncu_puts_the_top_kernel_on_the_roofline(tmp_path, gpu):
    install_ncu(tmp_path)
    install_tool(tmp_path, "nsys", (STAND_IN / "nsys.py").read_text())
    (tmp_path / "run.py").write_text(
        "import torch\nmodel, x = torch.nn.Linear(256, 256), torch.ones(512, 256).cuda()\n"
        "model.weight, model.bias = torch.nn.Parameter(model.weight.cuda()), None\nwhile True: model(x)"
    )
    done = cli("profile", "run.py", "--nsys", "--ncu", "--out", "out", "--problems", "p", "--json", cwd=tmp_path, **gpu)
    assert (done.returncode, done.data.get("warnings")) == (0, []), done.stderr
    assert (done.data["kind"], done.data["steps"], done.data["findings"][0]["id"]) == ("nsys", 6, "gpu_idle")
    assert done.data["problems"][0]["summary"] == "linear(512x256, 256x256)"
    assert done.data["ncu"]["kernels"][0]["roofline"] and (tmp_path / "out" / "trace.roofline.png").is_file()


@pytest.mark.slow
def test_inspect_takes_its_lines_from_ncus_samples(tmp_path, gpu):
    install_ncu(tmp_path)
    lines = cli("inspect", SOFTMAX, SOFTMAX / "fast.py", "--json", **gpu).data["lines"]
    placed = 0.5 if version("triton").startswith("3.6") else 0.9  # There, tl.max's code names no line of the kernel.
    assert {each["source"] for each in lines} == {"counters"} and sum(each["share"] for each in lines) > placed
    assert all(each["why"].endswith("(barrier)") and each["code"] in FAST for each in lines)


@pytest.mark.slow
def test_an_estimated_run_is_measured_on_a_gpu_and_then_watched(tmp_path):
    gpu = {"PYTHONPATH": str(STAND_IN), "CUDA_VISIBLE_DEVICES": "0", "PATH": "/usr/bin:/bin"}
    shutil.copytree(FORMAT_1, tmp_path / "results" / "run")
    nightly = ["replay", "--all", "--best", "--require-gpu", "--json"]
    absent = cli(*nightly, cwd=tmp_path)
    assert absent.returncode == 2 and "no usable GPU" in absent.stderr

    first = cli("replay", "run", "--best", "--json", cwd=tmp_path, **gpu)
    (best,) = first.data["kernels"]
    assert (first.returncode, best["then"]["evidence"], best["now"]["evidence"]) == (0, "estimated", "measured")
    assert not best["time_compared"] and "Only verdicts were compared" in first.stderr
    assert {"evidence", "GPU", "driver"} < {each["what"] for each in first.data["differences"]}

    best["now"] |= {"speedup": 5 * best["now"]["speedup"]}
    best["now"] |= {"speedup_interval": [5 * bound for bound in best["now"]["speedup_interval"]]}
    (tmp_path / "then.json").write_text(json.dumps(first.data))
    night = cli(*nightly, "--against", "then.json", cwd=tmp_path, **gpu)
    (kernel,) = night.data["runs"][0]["kernels"]
    assert (night.returncode, kernel["status"]) == (1, "drifted") and "baseline fell by" in kernel["why"]
    assert len(kernel["now"]["shapes"][0]["samples_us"]) == 30


@pytest.mark.slow
def test_with_a_gpu_the_operator_is_measured_and_falls_back_where_it_lost(tmp_path, monkeypatch):
    """The stand-in interprets kernels, so PyTorch wins."""
    stand_in = {"PYTHONPATH": f"{ROOT / 'tests' / 'stand_in_gpu'}:{ROOT}"}
    done = cli("export", FORMAT_1, "--out", "out", "--json", cwd=tmp_path, **stand_in)
    assert (done.returncode, done.data["why_unmeasured"]) == (0, "")
    rows = done.data["measured"]["NVIDIA Stand-in"]["rows"]
    assert [(row["mode"], row["speedup"] < 1) for row in rows] == [("eager", True), ("compiled", True)]
    assert "host overhead included: measured" in (tmp_path / "out" / "README.md").read_text()

    monkeypatch.setattr(torch.cuda, "get_device_name", ["NVIDIA Stand-in", "Another"].__getitem__)
    file = str(tmp_path / "out" / "softmax_kernel" / "measured.json")
    assert [_slower_sizes(file, device, "eager") for device in (0, 1)] == [(((16, 512),),), ()]
