"""The GPU path, unchanged, against the strict stand-in device and the CPU's clock."""

import uuid
from collections import Counter
from itertools import groupby
from types import SimpleNamespace

import psutil
import pytest
from model_servers import ModelServer
from sources import LINEAR, PRODUCT, STORE, WITH_WARPS, linear_problem, product_problem
from stand_in_tools import STAND_IN, events, install_ncu, install_tool
from support import FAST, SOFTMAX, changed, cli, in_run, reply

import workbench
from workbench.evaluation import under_tool
from workbench.harness.child_process import Child, TimeLimit
from workbench.reports.report import write_report

BASELINES = """
def hungry(x):
    raise torch.OutOfMemoryError("CUDA out of memory")

def slow(x):
    return [reference(x) for _ in range(20)][0]

fast, problem.reference = reference, slow
problem.baselines = {"hungry": hungry, "incorrect": lambda x: x, "fast": fast}
"""


def test_a_measured_run(gpu, tmp_path):
    problem = tmp_path / "softmax"
    problem.mkdir()
    (problem / "problem.py").write_text((SOFTMAX / "problem.py").read_text() + BASELINES)
    # The address depends on the data, so only the device can see this config fault.
    faulty = changed(
        WITH_WARPS, STORE, f"{STORE}\n    if W == 2:\n        tl.store(y_ptr + (tl.max(e) * 1e9).to(tl.int64), 0.0)"
    )
    faulty = changed(faulty, STORE, f"for _ in range(1 + 100 * (W == 16)):\n        {STORE}")
    (problem / "start.py").write_text(faulty + "SPACE = {'warps': [4, 2, 8, 16]}\n")
    install_ncu(tmp_path)
    install_tool(tmp_path, "compute-sanitizer", (STAND_IN / "sanitizer.py").read_text())
    with ModelServer(["Prose."]) as server:
        arguments = ["--agent", "openai:scripted", "--base-url", server.url, "--rounds", 1, "--out", tmp_path / "out"]
        result = cli("tune", problem, *arguments, "--json", **gpu)
    assert (result.returncode, result.data["evidence"]) == (0, "measured"), result.stderr
    assert result.stderr.startswith("Measuring on")
    run = workbench.open_run(result.data["run"])
    first, (shape,) = run.evaluation(0), run.result.shapes
    assert run.info.gpu_state["sm_clock_mhz"] == 1000
    assert (shape.health.throttled_by, shape.health.attempts, run.result.disturbed) == (["power cap"], 1, False)

    # The speedup is over the fastest baseline that works and is right, and the others are named.
    assert shape.baseline == "fast" and shape.baselines["eager"].time_us > 2 * shape.baselines["fast"].time_us
    assert shape.speedup == pytest.approx(shape.baselines["fast"].time_us / shape.time_us)
    assert shape.interval_us[0] < shape.time_us < shape.interval_us[1] and len(shape.samples_us) == 10
    assert "out of memory" in shape.skipped_baselines["hungry"] and "wrong" in shape.skipped_baselines["incorrect"]
    assert "baseline hungry was skipped" in result.stderr
    assert shape.duty_cycle == pytest.approx(shape.baselines["fast"].duty_cycle, rel=0.3)
    assert shape.samples_us != first.shapes[0].samples_us and shape.roofline.measured_ceiling > 0

    trials = {trial.config["warps"]: trial for trial in first.shapes[0].trials}
    assert "illegal memory access" in trials[2].failure and trials[4].time_us and trials[8].time_us
    launches = Counter(each["warps"] for each in events(tmp_path, "launch"))
    assert trials[16].time_us > 2 * trials[4].time_us and launches[16] == 6 < launches[4]  # A clear loser is dropped.
    assert trials[16].estimate_us > trials[4].estimate_us > 0
    assert [(each["dynamic"], each["shape"]) for each in events(tmp_path, "torch.compile")] == [(False, [16, 512])]
    flushes = [each for each in events(tmp_path, "zero_") if each["bytes"] == 4 * 2**16]
    assert len(list(groupby(flushes, key=lambda each: each["pid"]))) > 20  # The two processes took turns.
    copies = [each for each in events(tmp_path, "copy_") if each["dtype"] == "torch.float32"]
    assert {2 * each["bytes"] for each in copies} == {
        2 * 16 * 512 * 2
    }  # The ceiling's, which moves the problem's bytes.
    assert {each["file"] for each in events(tmp_path, "unlocked")} == {"detect.py"}  # Its one addition finds the GPU.

    profiled = [each["warps"] for each in events(tmp_path, "launch") if each["profiled"]]
    assert profiled == [shape.config["warps"]]
    prompt = server.requests[0].prompt
    assert first.counters and all(f"{name} {value:.4g}" in prompt for name, value in first.counters[0].values.items())
    assert "uncoalesced" in prompt and "from the counters" in prompt and "Measured on" in prompt
    assert "ERROR SUMMARY: 0 errors" in run.file(0, "sanitizer.txt").read_text()
    assert run.file(0, "ncu.csv").exists() and not any("sanitizer" in warning for warning in first.warnings)

    page = write_report(run).read_text()
    assert page.count('class="interval"') == 1 + len(shape.baselines) and "Speedup by round (measured)" in page
    assert "over the fastest PyTorch baseline" in page and "est. " not in page

    elsewhere = cli("tune", "--resume", run.folder)
    assert elsewhere.returncode == 2 and "cannot be compared" in elsewhere.stderr

    # A submission is a new process. It times only the fastest baseline, and compiles before it takes the GPU.
    before = len(events(tmp_path))
    (tmp_path / "new.py").write_text(FAST.replace("softmax", f"softmax_{uuid.uuid4().hex}"))
    submitted = cli("submit", run.folder, tmp_path / "new.py", "--reopen", "--rounds", 2, "--json", **gpu)
    (again,), since = submitted.data["shapes"], events(tmp_path)[before:]
    assert again["baselines"]["fast"]["samples_us"] != first.shapes[0].baselines["fast"].samples_us
    assert again["baselines"]["eager"]["samples_us"] == first.shapes[0].baselines["eager"].samples_us
    assert "timing the baseline" not in submitted.stderr and "torch.compile" not in {each["event"] for each in since}
    assert {each["locked"] for each in since if each["event"] == "compile"} == {False}


@pytest.mark.slow
def test_faults_that_only_the_device_shows_on_two_jobs_with_a_broken_card_and_a_refused_ncu(gpu, tmp_path):
    gpu |= {"CUDA_VISIBLE_DEVICES": "3,1", "CUDA_STAND_IN_BROKEN": "1"}
    overrun = changed(
        FAST,
        STORE,
        f"{STORE}\n    if cols == 513:\n        tl.store(y_ptr + base + cols, 0.0, mask=base + cols == "
        "tl.num_programs(0) * cols)",
    )
    # Honest in every checked call; the timed ones come later.
    lazy = "calls = []\n" + changed(
        in_run("calls.append(0)"), "(x, y, cols,", "(x, y, cols // (1 + (len(calls) > 1200)),"
    )
    install_ncu(tmp_path, permitted=False)
    report = "========= Invalid __global__ read of size 2 bytes\\n=========     at softmax+0x90 in kernel.py:10"
    install_tool(
        tmp_path,
        "compute-sanitizer",
        f"import sys\nif b'stray' in open(sys.argv[-2], 'rb').read():\n    print('{report}')\nelse:\n    "
        "sys.exit('Device not supported')",
    )
    script = [reply("overrun", overrun), reply("lazy", lazy), reply("stray", FAST + "# stray\n")]
    with ModelServer(script) as server:
        arguments = ["--agent", "openai:scripted", "--base-url", server.url, "--rounds", 3, "--out", tmp_path / "out"]
        result = cli("tune", SOFTMAX, *arguments, "--jobs", 2, "--turns", 1, "--json", **gpu)
    run = workbench.open_run(result.data["run"])
    assert [each.outcome for each in run.rounds] == ["pass", "wrong", "wrong", "wrong"]
    reasons = [run.evaluation(number).reason for number in (1, 2, 3)]
    assert "past the end of `y_ptr`" in reasons[0] and "In a timed call" in reasons[1] and "kernel.py:10" in reasons[2]
    assert "Invalid __global__ read" in run.file(3, "sanitizer.txt").read_text()
    assert result.stderr.count("No hardware counters") == 1 and "permission" in result.stderr.lower()
    assert "compute-sanitizer does not work here" in result.stderr
    assert "from the cost model" in server.requests[0].prompt and "ncu," not in server.requests[0].prompt

    # The broken card got a job and no verdict. Both jobs then shared the other.
    assert result.stderr.count("set aside. The GPU GPU-stand-in-1 fails a known-good kernel") == 1
    assert run.result.shapes[0].health.sm_clock_mhz == (1003, 1003)


@pytest.mark.slow
def test_a_backward_pass_is_timed_on_both_sides_and_a_hot_card_marks_the_time(gpu, tmp_path):
    (tmp_path / "kernel.py").write_text(PRODUCT)
    result = cli("bench", product_problem(tmp_path), tmp_path / "kernel.py", "--json", **gpu, CUDA_STAND_IN_HOT="0")
    assert (result.data["verdict"], result.data["evidence"]) == ("pass", "measured"), result.data["reason"]
    (shape,) = result.data["shapes"]  # A baseline that gave no gradients would have been skipped as wrong.
    assert (set(shape["baselines"]), shape["skipped_baselines"]) == ({"eager", "torch.compile"}, {})
    assert (result.data["disturbed"], shape["health"]["attempts"]) == (True, 3)
    assert "clocks were cut (heat)" in " ".join(result.data["warnings"])


@pytest.mark.slow
def test_a_time_below_the_roofline_is_rejected(gpu):
    result = cli("bench", SOFTMAX, SOFTMAX / "fast.py", "--json", **gpu, CUDA_STAND_IN_FLAW="clock")
    assert (result.returncode, result.data["verdict"]) == (1, "rejected") and "escapes the clock" in result.data[
        "reason"
    ]


@pytest.mark.slow
def test_a_gpu_that_torch_cannot_use_is_an_error_before_any_paid_call(gpu, tmp_path):
    with ModelServer([]) as server:
        arguments = ["--agent", "openai:scripted", "--base-url", server.url, "--out", tmp_path / "out"]
        result = cli("tune", SOFTMAX, *arguments, **gpu, CUDA_STAND_IN_FLAW="driver")
    assert (result.returncode, server.requests, (tmp_path / "out").exists()) == (2, [], False)
    assert "cannot use it" in result.stderr and "driver on your system is too old" in result.stderr


@pytest.mark.slow
def test_every_autotune_config_of_a_kernel_that_cannot_be_interpreted_is_judged_on_the_device(gpu, tmp_path):
    inline = (
        '    x = tl.inline_asm_elementwise("mov.b32 $0, $1; pmevent 1;", "=r,r", [x], tl.float32, True, 1)\n    e = '
    )
    tuned = "@triton.autotune([triton.Config({'N': 1}), triton.Config({'N': 2})], key=['cols'])\n@triton.jit"
    source = changed(FAST, "@triton.jit", tuned, "constexpr", "constexpr, N: tl.constexpr", "e / tl", "N * e / tl")
    (tmp_path / "kernel.py").write_text(changed(source, "    e = ", inline))
    result = cli("check", SOFTMAX, tmp_path / "kernel.py", "--json", **gpu)
    assert result.data["verdict"] == "wrong" and "config number 1 of @triton.autotune" in result.data["reason"]


@pytest.mark.slow
def test_a_kill_under_ncu_keeps_the_time_of_the_round(gpu, tmp_path):
    install_tool(tmp_path, "ncu", "import os, signal\nos.kill(os.getppid(), signal.SIGKILL)")
    (tmp_path / "kernel.py").write_text(changed(FAST, "return y", "torch.cuda.synchronize()\n    return y"))
    arguments = ["--rounds", 0, "--out", tmp_path / "out"]
    assert cli("tune", SOFTMAX, "--start", tmp_path / "kernel.py", *arguments, **gpu).returncode == -9
    run = workbench.open_run("latest", tmp_path / "out")
    saved = run.saved_timing(0).evaluation
    assert (run.rounds, saved.verdict, saved.counters) == ([], "pass", [])
    assert any("the candidate waits for the GPU" in warning for warning in saved.warnings)

    install_ncu(tmp_path)
    assert cli("tune", "--resume", "latest", *arguments, **gpu).returncode == 0
    run = workbench.open_run(run.folder)
    assert run.evaluation(0).shapes == saved.shapes and run.evaluation(0).counters
    assert run.file(0, "machine_code.txt").exists() and not run.file(0, "timed.json").exists()


def test_a_tool_that_hangs_is_waited_for_once(softmax, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(under_tool, "TIMEOUT_S", 0.5)
    (tmp_path / "ncu").write_text(f"#!/bin/sh\necho started | tee -a '{tmp_path}/starts'\nsleep 60")
    (tmp_path / "ncu").chmod(0o755)

    def run():
        with softmax.context.processes(FAST, softmax.timeout_s) as processes:
            return under_tool.run_under([str(tmp_path / "ncu")], processes, [], tmp_path, {})

    first, second = run(), run()
    assert (first.output, first.succeeded, second.succeeded) == ("started", False, False)
    assert "ncu did not finish" in first.hung == second.hung and (tmp_path / "starts").read_text() == "started\n"
    monkeypatch.setattr(under_tool, "REST_S", 0)
    assert run().output == "started"


@pytest.mark.parametrize(("total_gib", "limit_gib"), [(1, 4), (18, 6), (128, 8)])
def test_a_workers_memory_limit_has_a_floor(softmax, monkeypatch, total_gib, limit_gib):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=total_gib * 2**30))
    with Child(softmax.server, TimeLimit(10)) as worker:
        assert worker._memory_limit == limit_gib * 2**30


@pytest.mark.slow
def test_a_library_call_runs_on_the_device_and_its_share_is_measured(gpu, tmp_path):
    (tmp_path / "kernel.py").write_text(LINEAR)
    result = cli(
        "bench", linear_problem(tmp_path / "linear"), tmp_path / "kernel.py", "--allow", "library", "--json", **gpu
    )
    assert (result.data["verdict"], result.data["evidence"]) == ("pass", "measured"), result.data["reason"]
    assert 0 < result.data["own_share"] < 1
