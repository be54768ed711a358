"""What the pool does when workers die or are unfit. They are scripted here, and real in test_ray.py."""

import queue
from contextlib import closing

import pytest

from workbench.cluster import pool
from workbench.cluster.connection import ConnectionLost
from workbench.cluster.messages import WorkerMessage
from workbench.errors import UserError
from workbench.evaluation.jobs import BenchJob, EvalSpec, JobResult, PrepareJob, WorkerInfo
from workbench.hardware import gpus
from workbench.hardware.detect import Target
from workbench.problems.overrides import Overrides
from workbench.runs import environment

SPEC = EvalSpec(files={}, overrides=Overrides(), seed=0, timeout_s=1, search_budget=1)
BENCH = BenchJob(spec=SPEC, source="")
BEGUN = WorkerMessage(progress="")
DONE = WorkerMessage(answer=JobResult(start="done"))


def here(gpu="h100", **versions):
    target = Target(gpu=gpus.named(gpu), evidence="estimated", announcement="")
    return WorkerMessage(info=WorkerInfo(target=target, gpu_state={}, versions=environment.versions() | versions))


class Scripted:
    """A Launcher, whose workers say these things in turn. None is a worker's death."""

    def __init__(self, *workers):
        self.workers, self.aside, self.announced = list(workers), 0, []

    def open(self, slot, like):
        if not self.workers:
            raise UserError("No other GPU is left.")
        return ScriptedConnection(self.workers.pop(0))

    def set_aside(self, slot):
        self.aside += 1

    def close(self):
        pass

    def do(self, job=BENCH, on_timed=None):
        with closing(pool.Pool(self, 1, self.announced.append, lambda _: None)) as workers:
            return workers.start(job, lambda _: None, on_timed)()


class ScriptedConnection:
    def __init__(self, script):
        self.said = queue.Queue()
        for each in script:
            self.said.put(each)

    def receive(self):
        if (said := self.said.get()) is None:
            raise ConnectionLost("out of memory")
        return said if isinstance(said, str) else said.model_dump_json()

    def send(self, line):
        pass

    def close(self):
        self.said.put(None)

    hang_up = close


def test_a_job_outlasts_lost_unfit_and_unlike_workers():
    places = Scripted(
        [here(), BEGUN, None], [here("a100")], [here(), WorkerMessage(unfit="Its GPU fails.")], [here(), DONE]
    )
    assert (places.do().start, places.aside) == ("done", 2)
    lost, unlike, unfit = places.announced
    assert "out of memory" in lost and "Its GPU is A100" in unlike and "set aside. Its GPU fails." in unfit


def test_a_timing_is_passed_on_before_its_job_ends():
    timed = []
    assert (
        Scripted([here(), BEGUN, WorkerMessage(timed=JobResult(start="t")), DONE]).do(on_timed=timed.append).start
        == "done"
    )
    assert timed == [JobResult(start="t")]


def test_workers_that_died_while_idle_are_not_held_against_a_job():
    idle, busy = [here(), None], [here(), BEGUN, None]
    assert Scripted(idle, busy, idle, busy, [here(), DONE]).do().start == "done"


def test_a_candidate_that_ends_every_worker_costs_one_verdict():
    evaluation = Scripted(*[[here(), BEGUN, None]] * 3).do().evaluation
    assert evaluation.verdict == "crash" and "3 workers in a row" in evaluation.reason
    with pytest.raises(UserError, match="3 workers in a row"):
        Scripted(*[[here(), BEGUN, None]] * 3).do(PrepareJob(spec=SPEC))


@pytest.mark.parametrize(
    ("workers", "words"),
    [
        ([[here(), WorkerMessage(unfit="Its GPU fails.")]], "Its GPU fails. No other GPU is left."),
        ([[here(), WorkerMessage(unfit="Its GPU fails.")]] * 9, "3 workers failed on one job"),
        ([[WorkerMessage(bug="Traceback\nImportError: torch")]] * 9, "does not start: ImportError: torch"),
        ([[None]] * 9, r"does not start: out of memory\. Run"),
        ([[here(**{environment.SOURCE: "other"})]] * 9, "Install the same one"),
        ([['{"info": 1}']] * 9, "Install the same workbench"),
        ([[here(), None], [here(triton="3.0")]], "Its triton is 3.0"),
        ([[here(), WorkerMessage(refusal="The problem is random.")]], "^The problem is random.$"),
        ([[here(), None], []], "No worker came free"),
    ],
)
def test_what_stops_a_run_is_named_and_is_no_verdict(workers, words, monkeypatch):
    monkeypatch.setattr(pool, "PLACING_S", 1)
    with pytest.raises(UserError, match=words):
        Scripted(*workers).do()


def test_a_bug_in_a_worker_is_not_blamed_on_the_candidate():
    with pytest.raises(RuntimeError, match="KeyError"):
        Scripted([here(), WorkerMessage(bug="KeyError")]).do()
