"""`gpu-check`: its order, its record, and its tables, on the stand-in device. `make rehearse` runs all of it."""

import contextlib
import csv
import json
import re
import subprocess
import sys

import psutil
import pytest
from stand_in_tools import events
from support import FAST, ROOT, SOFTMAX, cli

from workbench.diagnostics import gpu_check, plan
from workbench.diagnostics.gpu_check import GpuCheck, run_limited
from workbench.diagnostics.timer_test import TimerRow
from workbench.errors import UserError


def names(steps):
    return [step.name for step in steps]


def test_the_most_valuable_steps_come_first():
    order = names(plan.steps())
    assert order[:7] == ["timer", "softmax", "attention", "matmul", "gluon-attention", "gluon-matmul", "cuda"]
    assert order.index("rmsnorm") < order.index("variants-attention") < order.index("tests-timing")
    assert names(plan.named(["tune", "tests", "tune"])) == ["tune", *(each for each in order if "tests-" in each)]
    with pytest.raises(UserError, match=r"no step 'atention'\. Choose among: timer, softmax, attention"):
        plan.named(["atention"])


def test_every_gpu_test_is_in_a_step_and_collects_without_the_sdks_mcp_and_ray():
    script = "import sys, pytest; sys.modules.update(dict.fromkeys(['mcp', 'anthropic', 'openai', 'ray']))\n"
    script += "sys.exit(pytest.main(['-m', 'gpu', '--collect-only', '-q', '-p', 'no:cacheprovider']))"
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert set(re.findall(r"(\w+\.py)::", done.stdout)) == {step.subject for step in plan.named(["tests"])}


def test_a_later_call_goes_on_where_one_was_cut_off(tmp_path, monkeypatch):
    steps = plan.steps()[:5]
    statuses = {"timer": 0, "softmax": 1, "attention": KeyboardInterrupt}

    def run(command, log, limit_s):
        log.write_text("ran")
        if (status := statuses.get(command[-2], 0)) is KeyboardInterrupt:
            raise status
        return status

    monkeypatch.setattr(gpu_check, "run_limited", run)
    with pytest.raises(KeyboardInterrupt):
        list(GpuCheck(tmp_path, "H100", steps).run(steps, 100))
    lines = (tmp_path / "summary.txt").read_text().splitlines()
    assert [line.split()[1] for line in lines[2:]] == ["passed", "FAILED", "unfinished", "not", "not"]
    assert lines[1] == "Of 5 steps, 1 have passed, 1 failed and 3 are left."
    check = GpuCheck(tmp_path, "H100", steps)
    assert names(check.due()) == ["attention", "matmul", "gluon-attention", "softmax"]
    assert list(check.run(steps, 15)) == []

    # A step that no call has time for lets the others go first, and keeps what it has saved.
    statuses["attention"] = None
    for name in ("attention", "softmax"):
        (tmp_path / "steps" / name / "saved").touch()
    list(check.run(plan.named(["attention", "softmax"]), 100))
    assert names(check.due()) == ["matmul", "gluon-attention", "softmax", "attention"]
    assert [each.parent.name for each in tmp_path.glob("steps/*/saved")] == ["attention"]
    list(check.run(plan.named(["attention"]), 1000))
    assert "attention: FAILED (it hung)" in (tmp_path / "summary.txt").read_text()

    statuses.clear()
    list(check.run(check.due(), 100))
    assert check.due() == []
    monkeypatch.setattr(gpu_check.environment, "versions", lambda: {"triton": "another"})
    assert check.due() == steps
    with pytest.raises(UserError, match="holds a check of the H100"):
        GpuCheck(tmp_path, "H200", steps)
    (tmp_path / "steps.json").write_text("{")
    with pytest.raises(UserError, match=r"steps\.json is damaged"):
        GpuCheck(tmp_path, "H100", steps)


def test_a_step_that_hangs_is_stopped_with_all_that_it_started(tmp_path):
    log = tmp_path / "log"
    assert run_limited(["sh", "-c", "setsid sleep 60 & echo $!; wait"], log, 0.5) is None
    pid = int(log.read_text())
    with contextlib.suppress(psutil.NoSuchProcess):
        (sleeper,) = psutil.wait_procs([psutil.Process(pid)], timeout=1)[1] or [None]
        assert sleeper is None or sleeper.status() == psutil.STATUS_ZOMBIE
    assert run_limited(["sh", "-c", "echo more; exit 3"], log, 60) == 3 and log.read_text() == f"{pid}\nmore\n"


@pytest.mark.parametrize(
    ("times_us", "agrees"),
    [
        ({"stopwatch": 7.5, "do_bench": 7.2, "profiler": 3.1}, True),
        ({"stopwatch": 67, "do_bench": 9}, False),
        ({"stopwatch": 400, "do_bench": 1000, "profiler": 990}, False),
        ({"stopwatch": 0, "do_bench": 5}, False),
        ({"stopwatch": 50}, False),
        ({"do_bench": 50, "profiler": 48}, False),
    ],
)
def test_the_self_test_fails_a_broken_stopwatch(times_us, agrees):
    assert TimerRow(nominal_us=5, times_us=times_us).agrees == agrees


@pytest.mark.slow
def test_it_carries_on_past_failures_and_keeps_each_time_beside_its_estimate(gpu, tmp_path):
    problem = (SOFTMAX / "problem.py").read_text()
    for name, source in {
        "broken/problem.py": problem + "problem.reference = torch.zeros_like\n",
        "broken/start.py": FAST,
        "good/problem.py": problem + "problem.baselines, problem.cache = {'cublas': lambda x: x}, 'warm'\n",
        "good/start.py": FAST,
        "good/variants/1_fast.py": FAST,
        "good/variants/2_bad.py": "run = 1",
    }.items():
        (tmp_path / "kernels" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "kernels" / name).write_text(source)
    done, out = cli("gpu-check", "--steps", "broken,good", cwd=tmp_path, **gpu), tmp_path / "gpu-check"
    assert done.returncode == 1 and "Failed: broken, good" in done.stdout
    assert "error: " in (out / "steps" / "broken" / "log.txt").read_text()
    kernels, baselines, targets = (
        [line.split() for line in (out / f"{name}.txt").read_text().splitlines()[name != "baselines" :]]
        for name in ("kernels", "baselines", "targets")
    )
    assert 4 * 2**16 not in {each["bytes"] for each in events(tmp_path, "zero_")}  # A warm cache is never flushed.
    assert kernels[0][1:3] == ["measured", "estimate"]
    assert [row[0] for row in kernels[1:]] == ["good/1_fast", "good/2_bad"] and kernels[2][1] == "compile_error"
    assert [row[3] for row in baselines[1:]] == ["eager", "torch.compile", "cublas"]
    assert " ".join(targets[2]) == "good/1_fast 95% of cublas - not measured"
    assert re.fullmatch(r"good/1_fast 90% of copy bandwidth [\d.]+% (met|MISSED)", " ".join(targets[1]))
    assert re.fullmatch(r"good/1_fast 100% of torch.compile [\d.]+% (met|MISSED)", " ".join(targets[3]))

    (row,) = csv.DictReader((out / "times.csv").read_text().splitlines())
    (saved,) = json.loads((out / "steps" / "good" / "1_fast.kernel.json").read_text())["evaluation"]["shapes"]
    assert (row["kernel"], row["shape"], row["timing"]) == ("1_fast", "rows=16 cols=512", "full")
    figures = [float(row[name]) for name in ("measured_us", "estimate_us", "duty_cycle")]
    assert figures == pytest.approx([saved["time_us"], saved["estimate_us"], saved["duty_cycle"]], abs=1e-3)
