"""A closed terminal or pipe, a kill, a damaged run, stray files and a machine without memory."""

import os
import shutil
import signal
import subprocess
import time

import pytest
from rich.console import Console
from support import COMMAND, FAST, FORMAT_1, SOFTMAX, changed, cli, environment, in_run, processes_marked

import workbench
from workbench import scratch
from workbench.cli.screen import Screen, drawn
from workbench.errors import UserError
from workbench.harness import child_process
from workbench.runs import wording
from workbench.text import without_secrets


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def wait_for(condition):
    for _ in range(1200):
        if condition():
            return
        time.sleep(0.1)
    pytest.fail("It did not happen in two minutes.")


@pytest.mark.parametrize(
    ("kept_lines", "words"), [(None, "is missing"), (0, "lacks rounds/000"), (4, "lacks rounds/003")]
)
def test_a_run_that_has_lost_its_log_is_not_touched(tmp_path, kept_lines, words):
    log = shutil.copytree(FORMAT_1, tmp_path / "run") / "log.jsonl"
    lines = log.read_text().splitlines(keepends=True)
    log.unlink() if kept_lines is None else log.write_text("".join(lines[:kept_lines]))
    before = contents(tmp_path)
    for words_of_the_command in (["report"], ["tune", "--resume"], ["stop"]):
        result = cli(*words_of_the_command, log.parent)
        assert (result.returncode, f"log.jsonl {words}" in result.stderr) == (2, True), result.stderr
    assert contents(tmp_path) == before


def test_a_lost_best_kernel_does_not_empty_its_last_copy(tmp_path):
    run = workbench.open_run(shutil.copytree(FORMAT_1, tmp_path / "run"))
    run.file(run.best.number, "kernel.py").unlink()
    before = contents(tmp_path)
    result = cli("tune", "--resume", run.folder, "--agent", "builtin")
    assert (result.returncode, "kernel.py is not the kernel" in result.stderr, contents(tmp_path)) == (2, True, before)


def test_stray_files_do_not_block_an_export_and_an_edited_one_is_named(tmp_path, softmax):
    old = shutil.copytree(FORMAT_1, tmp_path / "old")
    result = cli("tune", SOFTMAX, "--rounds", 0, "--out", tmp_path)
    assert "Kernel:" in result.stdout and "Ship:" not in result.stdout  # The best is the start.
    new = workbench.open_run("latest", tmp_path).folder
    (new / "problem" / "notes.py").write_text("1")
    for folder in (old, new):
        (folder / "problem" / ".ipynb_checkpoints").mkdir()
        (folder / "problem" / ".ipynb_checkpoints" / "problem-checkpoint.py").write_text("1")
        (folder / "problem" / "._problem.py").write_bytes(b"\0\5\26\7\xff")
        assert workbench.export(folder, folder / "dist", format="file").path.is_file()
        (folder / "problem" / "problem.py").write_text((SOFTMAX / "problem.py").read_text() + "EDIT = 1\n")
        with pytest.raises(UserError, match=r"problem/problem\.py has been edited"):
            workbench.export(folder, folder / "other")


@pytest.mark.parametrize(("number", "status"), [(signal.SIGHUP, 129), (signal.SIGKILL, -9)])
def test_an_agents_child_ends_with_the_run_and_the_next_run_clears_its_folders(tmp_path, number, status):
    (temporary := tmp_path / "tmp").mkdir()
    (agent := tmp_path / "agent.sh").write_text(f"sleep 600 &\ntouch {tmp_path}/started\nwait\n")
    variables = environment(CUDA_TEST_MARK=str(tmp_path), TMPDIR=str(temporary))
    command = [*COMMAND, "tune", SOFTMAX, "--agent", f"command:sh {agent}", "--out", tmp_path]
    with subprocess.Popen(
        command, env=variables, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL)
    ) as run:
        wait_for((tmp_path / "started").exists)
        run.send_signal(number)
    wait_for(lambda: not processes_marked(str(tmp_path)))
    stopped = workbench.open_run("latest", tmp_path).stopped
    assert (run.returncode, stopped and stopped.reason) == (status, "interrupted" if status > 0 else None)
    assert bool(list(temporary.glob("workbench-*"))) == (number == signal.SIGKILL)
    with scratch.Folder(temporary) as held, scratch.Folder(temporary) as other:
        assert set(temporary.glob("*workbench-*")) == {held, other}


def test_a_closed_pipe_ends_a_command_quietly_and_not_as_a_failing_verdict():
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run([*COMMAND, "show", FORMAT_1], stdout=writing, stderr=subprocess.PIPE, env=environment())
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, b"")


def test_only_secrets_are_scrubbed(monkeypatch):
    kept = ["GIT_AUTHOR_NAME", "AUTHORS", "TOKENIZER", "SSH_AUTH_SOCK", "KEYBOARD_LAYOUT", "API_KEY_FILE"]
    scrubbed = ["OPENAI_API_KEY", "MYAPIKEY", "HF_TOKEN", "BASIC_AUTH", "AUTHORIZATION", "PGPASSWORD", "AWS_SECRET_X"]
    for name in (*kept, *scrubbed):
        monkeypatch.setenv(name, f"the value of {name}.")
    assert [name for name in (*kept, *scrubbed) if without_secrets(os.environ[name]) == f"<{name}>"] == scrubbed


def test_the_machines_lack_of_memory_is_not_the_candidates_crash(softmax, tmp_path, monkeypatch):
    limited = "import numpy, resource\nresource.setrlimit(resource.RLIMIT_AS, (2**28, -1))\nnumpy.ones(2**28, 'u1')"
    monkeypatch.setattr(child_process, "VMSTAT", counter := tmp_path / "vmstat")
    counter.write_text("pgfault 7\n")
    killed = f"import os\nopen({str(counter)!r}, 'a').write('oom_kill 1\\n')\nos.kill(os.getpid(), 9)\n"
    for source in (in_run(limited), FAST + killed):
        result = softmax.check(source)
        assert (result.verdict, "ran out of memory" in result.reason) == ("error", True), result.reason
    assert softmax.check(in_run("import numpy\nnumpy.ones(2**50, 'u1')")).verdict == "crash"


def test_eighty_columns_are_spent_on_the_idea():
    headings, rows = wording.rounds_table(workbench.open_run(FORMAT_1))
    idea = "Move the tiles with the TMA unit"
    console = Console(width=80, record=True)
    console.print(drawn((headings, [[row[0], idea, "pass, best", *row[3:-1], "$0.00"] for row in rows]), 80))
    assert idea in (shown := console.export_text()) and "$0.00" not in shown
    assert Screen()._spinner.text.plain


def test_help_groups_the_commands_and_cuts_no_summary():
    shown = cli("--help", COLUMNS="80").stdout.partition("Make it faster:")[2]
    assert "Review and ship:" in shown and all(
        line.endswith((".", ":")) and "..." not in line for line in shown.split("\n") if line
    )


def test_a_reason_names_the_users_file(tmp_path):
    (file := tmp_path / "mine.py").write_text(changed(FAST, "def run(x):", "def run(x)"))
    folder = shutil.copytree(FORMAT_1, tmp_path / "run")
    for result in (cli("check", SOFTMAX, file), cli("submit", folder, file, "--reopen", "--rounds", 20)):
        assert "mine.py, line" in result.stdout and "kernel.py, line" not in result.stdout
