"""The GPU path, unchanged, against the strict stand-in device and the CPU's clock."""

import json
import re
import subprocess
import sys
from collections import Counter
from itertools import groupby

import pytest
import test_backward
from model_servers import ModelServer
from support import FAST, FIXTURES, ROOT, SOFTMAX, changed, cli, environment, in_run, reply

import workbench
from workbench.evaluation.pipeline import evaluate_source
from workbench.review.report import write_report

STAND_IN = ROOT / "tests" / "stand_in_gpu"
STORE = "tl.store(y_ptr + base + at, e / tl.sum(e, 0), mask=at < cols)"
WITH_WARPS = changed(
    FAST,
    "run(x)",
    "run(x, *, warps=4)",
    "(cols))",
    "(cols), W=warps, num_warps=warps)",
    "constexpr",
    "constexpr, W: tl.constexpr",
)
BASELINES = """
def hungry(x):
    raise torch.OutOfMemoryError("CUDA out of memory")

def slow(x):
    return [reference(x) for _ in range(20)][0]

fast, problem.reference = reference, slow
problem.baselines = {"hungry": hungry, "incorrect": lambda x: x, "fast": fast}
"""


@pytest.fixture
def gpu(tmp_path):
    """Variables under which a process finds the stand-in, and NVIDIA's tools only if a test puts them in tmp_path."""
    return {
        "PYTHONPATH": str(STAND_IN),
        "CUDA_VISIBLE_DEVICES": "0",
        "CUDA_STAND_IN_LOG": str(tmp_path / "events"),
        "PATH": f"{tmp_path}:/usr/bin:/bin",
    }


def events(tmp_path, kind=None):
    logged = map(json.loads, (tmp_path / "events").read_text().splitlines())
    return [each for each in logged if kind in (None, each["event"])]


def install_tool(tmp_path, name, body):
    (tmp_path / name).write_text(f"#!{sys.executable} -S\n{body}")
    (tmp_path / name).chmod(0o755)


def install_ncu(tmp_path, *, permitted=True):
    install_tool(
        tmp_path,
        "ncu",
        f"PERMITTED = {permitted}\nRECORDING = {str(FIXTURES / 'ncu' / 'loop_profile.csv')!r}\n"
        + (STAND_IN / "ncu.py").read_text(),
    )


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
    assert shape.samples_us != first.shapes[0].samples_us and shape.roofline.measured_ceiling > 0

    trials = {trial.config["warps"]: trial for trial in first.shapes[0].trials}
    assert "illegal memory access" in trials[2].failure and trials[4].time_us and trials[8].time_us
    launches = Counter(each["warps"] for each in events(tmp_path, "launch"))
    assert trials[16].time_us > 2 * trials[4].time_us and launches[16] == 3 < launches[4]  # A clear loser is dropped.
    assert [(each["dynamic"], each["shape"]) for each in events(tmp_path, "torch.compile")] == [(False, [16, 512])]
    flushes = [each for each in events(tmp_path, "zero_") if each["bytes"] == 4 * 2**16]
    assert len(list(groupby(flushes, key=lambda each: each["pid"]))) > 20  # The two processes took turns.
    assert {each["file"] for each in events(tmp_path, "unlocked")} == {"detect.py"}  # Its one addition finds the GPU.

    profiled = [each["warps"] for each in events(tmp_path, "launch") if each["profiled"]]
    assert profiled == [shape.config["warps"]]
    prompt = server.requests[0].prompt
    assert first.counters and all(f"{name} {value:.4g}" in prompt for name, value in first.counters[0].values.items())
    assert "uncoalesced" in prompt and "from the counters" in prompt and "Measured on" in prompt
    assert run.file(0, "ncu.csv").exists() and not any("sanitizer" in warning for warning in first.warnings)

    page = write_report(run).read_text()
    assert page.count('class="interval"') == 1 + len(shape.baselines) and "Speedup by round (measured)" in page
    assert "over the fastest PyTorch baseline" in page and "est. " not in page

    elsewhere = cli("tune", "--resume", run.folder)
    assert elsewhere.returncode == 2 and "cannot be compared" in elsewhere.stderr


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
        result = cli("tune", SOFTMAX, *arguments, "--jobs", 2, "--json", **gpu)
    run = workbench.open_run(result.data["run"])
    assert [each.outcome for each in run.rounds] == ["pass", "wrong", "wrong", "wrong"]
    reasons = [run.evaluation(number).reason for number in (1, 2, 3)]
    assert "past the end of `y_ptr`" in reasons[0] and "In a timed call" in reasons[1] and "kernel.py:10" in reasons[2]
    assert result.stderr.count("No hardware counters") == 1 and "permission" in result.stderr.lower()
    assert "compute-sanitizer does not work here" in result.stderr
    assert "from the cost model" in server.requests[0].prompt and "ncu," not in server.requests[0].prompt

    # The broken card got a job and no verdict. Both jobs then shared the other.
    assert result.stderr.count("set aside. The GPU GPU-stand-in-1 fails a known-good kernel") == 1
    assert run.result.shapes[0].health.sm_clock_mhz == (1003, 1003)


def test_a_backward_pass_is_timed_on_both_sides_and_a_hot_card_marks_the_time(gpu, tmp_path):
    (tmp_path / "kernel.py").write_text(
        changed(test_backward.KERNEL, "assert x.is_cuda", "", "empty(x.shape, device=x.device)", "empty_like(x)")
    )
    result = cli(
        "bench", test_backward.problem(tmp_path), tmp_path / "kernel.py", "--json", **gpu, CUDA_STAND_IN_HOT="0"
    )
    assert (result.data["verdict"], result.data["evidence"]) == ("pass", "measured"), result.data["reason"]
    (shape,) = result.data["shapes"]  # A baseline that gave no gradients would have been skipped as wrong.
    assert (set(shape["baselines"]), shape["skipped_baselines"]) == ({"eager", "torch.compile"}, {})
    assert (result.data["disturbed"], shape["health"]["attempts"]) == (True, 3)
    assert "clocks were cut (heat)" in " ".join(result.data["warnings"])


def test_a_time_below_the_roofline_is_rejected(gpu):
    result = cli("bench", SOFTMAX, SOFTMAX / "fast.py", "--json", **gpu, CUDA_STAND_IN_FLAW="clock")
    assert (result.returncode, result.data["verdict"]) == (1, "rejected") and "escapes the clock" in result.data[
        "reason"
    ]


def test_a_gpu_that_torch_cannot_use_is_an_error_before_any_paid_call(gpu, tmp_path):
    with ModelServer([]) as server:
        arguments = ["--agent", "openai:scripted", "--base-url", server.url, "--out", tmp_path / "out"]
        result = cli("tune", SOFTMAX, *arguments, **gpu, CUDA_STAND_IN_FLAW="driver")
    assert (result.returncode, server.requests, (tmp_path / "out").exists()) == (2, [], False)
    assert "cannot use it" in result.stderr and "driver on your system is too old" in result.stderr


def test_the_kernel_table_of_gpu_check_carries_on_past_failures(gpu, tmp_path):
    """It has no time, so the good problem stops at its first kernel that is right."""
    problem = (SOFTMAX / "problem.py").read_text()
    for name, source in {
        "broken/problem.py": problem + "problem.reference = torch.zeros_like\n",
        "good/problem.py": problem + "problem.baselines, problem.cache = {'cublas': lambda x: x}, 'warm'\n",
        "good/start.py": FAST,
        "good/variants/1_fast.py": FAST,
        "good/variants/2_bad.py": "run = 1",
    }.items():
        (tmp_path / "kernels" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "kernels" / name).write_text(source)
    code = "from workbench.review.library_table import *\n"
    code += "print(write_tables(Path('.'), {name: content.problems()[name] for name in ('broken', 'good')}, 0))"
    result = subprocess.run(
        [sys.executable, "-c", code], env=environment(**gpu), cwd=tmp_path, capture_output=True, text=True
    )
    assert result.stdout == "False\n", result.stderr
    kernels, baselines, targets = (
        [" ".join(line.split()) for line in (tmp_path / f"{name}.txt").read_text().splitlines()]
        for name in ("kernels", "baselines", "targets")
    )
    assert "measured_us model_estimate_us" in kernels[0]
    assert 4 * 2**16 not in {each["bytes"] for each in events(tmp_path, "zero_")}  # A warm cache is never flushed.
    assert [line.split()[:2] for line in kernels[1:]] == [
        ["broken/problem", "error"],
        ["good/2_bad", "compile_error"],
        ["good/1_fast", "pass"],
    ]
    assert [line.split()[3] for line in baselines[1:]] == ["eager", "torch.compile", "cublas"]
    assert targets[1] == "broken - - - not measured" and targets[3] == "good 1_fast 95% of cublas - not measured"
    assert re.fullmatch(r"good 1_fast 90% of copy bandwidth [\d.]+% (met|MISSED)", targets[2])
    assert re.fullmatch(r"good 1_fast 100% of torch.compile [\d.]+% (met|MISSED)", targets[4])


@pytest.mark.gpu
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


@pytest.mark.gpu
def test_on_a_gpu_an_illegal_access_costs_one_verdict(softmax):
    wild = changed(
        FAST, STORE, f"{STORE}\n    if cols == 513:\n        tl.store(y_ptr + (tl.max(e) * 1e13).to(tl.int64), 0.0)"
    )
    assert evaluate_source(softmax, wild, timed=False).verdict == "crash"  # So the device has passed its probe.
    assert evaluate_source(softmax, FAST, timed=False).verdict == "pass"
