"""Run folders: reading the kept formats, the review commands, stop rules and prompts."""

import json
import shutil
import subprocess
import sys

import pytest
from markdown_it import MarkdownIt
from support import FAST, FORMAT_1, ROOT, SOFTMAX, cli, environment

from workbench.errors import UserError
from workbench.evaluation.standing import is_better
from workbench.records import Evaluation
from workbench.runs.reader import Run, run_folders
from workbench.runs.schema import Judged, Proposed, Resumed, Settings
from workbench.runs.writer import Writer, problem_hash
from workbench.tuning import lineages
from workbench.tuning.prompt import build_prompt
from workbench.tuning.strategy import limit_reached

HOSTILE = "<script>x</script> | [link](http://example.com) [bold red]\x1b[2J `a` # *b*"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FORMAT_1, tmp_path / "results" / "a-run")


def add_round(writer, idea, **fields):
    number = writer.run.agent_rounds + 1
    writer.append(Proposed(round=number, idea=idea, plan=idea, flaw="no_kernel"))
    writer.append(Judged(round=number, evidence="estimated", **fields))


def test_format_1_opens_whole():
    run = Run(FORMAT_1)
    assert [each.outcome for each in run.rounds] == ["pass", "wrong", "no_kernel", "pass"]
    assert (run.best.number, run.stopped.reason, run.info.evidence, run.kernel(3)) == (3, "rounds", "estimated", FAST)
    assert run.result.shapes[0].speedup > 2 and run.evaluation(1).verdict == "wrong" and run.cost_usd > 0
    assert problem_hash(FORMAT_1) == run.info.problem_sha256


def test_the_published_runs_open():
    runs = [Run(folder) for folder in run_folders(ROOT / "results")]
    assert runs and all(run.result.verdict == "pass" and (run.folder / "best.py").exists() for run in runs)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_log_that_an_editor_saved_loses_no_event(folder, newline):
    log = folder / "log.jsonl"
    log.write_bytes(newline.join(log.read_text().splitlines()).encode())
    with Writer(folder) as writer:
        assert writer.run.stopped.reason == "rounds"
        add_round(writer, "one more")
    assert [each.number for each in Run(folder).rounds] == [0, 1, 2, 3, 4] and Run(folder).stopped


def test_an_ascii_locale_shows_other_letters_as_escapes(folder):
    with Writer(folder) as writer:
        add_round(writer, "d\xe9j\xe0 vu")
    shown = cli("show", folder, LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0")
    assert shown.returncode == 0 and r"d\xe9j\xe0 vu" in shown.stdout


def test_the_review_commands(folder):
    def review(*arguments):
        return cli(*arguments, cwd=folder.parents[1])

    assert "start, estimated" in review("runs").stdout
    shown = review("show", "latest").stdout
    assert "est. time" in shown and "not measured" in shown and "one pass" in shown
    assert "NaN" in review("show", "a-run", 1).stdout
    assert "MUFU" in review("show", folder, "--sass").stdout
    assert "+    e = tl.exp(x - tl.max(x, 0))" in review("diff", "latest").stdout
    assert "-    e = tl.exp(x)" in review("diff", "latest", 1, 3, "--json").data["diff"]
    assert "attention" in [each["name"] for each in review("list", "--json").data["problems"]]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["show", "nothing"], "No run 'nothing'"),
        (["show", "latest", "9"], "no round 9"),
        (["diff", "latest", "2"], "Round 2 has no kernel"),
        (["check", "nothing", SOFTMAX / "fast.py"], "No problem 'nothing'"),
        (["check", "attention", "missing.py"], "Cannot read missing.py"),
        (["tune"], "Name a problem"),
        (["tune", "attention", "--effort", "most"], "'quick', 'normal' or 'thorough'"),
        (["tune", "attention", "--agent", "nobody"], "nobody"),
        (["tune", SOFTMAX / "fast.py"], "is a kernel, not a problem"),
        (["tune", "attention", "--resume", "latest"], "a run of softmax"),
        (["gpu-check"], "there is none here"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(arguments, words, folder):
    result = cli(*arguments, cwd=folder.parents[1])
    assert (result.returncode, result.stderr.count("\n"), words in result.stderr) == (2, 1, True), result.stderr


def test_check_prints_the_contracts_fields_and_exits_by_verdict(tmp_path):
    (tmp_path / "wrong.py").write_text(FAST.replace("e / tl.sum(e, 0)", "e"))
    result = cli("check", SOFTMAX / "problem.py", tmp_path / "wrong.py", "--gpu", "a100", "--json")
    assert (result.returncode, result.data["verdict"], result.data["gpu"]) == (1, "wrong", "A100-SXM4-80GB")
    assert {"name", "registers", "spill_bytes", "shared_bytes", "tensor_cores"} < result.data["kernels"][0].keys()


def test_doctor_says_what_is_absent_and_that_the_judge_works():
    result = cli("doctor", "--json")
    states = {check["name"]: check["state"] for check in result.data["checks"]}
    assert (result.returncode, states["gpu"], states["judge"], states["OPENAI_API_KEY"]) == (
        0,
        "absent",
        "ok",
        "absent",
    )


def test_help_and_review_do_not_import_torch():
    code = "import sys, workbench.cli.app, workbench.cli.screen; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], env=environment()).returncode == 0


def test_damage_and_newer_formats_are_named(folder):
    log = (folder / "log.jsonl").read_text()
    (folder / "log.jsonl").write_bytes(b"\xef\xbb\xbf" + log.replace("\n", "\r\n").encode() + b'{"event"')
    assert len(Run(folder).rounds) == 4
    (folder / "log.jsonl").write_text(log.replace('"judged"', '"judge', 1))
    with pytest.raises(UserError, match="line 2, is damaged"):
        Run(folder)
    (folder / "run.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(UserError, match="Upgrade"):
        Run(folder)


def test_a_run_has_one_writer(folder):
    with Writer(folder), pytest.raises(UserError, match="Another workbench process"):
        Writer(folder)


def test_a_models_words_stay_text(folder):
    with Writer(folder) as writer:
        add_round(writer, HOSTILE)
        writer.publish()
    html = MarkdownIt("commonmark").enable("table").render((folder / "README.md").read_text())
    assert (
        "<script>" not in html
        and 'href="http' not in html
        and html.count("&lt;script&gt;x&lt;/script&gt; | [link]") == 3
    )
    shown = cli("show", folder, 4).stdout
    assert "[bold red][2J" in shown and "\x1b" not in shown


def test_prompts_stay_bounded_and_keep_the_ideas_that_won(folder):
    sizes = []
    with Writer(folder) as writer:
        for number in range(100, 400):
            add_round(writer, f"idea {number} " * 50)
            sizes += (
                [len(build_prompt(writer.run, lineages.next_moves(writer.run, 1)[0]).prompt)]
                if number in (250, 399)
                else []
            )
        prompt = build_prompt(writer.run, lineages.next_moves(writer.run, 1)[0]).prompt
    assert (
        abs(sizes[1] - sizes[0]) < 50 and "one pass [pass" in prompt and "idea 399" in prompt and "left out" in prompt
    )


def test_a_candidate_must_win_by_more_than_the_noise():
    def wins(speedup, interval, best_interval):
        new = Evaluation(
            verdict="pass", reason="", evidence="measured", gpu="", speedup=speedup, speedup_interval=interval
        )
        return is_better(new, new.model_copy(update={"speedup": 1.0, "speedup_interval": best_interval}))

    assert wins(1.1, (1.06, 1.14), (0.95, 1.05)) and not wins(1.1, (1.04, 1.16), (0.95, 1.05))
    assert wins(1.02, None, None) and not wins(1.005, None, None)


def test_a_speedup_over_weaker_baselines_wins_nothing():
    def timed(time_us, speedup, **skipped):
        evaluation = Run(FORMAT_1).result
        shapes = [evaluation.shapes[0].model_copy(update={"skipped_baselines": skipped})]
        figures = {"interval_us": (time_us - 1, time_us + 1), "speedup": speedup, "shapes": shapes}
        return evaluation.model_copy(update=figures)

    assert not is_better(timed(110, 3.0, cudnn="out of memory"), timed(100, 1.0))
    assert is_better(timed(100, 1.0), timed(110, 3.0, cudnn="out of memory"))


def test_the_time_limit_and_the_roofline(folder):
    with Writer(folder) as writer:
        writer.append(Resumed(settings=Settings(max_minutes=5), agent_description=""))
        assert (lineages.reason_to_stop(writer.run) or limit_reached(writer.run)) is None
        add_round(writer, "slow", seconds=300)
        assert (lineages.reason_to_stop(writer.run) or limit_reached(writer.run)).reason == "time"
        evaluation = json.loads(writer.run.file(3, "evaluation.json").read_text())
        for share, reason in ((0.88, "roofline"), (0.8, "time"), (1.3, "time")):
            evaluation["shapes"][0]["roofline"] |= {"share": share, "bandwidth_gbps": share * 3350}
            writer.write(3, "evaluation.json", json.dumps(evaluation))
            assert (lineages.reason_to_stop(writer.run) or limit_reached(writer.run)).reason == reason
