"""Tools, repairs and limits within a round, through the real SDKs and the real judge."""

import json
import signal
import subprocess
import time

import pytest
from model_servers import Hang, KeepAlive, ModelServer, Overload, Status, calling, isolate, signed
from support import COMMAND, FAST, SLOW, SOFTMAX, changed, environment, reply

import workbench
from workbench.agents import retries

TYPO = changed(FAST, "def run(x):", "def run(x)")
WRONG = changed(FAST, "x - tl.max(x, 0)", "x")
WRITE, REPAIR = ("write", {"source": TYPO}), ("edit", {"old": "def run(x)", "new": "def run(x):"})
SUBMIT = ("submit", {"idea": "One pass. The row stays in registers.", "notes": "Rows of 512 fit."})
PROFILES = {"chat": 'provider = "openai"', "responses": 'provider = "openai"\napi = "responses"'}
PROFILES |= {"anthropic": 'provider = "anthropic"'}


@pytest.fixture
def tune(tmp_path, monkeypatch, softmax):
    """Tunes with a scripted model that costs $1 a reply, and 50 cents for an input that Anthropic has counted."""
    isolate(monkeypatch)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(retries, "sleep", lambda seconds: None)
    (tmp_path / "agents").mkdir()
    for name, text in PROFILES.items():
        (tmp_path / "agents" / f"{name}.toml").write_text(
            f'{text}\nmodel = "m"\nprices = {{input = 500, output = 2500}}'
        )

    def tune(script, problem=SOFTMAX, agent="chat", **settings):
        with ModelServer(script) as server:
            run = workbench.tune(problem, agent=agent, base_url=server.url, server=softmax.server, **settings)
            return run, server.requests

    return tune


@pytest.mark.parametrize("api", PROFILES)
def test_a_round_of_tools_that_is_killed_goes_on_and_pays_for_no_turn_twice(tune, tmp_path, api):
    with ModelServer([calling(WRITE, "check", thinking="First."), calling(REPAIR, "bench"), Hang()]) as server:
        words = ["tune", SOFTMAX, "--agent", api, "--base-url", server.url, "--rounds", "1"]
        process = subprocess.Popen(
            [*COMMAND, *words], env=environment(), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        while len(server.requests) < 3:
            assert process.poll() is None
            time.sleep(0.02)
        process.send_signal(signal.SIGKILL)
        process.wait()
    killed = workbench.open_run("latest")
    assert (killed.agent_rounds, killed.cost_usd) == (0, pytest.approx(2))
    with next((killed.folder / "unfinished").iterdir()).open("a") as file:
        file.write('{"entry":"repl')  # As if the kill had come in the middle of a line.

    run, (request,) = tune([calling(SUBMIT)], None, api, resume="latest")
    assert (request.prompt, request.since) == (server.requests[2].prompt, server.requests[2].since)
    assert "SyntaxError" in request.answers[1] and "times the speed of the best" in request.answers[3]
    assert ("First." if api == "chat" else signed("First.")) in json.dumps(request.since[0])
    if api == "anthropic":
        assert (
            json.dumps(request.body).count("cache_control") == 2 and "cache_control" in request.since[-1]["content"][-1]
        )
    proposed = run.round(1).proposed
    assert (run.best.number, run.kernel(1), proposed.idea, proposed.turns) == (1, FAST, "One pass", 3)
    assert (run.cost_usd, proposed.usage.cost_usd) == (pytest.approx(3), pytest.approx(3))
    log = run.file(1, "reply.md").read_text()
    assert log.count("## Turn") == 3 and "signature" not in log and not (run.folder / "unfinished").exists()


def test_a_model_without_tools_gets_two_repairs_in_the_same_conversation(tune):
    script = [reply("a", TYPO), reply("b", WRONG), reply("one pass", FAST), *[reply("hopeless", TYPO + "#\n")] * 3]
    run, requests = tune(script, rounds=2)
    assert [len(each.answers) for each in requests] == [0, 1, 2, 0, 1, 2]
    assert "SyntaxError" in requests[2].answers[0] and "NaN" in requests[2].answers[1]
    assert [(each.proposed.idea, each.outcome) for each in run.rounds[1:]] == [
        ("one pass", "pass"),
        ("hopeless", "compile_error"),
    ]


def test_the_tools_answers_and_notes_that_reach_another_problem(tune, tmp_path):
    reads = [("read", {"name": name}) for name in ("split-k", "matmul/3_persistent", "round 0", "tl.dot", "../x")]
    first = calling(("inspect", {"ir": "sass"}), *reads, ("write", {"source": FAST}), "bench")
    run, requests = tune([first, calling(("write", {"source": WRONG}))], rounds=1, turns=2, max_cost_usd=9)
    inspected, recipe, shipped, earlier, documentation, unknown, *_, benched = requests[1].answers
    assert "waiting for its loads" in inspected and "Only the hot loop" in inspected and "// line 13" in inspected
    assert recipe.startswith("# Split-K") and "flatten=True" in shipped and SLOW in earlier
    assert documentation.startswith("tl.dot(input") and "The recipes are" in unknown and "error budget" in benched
    assert "1 round, $9.00" in requests[0].prompt and "How you are scored" in requests[0].system
    assert run.kernel(1) == FAST  # The turns ran out, and an unchecked edit does not displace a benched kernel.

    tune([calling(("write", {"source": FAST}), SUBMIT)], rounds=1)
    for gpu, is_told in (("h100", True), ("a100", False)):
        prompt = tune(["Prose."], rounds=1, gpu=gpu, shapes=[{"rows": 8}])[1][0].prompt
        assert ("(softmax) Rows of 512 fit." in prompt) == is_told


def test_a_long_kernel_is_never_cut(tune, tmp_path):
    long = FAST + "".join(f"CONSTANT_{number} = {number}\n" for number in range(2000))
    (tmp_path / "long.py").write_text(long)
    assert len(long) > 30_000 and long in tune(["Prose."], start=tmp_path / "long.py", rounds=1)[1][0].prompt


def test_failed_attempts_count_toward_the_dollar_limit_across_resumes(tune):
    run, requests = tune([Overload(), Status(401)], agent="anthropic", max_cost_usd=1.2)
    assert (run.stopped.reason, run.cost_usd) == ("agent_error", pytest.approx(0.5025))
    for expected in (2, 0):
        run, requests = tune([Overload()] * 9, None, "anthropic", resume=run.folder)
        assert (run.stopped.reason, len(requests), run.cost_usd) == ("cost", expected, pytest.approx(1.5075))


def test_a_limit_in_mid_round_keeps_the_kernel_and_a_submitted_round_does_not_hide_the_limit(tune, tmp_path, softmax):
    (tmp_path / "typo.py").write_text(TYPO)
    folder = workbench.start(SOFTMAX, server=softmax.server).run.folder
    workbench.submit(folder, tmp_path / "typo.py")
    run, requests = tune(
        [calling(("write", {"source": FAST})), calling("check"), calling(SUBMIT)], None, resume=folder, max_cost_usd=1.5
    )
    assert (run.stopped.reason, len(requests), run.best.number) == ("cost", 2, 2)
    assert (run.cost_usd, run.paid_usd) == (None, pytest.approx(2))


def test_the_limit_in_minutes_ends_a_reply_that_never_does(tune):
    run, _ = tune([], rounds=0)
    run, requests = tune([KeepAlive()] * 3, None, resume=run.folder, rounds=5, max_minutes=run.minutes + 0.01)
    assert (run.stopped.reason, len(requests)) == ("time", 1)
