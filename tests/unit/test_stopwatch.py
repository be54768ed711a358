"""The stopwatch and the duty cycle, on a virtual clock with a CPU that queues work and a GPU that does it in order."""

import random
from types import SimpleNamespace

import pytest
import torch

from workbench.evaluation.duty_cycle import spins_us
from workbench.hardware.gpus import GPUS
from workbench.harness.child import stopwatch
from workbench.harness.replies import MAX_SPIN_US

CLOCK_MHZ = 1755


class Machine:
    """`cpu_us` is the time now, and `gpu_us` the time at which the GPU will have done all that is queued."""

    def __init__(self):
        self.cpu_us = self.gpu_us = 0.0
        machine = self

        class Stream:
            def synchronize(self):
                machine.wait()

        class Event(Stream):
            def __init__(self, enable_timing):
                pass

            def record(self, stream):
                self.at_us = machine.launch(0)

            def query(self):
                return self.at_us <= machine.cpu_us

            def elapsed_time(self, end):
                assert end.query()
                return (end.at_us - self.at_us) / 1000

        self.stream = Stream()
        self.cuda = SimpleNamespace(Event=Event, Stream=Stream, current_stream=lambda: self.stream)
        self.cuda.synchronize, self.cuda._sleep = self.wait, lambda cycles: self.launch(cycles / CLOCK_MHZ)

    def launch(self, work_us):
        self.cpu_us += 1
        self.gpu_us = max(self.gpu_us, self.cpu_us) + work_us
        return self.gpu_us

    def wait(self):
        self.cpu_us = max(self.cpu_us, self.gpu_us)

    def call(self, work_us, host_us, *, before=None, after=None):
        def call(_):
            before and before()
            self.cpu_us += host_us / 2
            self.launch(work_us)
            after and after()
            self.cpu_us += host_us / 2
            return []

        return call

    def time(self, name, call, spin_us=0.0):
        return self.stopwatch.time(name, call, [0] * 30, None, [], spin_us)[0]


@pytest.fixture
def machine(monkeypatch):
    machine = Machine()
    library = SimpleNamespace(cuda=machine.cuda, accelerator=SimpleNamespace(synchronize=machine.wait))
    library.uint8, library.empty = torch.uint8, lambda *_, **__: SimpleNamespace(zero_=lambda: machine.launch(70))
    monkeypatch.setattr(stopwatch, "torch", library)
    monkeypatch.setattr(stopwatch, "time", SimpleNamespace(perf_counter=lambda: machine.cpu_us / 1e6))
    stopwatch._stop_the_clock_in_waits.cache_clear()
    machine.stopwatch = stopwatch.Stopwatch(GPUS["h100"], cold=True)
    machine.stopwatch.stage([[]], [])
    return machine


@pytest.mark.parametrize("seed", range(10))
def test_contestants_get_the_same_duty_cycle_whatever_their_host_time(machine, seed):
    chance = random.Random(seed)
    works_us = {name: chance.uniform(40, 400) for name in ("candidate", "eager", "cudnn")}
    hosts_us = {"candidate": chance.uniform(300, 600), "eager": 10, "cudnn": chance.uniform(20, 80)}
    calls = {name: machine.call(works_us[name], hosts_us[name]) for name in works_us}
    spins = spins_us({name: machine.time(name, call) for name, call in calls.items()})
    timed = {name: machine.time(name, call, spins[name]) for name, call in calls.items()}
    for name, each in timed.items():
        assert each.samples_us == pytest.approx([works_us[name]] * 30) and not each.includes_host
        assert each.duty_cycle == pytest.approx(timed["candidate"].duty_cycle, rel=0.01)
    spun_us = spins["eager"] * stopwatch.CYCLES_PER_US / CLOCK_MHZ
    assert timed["eager"].duty_cycle == pytest.approx(works_us["eager"] / (works_us["eager"] + spun_us), rel=0.01)


def test_a_far_slower_contestant_does_not_spin_for_ever(machine):
    latest = {
        "ours": machine.time("ours", machine.call(5e4, 300)),
        "theirs": machine.time("theirs", machine.call(5, 10)),
    }
    assert spins_us(latest) == pytest.approx({"ours": MAX_SPIN_US, "theirs": latest["theirs"].least_spin_us})


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("owner", ["cuda", "stream"])
def test_a_call_that_synchronises_reads_its_gpu_time(machine, when, owner):
    call = machine.call(50, 300, **{when: lambda: getattr(machine, owner).synchronize()})
    for _ in range(8):
        began_us, timed = machine.cpu_us, machine.time("it", call)
        assert timed.samples_us == pytest.approx([50] * 30) and machine.cpu_us - began_us < 0.1e6
        assert (timed.synchronizes, timed.includes_host) == (True, False)


def test_a_wait_that_cannot_be_seen_is_flagged_and_does_not_lengthen_the_spin(machine):
    call, blocks_us = machine.call(50, 300, after=machine.wait), []
    for _ in range(8):
        began_us, timed = machine.cpu_us, machine.time("it", call)
        blocks_us.append(machine.cpu_us - began_us)
        assert timed.includes_host and timed.least_spin_us < 1000
    assert blocks_us[0] < 0.12e6 and blocks_us[-1] == pytest.approx(blocks_us[1]) and blocks_us[1] < blocks_us[0] / 2


def test_a_wait_on_another_stream_does_not_stop_the_clock(machine):
    def elsewhere():
        ours, machine.stream = machine.stream, object()
        machine.cuda.synchronize()
        machine.stream = ours

    timed = machine.time("it", machine.call(50, 300, after=elsewhere))
    assert timed.includes_host and not timed.synchronizes and min(timed.samples_us) >= 50


def test_the_spin_follows_a_cpu_that_has_become_slower(machine):
    machine.time("it", machine.call(50, 10))
    timed = machine.time("it", machine.call(50, 2000))
    assert timed.samples_us == pytest.approx([50] * 30) and not timed.includes_host
