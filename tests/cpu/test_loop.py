"""The whole loop, through the command line, the real SDKs and scripted models on loopback."""

import json
import os
import re
import signal
import subprocess
import time
from pathlib import Path

import pytest
from model_servers import Cut, Hang, ModelServer, Reply, Status, isolate
from support import COMMAND, FAST, ROOT, SLOW, SOFTMAX, changed, cli, environment, processes_marked, reply

import workbench
from workbench.errors import UserError

GOOD = reply("one pass", FAST)
WRONG = reply("no maximum", changed(FAST, "x - tl.max(x, 0)", "x"))
BROKEN = reply("a typo", changed(FAST, "def run(x):", "def run(x)"))


def same_speed(number):
    return reply(f"note {number}", FAST + f"NOTE = {number}\n")


@pytest.fixture
def tune(tmp_path, monkeypatch, softmax):
    """Tunes the small softmax in this process, with a scripted model."""
    isolate(monkeypatch)

    def tune(script, problem=SOFTMAX, agent="openai:scripted", **settings):
        with ModelServer(script) as server:
            settings |= {"agent": agent, "base_url": server.url, "out": tmp_path, "server": softmax.server, "turns": 1}
            return workbench.tune(problem, **settings), server.requests

    return tune


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
def test_each_mistake_gets_its_feedback_and_the_good_kernel_wins(provider, tmp_path):
    script = [BROKEN, WRONG, "I would use tiles.", Status(429, retry_after=0), Cut(), GOOD, *map(same_speed, range(4))]
    with ModelServer(script) as server:
        arguments = ["--agent", f"{provider}:scripted", "--base-url", server.url, "--out", tmp_path, "--json"]
        arguments += ["--turns", 1]
        result = cli("tune", SOFTMAX, *arguments, WORKBENCH_API_KEY="not-a-real-key-123")
    prompts = [request.prompt for request in server.requests]
    assert "compile_error" in prompts[1] and "SyntaxError: expected ':'\nkernel.py, line 15" in prompts[1]
    assert "(round 2): wrong" in prompts[2] and "NaN" in prompts[2] and "e = tl.exp(x)" in prompts[2]
    assert "held no kernel" in prompts[3]
    assert prompts[3] == prompts[4] == prompts[5]  # A 429 and a cut stream are retried, and cost no round.
    assert "best kernel so far (round 4)" in prompts[6] and "not clearly faster than the best" in prompts[7]
    assert all(idea in prompts[8] for idea in ("a typo [compile_error]", "no maximum [wrong]", "one pass [pass"))
    assert "latency" in prompts[0] and "roofline" in prompts[0] and "not measured" in prompts[0]
    assert len({request.system for request in server.requests}) == 1
    assert "232448 bytes" in server.requests[0].system and "torch.softmax" in server.requests[0].system

    data, folder = result.data, Path(result.data["run"])
    assert (result.returncode, data["stop_reason"], data["rounds"], data["evidence"]) == (0, "plateau", 8, "estimated")
    assert Path(data["best"]["file"]).read_text() == FAST and data["best"]["speedup"] > 2
    assert result.stderr.startswith("No GPU here: compiling for the H100")
    fourth = workbench.open_run(folder).round(4).proposed
    assert (fourth.plan, fourth.usage.output_tokens >= 200) == ("The plan for one pass.", True)
    written = "".join(path.read_text() for path in folder.rglob("*") if path.is_file())
    assert [
        text for text in (str(tmp_path), str(ROOT), "/tmp/", "site-packages", "not-a-real-key") if text in written
    ] == []


def test_failures_in_a_row_end_the_run_and_a_hint_revives_it(tune):
    run, requests = tune([Reply(GOOD[:90], end="truncated"), Reply("No.", end="refused"), "Prose."], effort="quick")
    assert "cut off at the output limit" in requests[1].prompt and "refusal" in requests[2].prompt
    assert (run.stopped.reason, run.best.number) == ("plateau", 0) and "3 rounds in a row failed" in run.stopped.detail
    run, requests = tune([GOOD, GOOD], problem=None, resume=run.folder, hint="Keep the row in registers.", rounds=5)
    assert "Keep the row in registers." in requests[0].prompt
    assert (run.stopped.reason, run.best.number, run.round(5).judged.same_as) == ("rounds", 4, 4)


def test_a_plateau_gets_one_redesign_and_one_repair_and_the_next_run_learns_from_it(tune):
    reworded = reply("the same", '"""Words."""\n' + changed(FAST, "def run", "# More words.\n\ndef run"))
    run, requests = tune([GOOD, reworded, same_speed(0), WRONG, BROKEN, GOOD], effort="quick")
    assert (run.stopped.reason, len(requests), run.round(2).judged.same_as) == ("plateau", 5, 1)
    assert [(each.round, each.parent) for each in run.proposals if each.redesign] == [(4, 1)]
    assert "different design" in requests[3].prompt and FAST in requests[3].prompt
    assert "(round 4): wrong" in requests[4].prompt and "earlier runs" not in requests[0].prompt

    lessons = tune(["Prose."], rounds=1)[1][0].prompt.partition("earlier runs")[2]
    assert "one pass [won" in lessons and "estimated]" in lessons and "no maximum [wrong]" in lessons
    assert "earlier runs" not in tune(["Prose."], rounds=1, gpu="a100")[1][0].prompt


def test_the_dollar_limit(tune):
    run, requests = tune(["Prose."] * 4, agent="claude-sonnet", max_cost_usd=0.004)
    assert (run.stopped.reason, len(requests)) == ("cost", 2) and 0.004 <= run.cost_usd < 0.008
    run, requests = tune(["Prose."] * 2, max_cost_usd=1)
    assert (run.stopped.reason, len(requests)) == ("cost", 1) and "unknown" in run.stopped.detail
    with pytest.raises(UserError, match="needs the prices"):
        workbench.tune(SOFTMAX, agent="command:true", max_cost_usd=1)


def test_a_bad_key_stops_at_once_with_one_line(tmp_path):
    with ModelServer([Status(401)]) as server:
        result = cli("tune", SOFTMAX, "--agent", "anthropic:scripted", "--base-url", server.url, "--out", tmp_path)
    assert (result.returncode, len(server.requests)) == (1, 1)
    assert "Stopped (agent_error)" in result.stdout and "workbench tune --resume" in result.stdout


def test_a_broken_start_can_be_repaired_and_an_edited_problem_is_noticed(tune, tmp_path):
    start = tmp_path / "mine.py"
    start.write_bytes(b"\xef\xbb\xbf" + changed(SLOW, "/ total", "* total").replace("\n", "\r\n").encode())
    run, requests = tune([GOOD], start=start, rounds=1)
    assert "No kernel has passed yet" in requests[0].prompt and "(round 0): wrong" in requests[0].prompt
    assert (run.best.number, run.result.speedup) == (1, 1.0)
    with (run.folder / "problem" / "problem.py").open("a") as file:
        file.write("problem.tolerance = 100\n")
    with pytest.raises(UserError, match="has been edited"):
        tune([], problem=None, resume=run.folder)


def test_the_builtin_agent_follows_the_findings_and_its_best_file_is_a_candidate(tmp_path, softmax):
    folder = tmp_path / "mÿ problem"
    (folder / "variants").mkdir(parents=True)
    (folder / "sizes.py").write_text("COLS = 512\n")
    (folder / "problem.py").write_text(
        changed((SOFTMAX / "problem.py").read_text(), "import torch", "import sizes\nimport torch", "512", "sizes.COLS")
    )
    (folder / "start.py").write_text(SLOW)
    searched = changed(SLOW, "run(x)", "run(x, *, BLOCK=32)", "BLOCK=32)\n    return", "BLOCK=BLOCK)\n    return")
    variants = {
        "a": 'ADDRESSES = ["spills"]',
        "b": 'ADDRESSES = ["latency"]\nBUILDS_ON = "c.py"',
        "c": 'ADDRESSES = ["latency"]\nSPACE = {"BLOCK": [32, 48, 256]}',
    }
    for name, header in variants.items():
        (folder / "variants" / f"{name}.py").write_text(f'"""Idea {name}."""\n{searched}{header}\n')
    run = workbench.tune(folder, out=tmp_path / "out", server=softmax.server)
    assert [each.proposed.idea for each in run.rounds[1:]] == ["Idea c.", "Idea b.", "Idea a."]
    assert (run.stopped.reason, run.best.number) == ("plateau", 1) and "nothing left" in run.stopped.detail
    assert [trial.config["BLOCK"] for trial in run.result.shapes[0].trials if trial.failure] == [48]
    assert "with BLOCK=256: " in run.file(2, "prompt.md").read_text()
    (folder / "sizes.py").unlink()  # The run needs nothing outside itself.
    again = workbench.evaluate(run.folder / "problem", run.folder / "best.py")
    assert (again.verdict, again.time_us, again.shapes[0].config) == ("pass", run.result.time_us, {"BLOCK": 256})


def wait_for(condition, process):
    deadline = time.monotonic() + 200
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.005)


@pytest.mark.slow
def test_a_run_killed_at_any_moment_resumes_whole_and_pays_once(tmp_path):
    def logged(event, number):
        return any(f'"event":"{event}","round":{number},' in log.read_text() for log in tmp_path.glob("2*/log.jsonl"))

    def working():
        return len(processes_marked(str(tmp_path))) > 2

    with ModelServer([Hang(), WRONG, GOOD, *map(same_speed, range(4))]) as server:
        moments = [
            (lambda: logged("proposed", 0), signal.SIGKILL),
            (lambda: len(server.requests) == 1, signal.SIGKILL),
            (lambda: logged("proposed", 1) and working(), signal.SIGKILL),
            (lambda: logged("proposed", 2) and working(), signal.SIGINT),
            (lambda: logged("proposed", 3), signal.SIGKILL),
            (lambda: logged("proposed", 4) and working(), signal.SIGKILL),
        ]
        arguments = [SOFTMAX, "--agent", "openai:scripted", "--base-url", server.url, "--turns", "1"]
        for moment, how in moments:
            command = [*COMMAND, "tune", *arguments, "--out", tmp_path]
            process = subprocess.Popen(
                command,
                env=environment(CUDA_TEST_MARK=str(tmp_path)),
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            wait_for(moment, process)
            process.send_signal(how)
            output = process.communicate(timeout=60)[0]
            assert how == signal.SIGKILL or (process.returncode, "Stopped (interrupted)" in output) == (130, True), (
                output
            )
            deadline = time.monotonic() + 30
            while processes_marked(str(tmp_path)) and time.monotonic() < deadline:
                time.sleep(0.05)
            assert processes_marked(str(tmp_path)) == []
            with (workbench.open_run("latest", tmp_path).folder / "log.jsonl").open("a") as log:
                log.write('{"event":"judg')  # As if the kill had come in the middle of a line.
            arguments = ["--resume", "latest"]
        result = cli("tune", *arguments, "--out", tmp_path, "--json")
    assert (result.data["stop_reason"], result.data["best"]["round"], len(server.requests)) == ("plateau", 2, 7)
    events = [json.loads(line) for line in (Path(result.data["run"]) / "log.jsonl").read_text().splitlines()]
    assert [(e["event"], e["round"]) for e in events if "round" in e] == [
        (kind, n) for n in range(7) for kind in ("proposed", "judged")
    ]


@pytest.mark.skipif("WORKBENCH_TEST_SERVER" not in os.environ, reason="opt-in: see docs/contributing.md")
@pytest.mark.parametrize("tools", [False, True])
def test_a_real_small_model_writes_nothing_usable_and_the_run_ends_cleanly(tmp_path, tools):
    (tmp_path / "agents").mkdir()
    profile = f'provider = "openai"\nmodel = "small"\nmax_output_tokens = 150\ntools = {str(tools).lower()}\n'
    (tmp_path / "agents" / "small.toml").write_text(profile)
    words = ["--agent", "small", "--base-url", os.environ["WORKBENCH_TEST_SERVER"], "--rounds", 1, "--turns", 3]
    words += ["--hint", "Call the tool `check` now, and say nothing else."] * tools
    result = cli("tune", SOFTMAX, *words, "--json", cwd=tmp_path)
    assert (result.returncode, result.data["stop_reason"], result.data["best"]["round"]) == (0, "rounds", 0)
    run = workbench.open_run(tmp_path / result.data["run"])
    proposed, transcript = run.round(1).proposed, run.file(1, "reply.md").read_text()
    assert proposed.usage.output_tokens > 0
    if tools:  # A tool ran, and the server took its result back.
        assert proposed.turns > 1 and re.search(r"```text\n(check|inspect|bench|read|write|edit|submit) ", transcript)
