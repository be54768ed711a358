"""A GPU that others use too: its lock, and what counts as a disturbed timing. NVML is a stand-in."""

import itertools
import os
import subprocess
import sys
import threading
from types import SimpleNamespace

import pynvml
import pytest
from support import environment

from workbench.errors import UserError
from workbench.hardware import detect, health, nvml
from workbench.harness.child_process import TimeLimit
from workbench.harness.gpu_lock import GpuLock

CAP, HEAT = pynvml.nvmlClocksEventReasonSwPowerCap, pynvml.nvmlClocksEventReasonSwThermalSlowdown
HOST_PID = 2**22 + 1  # Above any that this machine gives out.


def unsupported(*_):
    raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)


@pytest.fixture
def watch(monkeypatch):
    """Times nothing on a card whose answers are given as lists, of which the last value stays."""
    monkeypatch.setattr(health, "SETTLE_S", 0.2)

    def watch(reasons=(0,), pids=(), busy=(0,), **functions):
        reasons, busy = (itertools.chain(each, itertools.repeat(each[-1])) for each in (reasons, busy))
        clocks, attempts = itertools.count(1900, -10), itertools.count(1)
        answers = {
            "HandleByUUID": {"GPU-a": 1}.__getitem__,
            "CurrentClocksEventReasons": lambda _: next(reasons),
            "CurrentClocksThrottleReasons": unsupported,
            "ClockInfo": lambda _, kind: next(clocks) if kind == pynvml.NVML_CLOCK_SM else 2600,
            "PowerUsage": lambda _: 699_500,
            "Temperature": lambda *_: 71,
            "ComputeRunningProcesses": lambda _: [SimpleNamespace(pid=pid) for pid in pids],
            "UtilizationRates": lambda _: SimpleNamespace(gpu=next(busy)),
        }
        for name, function in (answers | functions).items():
            monkeypatch.setattr(pynvml, f"nvmlDeviceGet{name}", function)
        monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
        monkeypatch.setattr(pynvml, "nvmlSystemGetDriverVersion", lambda: "580.0")
        return health.watched(nvml.Card("GPU-a"), lambda read: read() or read() or next(attempts))

    return watch


def test_the_power_cap_is_recorded_and_is_no_disturbance(watch):
    attempt, found = watch(reasons=[CAP])
    assert (attempt, found.throttled_by, found.disturbances) == (1, ["power cap"], [])
    assert (found.sm_clock_mhz, found.memory_clock_mhz, found.power_w, found.temperature_c) == (
        (1890, 1900),
        2600,
        699.5,
        71,
    )


def test_a_disturbed_timing_is_taken_again_and_then_marked(watch):
    attempt, found = watch(reasons=[CAP, CAP | HEAT, CAP])
    assert (attempt, found.attempts, found.disturbances) == (2, 2, [])
    attempt, found = watch(reasons=[HEAT])
    assert (attempt, found.disturbances) == (3, ["its clocks were cut (heat)"])


@pytest.mark.parametrize(
    ("pids", "busy", "is_disturbed"),
    [
        pytest.param([os.getpid()], [100], False, id="our own work"),
        pytest.param([os.getpid(), 1], [90, 40, 0], False, id="an idle stranger"),
        pytest.param([os.getpid(), 1], [60], True, id="a busy stranger"),
        pytest.param([HOST_PID, HOST_PID + 1], [100, 100, 0], False, id="our own, under the host's numbers"),
        pytest.param([HOST_PID], [60], True, id="a stranger, under the host's numbers"),
        pytest.param([], [60], True, id="a stranger, with no process listed"),
        pytest.param([], [3], False, id="a desktop"),
    ],
)
def test_other_processes(watch, pids, busy, is_disturbed):
    assert watch(pids=pids, busy=busy)[1].disturbances == ["another process kept it 60% busy"] * is_disturbed


def test_what_a_card_or_an_old_driver_does_not_report_is_left_out(watch):
    lacking = dict.fromkeys(["PowerUsage", "UtilizationRates", "CurrentClocksEventReasons"], unsupported)
    found = watch(CurrentClocksThrottleReasons=lambda _: HEAT, **lacking)[1]
    assert (found.power_w, found.throttled_by) == (None, ["heat"])
    assert watch(HandleByUUID=unsupported) == (1, None)


def test_a_gpu_is_held_by_one_process_whose_death_frees_it_and_waiting_costs_a_candidate_no_time():
    code = "from workbench.harness.gpu_lock import *\nwith GpuLock('GPU-a'):\n    print(flush=True)\n    input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], env=environment(), **pipes) as holder:
        holder.stdout.readline()
        other, lock, said = GpuLock("GPU-b"), GpuLock("GPU-a"), []
        lock.progress = lambda message: said.append(message) or threading.Timer(1, holder.kill).start()
        clock = TimeLimit(100, lock.waited_s)
        with other, lock, lock:
            assert (other.waited_s(), said) == (0, ["waiting for the GPU, which another job has"])
            assert lock.waited_s() >= 1 and clock.left_s > 99.2


def test_a_lock_that_cannot_be_made_is_explained(monkeypatch, tmp_path):
    monkeypatch.setenv("WORKBENCH_LOCK_DIR", str(tmp_path / "absent"))
    with pytest.raises(UserError, match="Set WORKBENCH_LOCK_DIR"), GpuLock("GPU-a"):
        pass


@pytest.mark.parametrize(("visible", "warns"), [("0", True), ("", False)])
def test_a_gpu_that_a_sandbox_hides_is_not_passed_over_in_silence(monkeypatch, tmp_path, visible, warns):
    (tmp_path / "0000:18:00.0").mkdir()
    monkeypatch.setattr(nvml, "DRIVERS_GPUS", tmp_path)
    monkeypatch.setattr(pynvml, "nvmlInit", unsupported)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    target = detect.choose_target(None)
    assert (target.evidence, "out of this process's reach" in target.announcement) == ("estimated", warns)
    assert ["sandbox" in each for each in target.warnings] == [True] * warns
