"""A hostile machine or an outsize input gives the right result or one message, and what was written stays."""

import errno
import gzip
import importlib
import json
import os
import runpy
import shutil
import subprocess
import sys

import pytest
import torch
from model_servers import ModelServer, isolate
from support import COMMAND, FAST, FIXTURES, SOFTMAX, cli, environment, reply

import workbench
from workbench.agents import stream
from workbench.agents.choose import make_agent
from workbench.agents.protocol import Prompt
from workbench.errors import DeviceError, ProblemError, UserError
from workbench.judge.cases import Case
from workbench.problems.overrides import Overrides
from workbench.profiling.ncu import reading
from workbench.reports.report import write_report
from workbench.runs.reader import open_run
from workbench.runs.schema import Settings
from workbench.text import read_source
from workbench.tuning.create_run import spec_for


@pytest.fixture
def tune(tmp_path, monkeypatch, softmax):
    isolate(monkeypatch)

    def tune(script, problem=SOFTMAX, **settings):
        with ModelServer(script) as server:
            settings |= {"agent": "openai:scripted", "base_url": server.url, "server": softmax.server}
            return workbench.tune(problem, out=tmp_path / "m\xe9s r\xe9sultats", **settings), server.requests

    return tune


def test_a_disk_that_fills_in_mid_run_costs_no_reply_and_leaves_no_half_file(tune, monkeypatch, tmp_path):
    sync = os.fsync

    def full(descriptor):
        if "rounds/001/.evaluation" in os.readlink(f"/proc/self/fd/{descriptor}"):  # noqa: PTH115
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        sync(descriptor)

    with monkeypatch.context() as patched, pytest.raises(UserError, match=r"No space.*Make room.*--resume '.*sultats"):
        patched.setattr(os, "fsync", full)
        tune([reply("one pass", FAST)], rounds=1)
    assert list(tmp_path.rglob("*.partial")) == []
    run, requests = tune([], None, resume="latest")
    assert (run.best.number, run.stopped.reason, requests) == (1, "rounds", [])


def test_a_read_only_results_folder_is_refused_before_any_work(tmp_path):
    (tmp_path / "results").mkdir(0o555)
    without_privileges = ["setpriv", "--bounding-set", "-dac_override"] * (os.getuid() == 0)
    command = [*without_privileges, *COMMAND, "tune", "attention"]
    result = subprocess.run(command, cwd=tmp_path, env=environment(), capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert "Cannot write to results: Permission denied" in result.stderr and "--out" in result.stderr


def test_a_cache_that_cannot_be_written_is_no_fault_of_the_candidate(softmax, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", "/dev/null/cache")
    with pytest.raises(DeviceError, match="The compilers cannot write to /dev/null/cache"):
        softmax.check("def run(x)")


def test_a_missing_cuda_compiler_is_no_fault_of_the_candidate(softmax):
    hidden = "import sys\nsys.modules['cupy_backends.cuda.libs'] = None\n"
    evaluation = softmax.check(hidden + (FIXTURES / "cuda" / "softmax.py").read_text())
    assert evaluation.verdict == "error" and "Install cupy-cuda13x" in evaluation.reason


def test_without_the_compiler_that_judges_cuda_no_agent_is_paid(tune, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(DeviceError, match=r"apt install g\+\+$"):
        tune([], language="cuda")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(("kills", "verdict"), [(1, "pass"), (99, "crash")])
def test_a_candidate_whose_process_is_killed_gets_one_more_try(softmax, tmp_path, kills, verdict):
    killed = f"""
import os, tempfile
if len(os.listdir({str(tmp_path)!r})) < {kills}:
    tempfile.mkdtemp(dir={str(tmp_path)!r})
    os.kill(os.getpid(), 9)
"""
    assert softmax.check(FAST + killed).verdict == verdict


def test_an_estimate_is_not_said_to_be_over_a_start_that_never_passed(tune, tmp_path):
    (tmp_path / "broken.py").write_text("def run(x)")
    run, _ = tune([reply("one pass", FAST)], start=tmp_path / "broken.py", rounds=1)
    assert cli("report", "--all", "--out", run.folder.parent).returncode == 0
    for name in ("README.md", "report.html"):
        text = (run.folder / name).read_text()
        assert "est. vs round 1" in text and "vs start" not in text
    assert "1.00x round 1" in (run.folder.parent / "README.md").read_text()


def test_a_broken_package_is_named(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('libnvrtc.so.13: file too short')")
    result = cli("check", SOFTMAX, SOFTMAX / "fast.py", PYTHONPATH=str(tmp_path))
    assert result.returncode == 2 and f"{sys.executable} is broken: libnvrtc" in result.stderr


@pytest.mark.slow
def test_replies_of_ten_megabytes_and_odd_kernels_cost_a_round_at_most(tune):
    filling = "x = [1, 2]  # and on\n" * 500_000
    odd = "# coding: klingon\ndef run(x): '\0\xe9'\n"
    script = [filling + reply("one pass", FAST), reply("endless", FAST + filling), reply("odd", odd)]
    run, requests = tune(script, rounds=3)
    assert [each.outcome for each in run.rounds] == ["pass", "pass", "too_long", "compile_error"]
    assert "too long to be judged" in requests[2].prompt and max(len(each.prompt) for each in requests) < 20_000
    assert run.file(2, "reply.md").read_text() == script[1] and write_report(run).stat().st_size < 500_000


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
def test_a_reply_without_end_is_left(provider, monkeypatch):
    isolate(monkeypatch)
    monkeypatch.setattr(stream, "MAX_CHARACTERS", 100)
    with ModelServer([reply("one pass", FAST)]) as server:
        agent = make_agent(f"{provider}:m", base_url=server.url, variants=[])
        proposal = agent.propose(Prompt(system="", prompt=""), lambda _: None)
    assert (proposal.flaw, proposal.kernel, len(server.requests)) == ("too_long", None, 1)


def test_sizes_past_the_limits_are_refused(open_evaluator, tmp_path, monkeypatch):
    vast = Overrides(shapes=[{"rows": 10**11}])
    with pytest.raises(ProblemError, match="more than any GPU"), open_evaluator(SOFTMAX, overrides=vast) as evaluator:
        evaluator.prepare(timed=False)
    with pytest.raises(UserError, match="finite"):
        Settings.given({"timeout_s": float("inf")})
    monkeypatch.setattr(reading, "MAX_BYTES", 1000)
    for data in (b"x" * 2000, gzip.compress(b"x" * 2000)):
        (tmp_path / "profile").write_bytes(data)
        with pytest.raises(UserError, match="past the limit"):
            reading.read(tmp_path / "profile")


def test_latest_does_not_pass_over_a_run_of_a_newer_format(tmp_path):
    shutil.copytree(FIXTURES / "run-format-1", tmp_path / "old")
    (tmp_path / "new").mkdir()
    (tmp_path / "new" / "run.json").write_text(json.dumps({"format": 2, "started": "2999-01-01"}))
    with pytest.raises(UserError, match="Upgrade the workbench"):
        open_run("latest", tmp_path)


def test_a_gpu_without_room_for_the_answer_drops_no_case(softmax, monkeypatch):
    def hungry(*_):
        raise torch.OutOfMemoryError

    case = Case((("rows", 11), ("cols", 13)))
    with monkeypatch.context() as patched, pytest.raises(DeviceError, match="fewer --jobs"):
        patched.setattr(softmax.context.oracle, "expect", hungry)
        softmax.context.oracle.answer(case)
    assert softmax.context.oracle.answer(case, keep=False).expected


def test_a_file_in_an_old_encoding_is_refused_and_a_stale_coding_line_does_not_spoil_a_copy(tmp_path):
    text = "# -*- coding: cp1252 -*-\nNAME = '\xc1\u201d'\n"
    (tmp_path / "old.py").write_bytes(text.encode("cp1252"))
    with pytest.raises(UserError, match="Save it as UTF-8"):
        read_source(tmp_path / "old.py")
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        (tmp_path / "old.py").write_bytes(text.encode(encoding))
        (tmp_path / "copy.py").write_text(read_source(tmp_path / "old.py"), "utf-8")
        assert runpy.run_path(tmp_path / "copy.py")["NAME"] == "\xc1\u201d"


def test_a_helper_that_the_caller_has_imported_already_goes_with_the_problem(tmp_path, monkeypatch):
    (tmp_path / "workbench_sizes.py").write_text("COLS = 512\n")
    (tmp_path / "problem.py").write_text("import workbench_sizes\n" + (SOFTMAX / "problem.py").read_text())
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "workbench_sizes", importlib.import_module("workbench_sizes"))
    assert spec_for(tmp_path / "problem.py", Settings()).files.keys() == {"problem.py", "workbench_sizes.py"}
