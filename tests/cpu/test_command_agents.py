"""Programs as agents. The two coding clients are stand-ins that print what their documentation shows."""

import json
import os
import shlex
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest
from support import FAST, SLOW, SOFTMAX, cli, environment, processes_marked

import workbench
from workbench.agents import retries
from workbench.agents.choose import make_agent
from workbench.agents.protocol import Prompt
from workbench.errors import AgentError
from workbench.records import quiet

REQUEST = Prompt(system="The rules.\n", prompt="The round.\n", kernel="def run(x): ...\n")
EDIT = "open('kernel.py', 'a').write('BLOCK = 2\\n')\n"
NOTE = "Idea: wider blocks\n\nFewer trips."
CLAUDE = {
    "type": "result",
    "subtype": "success",
    "is_error": False,
    "result": NOTE,
    "total_cost_usd": 0.25,
    "usage": {
        "input_tokens": 5,
        "cache_creation_input_tokens": 95,
        "cache_read_input_tokens": 900,
        "output_tokens": 70,
    },
}
CODEX = [
    {"type": "thread.started", "thread_id": "0"},
    {"type": "error", "message": "Reconnecting... 1/5"},
    {"type": "item.completed", "item": {"id": "item_0", "type": "agent_message", "text": "I will look."}},
    {"type": "item.completed", "item": {"id": "item_1", "type": "command_execution", "command": "ls"}},
    {"type": "item.completed", "item": {"id": "item_2", "type": "agent_message", "text": NOTE}},
    {"type": "turn.completed", "usage": {"input_tokens": 1000, "cached_input_tokens": 900, "output_tokens": 70}},
]


def printing(*events):
    return "".join(f"print({json.dumps(each)!r})\n" for each in events)


@pytest.fixture
def agent(tmp_path, monkeypatch):
    """Only the stand-in is on PATH, so that no real client can be reached."""
    monkeypatch.setenv("PATH", str(tmp_path))

    def make(body, name="command:mine", program="mine", timeout_s=60):
        (tmp_path / program).write_text(f"#!{sys.executable} -S\nimport os, sys, time\n{body}")
        (tmp_path / program).chmod(0o755)
        return make_agent(name, base_url=None, variants=[], timeout_s=timeout_s)

    return make


@pytest.mark.parametrize(
    ("name", "program", "events", "flags", "cost_usd"),
    [
        (
            "claude-code",
            "claude",
            [CLAUDE],
            "--print --output-format stream-json --verbose --tools Read,Edit,Write",
            0.25,
        ),
        ("codex", "codex", CODEX, "exec --json --ephemeral --skip-git-repo-check --sandbox workspace-write", None),
    ],
)
def test_a_clients_note_tokens_and_cost_are_kept(agent, name, program, events, flags, cost_usd):
    body = f"assert ' '.join(sys.argv[1:]).startswith({flags!r})\n"
    body += "assert sorted(os.listdir()) == ['kernel.py', 'prompt.md']\n"
    body += f"assert sys.stdin.read() == open('prompt.md').read() == {REQUEST.whole!r}\nprint('A warning.')\n"
    proposal = agent(body + EDIT + printing(*events), name, program).propose(REQUEST, quiet)
    assert (proposal.kernel, proposal.idea, proposal.plan) == (
        REQUEST.kernel + "BLOCK = 2\n",
        "wider blocks",
        "Fewer trips.",
    )
    usage = proposal.usage
    assert (usage.input_tokens, usage.cache_read_tokens, usage.output_tokens, usage.cost_usd) == (
        1000,
        900,
        70,
        cost_usd,
    )


@pytest.mark.parametrize(
    ("name", "program", "body", "expected"),
    [
        (
            "claude-code",
            "claude",
            printing(CLAUDE | {"is_error": True, "result": "Please run /login"}) + "exit(1)",
            "login",
        ),
        (
            "claude-code",
            "claude",
            printing(CLAUDE | {"subtype": "error_during_execution", "result": None}),
            r"during_execution.*\$0.25",
        ),
        ("claude-code", "claude", "sys.exit('unknown option --tools')", "status 1 .unknown option"),
        ("claude-code", "claude", printing(CLAUDE | {"usage": "many"}), "not in the form"),
        ("codex", "codex", printing({"type": "turn.failed", "error": {"message": "usage limit"}}) + "exit(1)", "limit"),
        ("codex", "codex", printing(*CODEX[:1]), "completed no turn"),
        ("command:mine", "mine", "sys.exit('cannot open /home/someone/key')", r"status 1 \(cannot open key\)"),
        ("command:mine", "mine", "while True: print('x' * 2**20)", "printed over 32 MiB"),
    ],
    ids=range(8),
)
def test_a_failing_program_is_reported(agent, name, program, body, expected):
    with pytest.raises(AgentError, match=expected):
        agent(body.replace("exit(1)", "sys.exit(1)"), name, program).propose(REQUEST, quiet)


@pytest.mark.parametrize("body", ["", "os.remove('kernel.py')", "open('kernel.py', 'wb').write(b'\\x80')"])
def test_a_program_that_leaves_no_new_kernel_loses_its_round(agent, body):
    proposal = agent(body).propose(REQUEST, quiet)
    assert (proposal.kernel, proposal.flaw, proposal.usage.cost_usd) == (None, "no_kernel", None)
    assert proposal.idea.startswith("No new kernel.py was left")


def gone(mark):
    deadline = time.monotonic() + 20
    while processes_marked(mark) and time.monotonic() < deadline:
        time.sleep(0.05)
    return not processes_marked(mark)


def test_a_hung_program_is_stopped_with_its_children(agent, tmp_path, monkeypatch):
    monkeypatch.setenv("MARK", str(tmp_path / "mark"))
    proposal = agent("os.fork() or os.setsid()\ntime.sleep(600)", timeout_s=1).propose(REQUEST, quiet)
    assert proposal.kernel is None and "still running after 1 s" in proposal.idea and gone(str(tmp_path / "mark"))


def test_a_client_that_times_out_keeps_its_kernel_and_its_cost(agent):
    message = {"id": "1", "model": "claude-sonnet-5-5", "usage": {"input_tokens": 500_000, "output_tokens": 100_000}}
    body = EDIT + printing(*[{"type": "assistant", "message": message}] * 2) + "sys.stdout.flush(); time.sleep(600)"
    proposal = agent(body, "claude-code", "claude", timeout_s=1).propose(REQUEST, quiet)
    assert (proposal.kernel, proposal.usage.cost_usd) == (REQUEST.kernel + "BLOCK = 2\n", 2.0)


@pytest.mark.parametrize("edits_first", [False, True])
def test_an_overloaded_client_is_tried_again_unless_it_left_a_kernel(agent, tmp_path, monkeypatch, edits_first):
    monkeypatch.setattr(retries, "sleep", lambda seconds: None)
    mark, overloaded = str(tmp_path / "tried"), CLAUDE | {"is_error": True, "result": "API Error: 529 Overloaded"}
    first = f"open({mark!r}, 'w')\n{EDIT * edits_first}{printing(overloaded)}sys.exit(1)\n"
    body = f"if not os.path.exists({mark!r}):\n{textwrap.indent(first, '    ')}{EDIT}{printing(CLAUDE)}"
    proposal = agent(body, "claude-code", "claude").propose(REQUEST, quiet)
    assert (proposal.kernel, proposal.usage.cost_usd) == (REQUEST.kernel + "BLOCK = 2\n", 0.25 if edits_first else 0.5)


@pytest.mark.parametrize("is_logged_in", [True, False])
def test_claude_code_bills_the_key_only_if_it_has_no_login(agent, monkeypatch, is_logged_in):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "made-up")
    refusal = CLAUDE | {"is_error": True, "result": "Not logged in", "total_cost_usd": 0}
    body = f"has_key = 'ANTHROPIC_API_KEY' in os.environ\nif not (has_key or {is_logged_in}):\n    {printing(refusal)}"
    body += f"    sys.exit(1)\nopen('kernel.py', 'a').write(f'KEY = {{has_key}}')\n{printing(CLAUDE)}"
    assert agent(body, "claude-code", "claude").propose(REQUEST, quiet).kernel.endswith(f"KEY = {not is_logged_in}")


MCP_CLIENT = """
import asyncio, json, sys, tomllib, mcp
words = sys.argv[1:]
if "--mcp-config" in words:
    server = json.load(open(words[words.index("--mcp-config") + 1]))["mcpServers"]["workbench"]
    assert words[words.index("--max-budget-usd") + 1] == "3.00" and "--setting-sources" in words
else:
    settings = [words[place + 1] for place, word in enumerate(words) if word == "-c"]
    server = tomllib.loads("\\n".join(settings))["mcp_servers"]["workbench"]
    assert "--ignore-user-config" in words

async def work():
    async with mcp.Client(mcp.StdioServerParameters(command=server["command"], args=server["args"])) as client:
        async def call(name, **arguments):
            return (await client.call_tool(name, arguments)).content[0].text
        names = [tool.name for tool in (await client.list_tools()).tools]
        assert names == ["write", "edit", "inspect", "check", "bench", "read", "submit"] and "`submit`" in input_text
        open("kernel.py", "w").write(FAST.replace("run(x):", "run(x)"))
        assert "SyntaxError" in await call("check")
        await call("edit", old="run(x)", new="run(x):")
        assert open("kernel.py").read() == FAST and "times the speed of the best" in await call("bench")
        await call("submit", idea="One pass")
        open("kernel.py", "w").write("too late")

input_text = sys.stdin.read()
asyncio.run(work())
"""


@pytest.mark.parametrize(
    ("name", "program", "events"), [("claude-code", "claude", [CLAUDE]), ("codex", "codex", CODEX)]
)
def test_a_client_gets_the_tools_over_mcp(tmp_path, monkeypatch, softmax, name, program, events):
    pytest.importorskip("mcp")
    (tmp_path / program).write_text(f"#!{sys.executable}\nFAST = {FAST!r}\n{MCP_CLIENT}{printing(*events)}")
    (tmp_path / program).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    settings = {"max_cost_usd": 3} if name == "claude-code" else {}
    run = workbench.tune(SOFTMAX, agent=name, rounds=1, out=tmp_path, server=softmax.server, **settings)
    assert (run.stopped.reason, run.best.proposed.idea, run.kernel(1)) == ("rounds", "One pass", FAST), run.stopped
    assert "SyntaxError" in run.file(1, "reply.md").read_text() and not (run.folder / "unfinished").exists()


def test_a_program_does_not_outlive_a_killed_workbench(tmp_path):
    script = (
        "from workbench.agents.choose import make_agent\nfrom workbench.agents.protocol import Prompt\n"
        "agent = make_agent('command:sh -c \"kill -9 $PPID; exec sleep 600\"', base_url=None, variants=[])\n"
        "agent.propose(Prompt(system='', prompt=''), print)"
    )
    killed = subprocess.run([sys.executable, "-c", script], env=environment(MARK=str(tmp_path)), capture_output=True)
    assert killed.returncode == -9 and gone(str(tmp_path))


def test_a_run_by_a_command_keeps_no_path_of_it(tmp_path):
    (tmp_path / "my agent.py").write_text(
        f"import os, sys\nif open('kernel.py').read() == {SLOW!r} and 'Edit `kernel.py`' in sys.stdin.read():\n"
        f"    open('kernel.py', 'w').write({FAST!r})\nprint('One pass. See', os.path.abspath('kernel.py'))"
    )
    words = f"command:{shlex.quote(sys.executable)} 'my agent.py'"
    result = cli("tune", SOFTMAX, "--agent", words, "--rounds", 3, "--json", cwd=tmp_path)
    run = workbench.open_run(tmp_path / result.data["run"])
    assert [each.outcome for each in run.rounds] == ["pass", "pass", "no_kernel", "no_kernel"]
    assert (run.best.number, run.best.proposed.idea.rstrip("."), result.data["cost_usd"]) == (1, "One pass", None)
    assert "You left `kernel.py` unchanged" in run.file(3, "prompt.md").read_text()
    texts = [path.read_text() for path in run.folder.rglob("*") if path.is_file()]
    assert not [text for text in texts if str(Path(sys.executable).parent) in text or "workbench-agent-" in text]
    assert "Give --agent again" in cli("tune", "--resume", run.folder, cwd=tmp_path).stderr
