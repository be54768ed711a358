"""Several rounds at once: how they are asked for, logged and counted."""

import sys
import threading
import time
from contextlib import closing

import psutil
import pytest
from model_servers import ModelServer, Status, isolate
from support import FAST, SOFTMAX, changed, reply

import workbench
from workbench.agents.choose import make_agent
from workbench.agents.protocol import Prompt
from workbench.evaluation.local_executor import LocalExecutor
from workbench.tuning import batching

BROKEN = changed(FAST, "def run(x):", "def run(x)")


@pytest.fixture
def tune(tmp_path, monkeypatch, softmax):
    """Three jobs, which one executor in this process does in turn."""
    isolate(monkeypatch)

    def tune(script, problem=SOFTMAX, **settings):
        with ModelServer(script) as server, closing(LocalExecutor(None, server=softmax.server)) as executor:
            agent = {"agent": "openai:scripted", "base_url": server.url, "stations": executor, "turns": 1}
            return workbench.tune(problem, out=tmp_path, jobs=3, **agent, **settings), server.requests

    return tune


def test_a_batch_is_one_try_and_each_request_hears_of_its_own_last_attempt(tune):
    same = [reply(f"again {number}", FAST) for number in range(11)]
    run, requests = tune([reply("one pass", FAST), same[0], reply("a typo", BROKEN), *same[1:]], effort="quick")
    assert [each.batch for each in run.rounds] == [0, 1, 1, 1, 4, 4, 4, 7, 7, 7, 10, 10, 10]
    assert [each.round for each in run.proposals if each.redesign] == [10, 12]
    assert [each.parent for each in run.proposals[4:7]] == [1, 0, 1]
    assert (run.stopped.reason, run.best.number, run.round(2).judged.same_as) == ("plateau", 1, 1)
    assert "request 2 of 3" in requests[1].prompt and "Already taken: one pass" in requests[1].prompt
    assert ["last attempt (round 3)" in each.prompt for each in requests[3:6]] == [False, False, True]
    assert [each.batch for each in workbench.open_run(run.folder).rounds] == [each.batch for each in run.rounds]


def test_paid_replies_are_judged_when_the_agent_fails_or_the_run_is_cut_and_the_limit_is_exact(tune):
    run, requests = tune([reply("a typo", BROKEN), Status(401)])
    assert (run.stopped.reason, run.round(1).outcome, len(requests)) == ("agent_error", "compile_error", 2)

    def interrupt(message):
        if message.startswith("round 2: "):
            raise KeyboardInterrupt

    run, _ = tune([reply("one pass", FAST), "Prose.", "Prose."], None, resume=run.folder, progress=interrupt)
    assert (run.stopped.reason, [each.round for each in run.waiting]) == ("interrupted", [2, 3, 4])
    run, requests = tune(["Prose."] * 3, None, resume=run.folder, rounds=6)
    assert (run.stopped.reason, run.agent_rounds, run.best.number, len(requests)) == ("rounds", 6, 2, 2)


def test_slow_requests_overlap_and_replies_come_as_they_arrive(monkeypatch):
    isolate(monkeypatch)
    monkeypatch.setattr(batching, "HEAD_START_S", 0.05)
    one_is_in = threading.Event()

    def answer(request):
        return "Idea: quick" if request.prompt == "1" else one_is_in.wait(60) and "Idea: slow"

    with ModelServer([answer, answer]) as server:
        agent, ideas = make_agent("openai:m", base_url=server.url, variants=[]), []
        for each in batching.ask(agent, 2, lambda place: Prompt(system="", prompt=str(place)), lambda _: None):
            ideas.append(each.proposal.idea)
            one_is_in.set()
    assert ideas == ["quick", "slow"]


def test_an_interrupt_stops_the_commands_that_are_still_running(monkeypatch, tmp_path):
    monkeypatch.setattr(batching, "HEAD_START_S", 0.05)
    command = f"""command:{sys.executable} -c 'import time; time.sleep(600)' {tmp_path}"""

    def running():
        return [each for each in psutil.process_iter(["cmdline"]) if str(tmp_path) in (each.info["cmdline"] or [])]

    def wait_for(condition):
        deadline = time.monotonic() + 30
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.05)

    def request_for(place):
        if place:
            wait_for(running)
            raise KeyboardInterrupt
        return Prompt(system="", prompt="")

    with pytest.raises(KeyboardInterrupt):
        list(batching.ask(make_agent(command, base_url=None, variants=[]), 2, request_for, lambda _: None))
    wait_for(lambda: not running())
