"""Runs that are driven from outside: by `start` and `submit`, and by the official MCP client."""

import asyncio
import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import FAST, FIXTURES, SOFTMAX, changed, cli, environment, in_run, processes_marked
from timelines import program

import workbench
from workbench.errors import UserError

WRONG = changed(FAST, "e / tl.sum(e, 0)", "e")


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    result = cli(
        "start", SOFTMAX, "--by", "a test", "--effort", "quick", "--out", tmp_path_factory.mktemp("out"), "--json"
    )
    assert (result.returncode, result.data["rounds"], result.data["stop_reason"]) == (0, 0, None)
    assert "torch.softmax" in result.data["briefing"] and "Findings" in result.data["feedback"]
    return Path(result.data["run"])


@pytest.fixture
def folder(started, tmp_path):
    (tmp_path / "fast.py").write_text(FAST)
    (tmp_path / "wrong.py").write_text(WRONG)
    return shutil.copytree(started, tmp_path / "run")


def test_two_submissions_at_once_each_get_a_round(folder, tmp_path):
    with ThreadPoolExecutor() as pool:
        good, bad = pool.map(
            lambda name: cli("submit", folder, tmp_path / f"{name}.py", "--note", f"{name}\n\nWhy.", "--json"),
            ["fast", "wrong"],
        )
    assert (good.returncode, good.data["verdict"], good.data["improved"], bad.returncode) == (0, "pass", True, 1)
    assert good.data["shapes"][0]["speedup"] > 2 and bad.data["reason"] in bad.data["feedback"]
    run = workbench.open_run(folder)
    assert (run.kernel(good.data["round"]), run.kernel(bad.data["round"]), run.stopped) == (FAST, WRONG, None)
    events = [json.loads(line)["event"] for line in (folder / "log.jsonl").read_text().splitlines()]
    assert events == ["proposed", "judged"] * 3 and run.best.proposed.idea == "fast"
    assert run.agent_description.startswith("a test") and run.cost_usd is None


def test_an_edited_problem_is_noticed_and_tune_needs_an_agent(folder, tmp_path):
    with pytest.raises(UserError, match="name an --agent"):
        workbench.tune(resume=folder)
    with (folder / "problem" / "problem.py").open("a") as file:
        file.write("problem.tolerance = 1000\n")
    with pytest.raises(UserError, match="has been edited"):
        workbench.submit(folder, tmp_path / "wrong.py")
    assert workbench.open_run(folder).agent_rounds == 0


def test_a_submission_that_was_cut_short_is_judged_once_and_a_stopped_run_can_be_reopened(folder, tmp_path):
    def interrupt(message):
        if workbench.open_run(folder).pending:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        workbench.submit(folder, tmp_path / "fast.py", note="first words", progress=interrupt)
    turn = workbench.submit(folder, tmp_path / "fast.py", rounds=1)
    assert (turn.round.number, turn.round.proposed.idea, turn.run.stopped.reason) == (1, "first words", "rounds")
    with pytest.raises(UserError, match=r"not judged.*--reopen and a higher --rounds"):
        workbench.submit(folder, tmp_path / "fast.py")
    turn = workbench.submit(folder, tmp_path / "fast.py", reopen=True, rounds=5)
    assert (turn.round.judged.same_as, turn.run.stopped) == (1, None) and "same code as round 1" in turn.feedback


def test_an_open_run_is_shown_as_open_and_an_unverified_kernel_has_code_and_is_no_failure(folder, tmp_path):
    asm = (
        '    x = tl.inline_asm_elementwise("mov.b32 $0, %globaltimer_lo;", "=r,r", [x], tl.float32, True, 1)\n    e = '
    )
    (tmp_path / "asm.py").write_text(changed(FAST, "    e = ", asm))
    assert cli("submit", folder, tmp_path / "asm.py").returncode == 3
    assert "SR_GLOBALTIMERLO" in cli("show", folder, 1, "--sass").stdout
    assert "Open: it is waiting" in cli("show", folder).stdout and " open" in cli("runs", "--out", tmp_path).stdout
    cli("report", folder)
    page = (folder / "report.html").read_text()
    assert "0 failed, 1 unverified" in page and "Round 1, unverified" not in page and "The costliest lines" in page

    assert [cli("stop", folder, "--json").data["stop_reason"] for _ in range(2)] == ["requested"] * 2
    assert "has stopped (requested)" in cli("submit", folder, tmp_path / "fast.py").stderr
    turn = workbench.submit(folder, tmp_path / "fast.py", reopen=True, notes="Rows fit.")
    assert turn.run.is_open and "(softmax) Rows fit." in turn.feedback and turn.round.proposed.parent == 1


@pytest.mark.slow
def test_the_mcp_client_takes_a_run_from_start_to_plateau(tmp_path):
    mcp = pytest.importorskip("mcp")
    server = mcp.StdioServerParameters(
        command=sys.executable,
        args=["-m", "workbench", "mcp"],
        env=environment(CUDA_TEST_MARK=str(tmp_path)),
        cwd=tmp_path,
    )
    heard = []

    def evaluating():
        """The fork servers whose parents are the MCP server's warm processes."""
        family = {each.pid: each for each in processes_marked(str(tmp_path))}
        has_context = [each for each in family.values() if "workbench.harness.fork_server_main" in each.cmdline()]
        return {each.pid for each in has_context if "workbench.cli.warm" in each.parent().cmdline()}

    async def listen(progress, total, message):
        heard.append(message)

    async def drive():
        async with mcp.Client(server) as client:

            async def call(name, /, **arguments):
                result = await client.call_tool(name, arguments, progress_callback=listen)
                return result.content[0].text if result.is_error else result.structured_content

            tools = {tool.name: tool.description for tool in (await client.list_tools()).tools}
            assert " ".join(sorted(tools)) == "analyze bench check diff inspect list read show start stop submit"
            assert all(tools.values())
            assert (await client.get_prompt("tune")).messages[0].content.text.lstrip().startswith("# Tuning")
            assert "No problem '--help'" in await call("start", problem="--help")
            run = (await call("start", problem=str(SOFTMAX), effort="quick"))["run"]
            warm = evaluating()
            assert (await call("check", problem=str(SOFTMAX), source=WRONG))["verdict"] == "wrong"
            assert "exactly one" in await call("submit", run=run)
            turns = [await call("submit", run=run, source=FAST, note="--one pass; $(no shell)") for _ in range(4)]
            assert [(each["improved"], each["stop_reason"]) for each in turns] == [
                *((True, None), (False, None), (False, None), (False, "plateau"))
            ]
            assert len(warm) == 1 and evaluating() == warm
            assert "different design" in turns[2]["feedback"] and "trials" not in turns[0]["shapes"][0]
            assert "has stopped (plateau)" in await call("submit", run="latest", source=FAST)
            assert "$(no shell)" in (await call("show", run=run, round=1))["proposed"]["idea"]
            assert "+++" in (await call("diff", run=run))["diff"]
            listed = await call("list")
            assert [each["run"] for each in listed["runs"]] == [run] and "h100" in listed["gpus"]
            assert (await call("analyze", file=str(FIXTURES / "ncu" / "loop_profile.csv")))["kind"] == "ncu"
            trace = program(lambda p: [p.launch(f"k{n}", 100 + n) for n in range(20)]).write(tmp_path / "trace.json")
            read = await call("analyze", file=str(trace), against=str(trace))
            assert (read["kernels"][0]["name"], read["kernels_left_out"], read["against"]["speedup"]) == ("k19", 5, 1)

            inspected = await call("inspect", problem=str(SOFTMAX), source=FAST, ir="sass")
            assert "// line" in inspected["ir"] and inspected["lines"][0]["share"] > 0
            shape = [{"rows": 4}]
            assert (await call("bench", problem=str(SOFTMAX), source=FAST, shape=shape))["shapes"][0]["shape"][
                "rows"
            ] == 4
            assert (await call("read", name="tma"))["text"].startswith("# TMA")
            opened = await call("start", problem=str(SOFTMAX), rounds=9, shape=shape)
            assert opened["open"] and "9 rounds" in opened["feedback"]
            assert (await call("stop", run=opened["run"]))["stop_reason"] == "requested"

            # A cancelled call ends the warm process, and an edited problem is not judged as it was.
            hanging = call("check", problem=str(SOFTMAX), source=in_run("while True:\n    pass"))
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(hanging, 1)
            copy = shutil.copytree(SOFTMAX, tmp_path / "softmax")
            assert (await call("check", problem=str(copy), source=FAST))["verdict"] == "pass"
            assert len(evaluating()) == 1 and evaluating() != warm
            (copy / "problem.py").write_text(changed((copy / "problem.py").read_text(), "softmax(x", "softmax(-x"))
            assert (await call("check", problem=str(copy), source=FAST))["verdict"] == "wrong"

    asyncio.run(drive())
    assert "testing the problem" in heard or any("compiling" in each for each in heard)
