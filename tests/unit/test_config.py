"""workbench.toml, completion and colour."""

import contextlib
import os
import pty
import re
import shutil
import subprocess

import pytest
from support import COMMAND, FIXTURES, cli, environment
from typer.testing import CliRunner

from workbench.cli.app import app
from workbench.errors import UserError
from workbench.runs.reader import Run
from workbench.tuning import api

FILE = 'agent = "openai:m"\nbase_url = "http://127.0.0.1:1"\nmax-cost = 5\nseed = 7\nray = "local"\nout = "my runs"\n'


@pytest.fixture
def tune(tmp_path, monkeypatch):
    """What `workbench.tune` is called with."""
    monkeypatch.chdir(tmp_path)
    calls = []
    monkeypatch.setattr(api, "tune", lambda _, **given: calls.append(given) or Run(FIXTURES / "run-format-1"))

    def tune(text, *arguments):
        (tmp_path / "workbench.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        assert CliRunner().invoke(app, ["tune", *arguments], catch_exceptions=False).exit_code == 0
        return {name: value for name, value in calls.pop().items() if value is not None and not callable(value)}

    return tune


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_file_gives_what_the_flags_do_not(tune, encoding):
    given = tune(FILE.replace("\n", "\r\n").encode(encoding), "softmax", "--seed", "3")
    assert (given["agent"], given["max_cost_usd"], given["seed"], str(given["out"])) == ("openai:m", 5, 3, "my runs")


def test_another_agent_does_not_get_the_files_server_and_a_resumed_run_keeps_its_settings(tune):
    assert "base_url" in tune(FILE, "softmax") and "base_url" not in tune(FILE, "softmax", "--agent", "claude-opus")
    assert tune(FILE, "--resume", "latest", "--rounds", "9").keys() == {"resume", "rounds", "out", "ray"}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("efort = 'quick'", "unknown key 'efort'. Did you mean effort?"),
        ("[tune]\nrounds = 3", "under no .heading."),
        ("rounds = '3'", "rounds = '3'. Give a whole number"),
        ("jobs = true", "Give a whole number"),
        ("jobs = 0", "jobs = 0. .* greater than or equal to 1"),
        ("timeout = nan", "Give a number"),
        ("effort = 'most'", "'quick', 'normal' or 'thorough'"),
        ("gpu = 'h1000'", "h100"),
        ("effort = quick", "not valid TOML"),
    ],
)
def test_a_mistake_in_the_file_is_named(tune, text, words):
    with pytest.raises(UserError, match=f"^workbench.toml .*{words}"):
        tune(text, "softmax")


def test_the_shell_completes_commands_problems_and_the_runs_in_the_files_folder(tmp_path):
    (tmp_path / "workbench.toml").write_text("out = 'mine'")
    shutil.copytree(FIXTURES / "run-format-1", tmp_path / "mine" / "a-run")

    def offered(line):
        place = str(len(line.split(" ")) - 1)
        return cli(cwd=tmp_path, _WORKBENCH_COMPLETE="complete_bash", COMP_WORDS=line, COMP_CWORD=place).stdout.split()

    assert offered("workbench tu") == ["tune"] and offered("workbench tune so") == ["softmax"]
    assert offered("workbench show ") == ["latest", "a-run"] and "a100" in offered("workbench check a b --gpu a")
    assert "a-run" in cli("runs", cwd=tmp_path).stdout
    assert "in mine/" in cli("export", "other", "--out", "dist", cwd=tmp_path).stderr


@pytest.mark.parametrize("command", [["show"], ["diff"]])
def test_no_color_is_heeded_on_a_terminal(command):
    def colours(**variables):
        ours, theirs = pty.openpty()
        arguments = [*COMMAND, *command, FIXTURES / "run-format-1"]
        with subprocess.Popen(arguments, stdout=theirs, env=environment(TERM="xterm-256color", **variables)):
            os.close(theirs)
            printed = b""
            with contextlib.suppress(OSError):  # How a terminal ends.
                while True:
                    printed += os.read(ours, 4096)
        os.close(ours)
        return re.findall(rb"\x1b\[(?:\d+;)*(?:[34]\d|9\d)[;m]", printed)

    assert colours(NO_COLOR="") and not colours(NO_COLOR="1")


def test_help_is_given_beside_a_bad_file(tmp_path):
    (tmp_path / "workbench.toml").write_text("timeout = -1")
    assert "--rounds" in cli("tune", "--help", cwd=tmp_path).stdout
