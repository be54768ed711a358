"""`diff`: the code, the reasons and the figures, within a run and between two."""

import json
import random
import shutil
import subprocess
from types import SimpleNamespace

import pytest
from support import FAST, FORMAT_1, ROOT, cli

from workbench.records import Counters
from workbench.reports.listing import hunks
from workbench.runs import changes, wording
from workbench.runs.comparison import Side, compare
from workbench.runs.reader import Run


def edit_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def test_the_reason_and_the_figures_stand_beside_the_code():
    data = cli("diff", FORMAT_1, "--json").data
    assert (data["a"], data["b"], data["speedup"]) == (0, 3, pytest.approx(5.9105, abs=1e-4))
    assert data["reasons"] == [{"round": 3, "idea": "one pass", "plan": "The plan for one pass."}]
    figures = {each["what"]: each for each in data["figures"]}
    assert (figures["est. time"]["change"], figures["registers"]["after"]) == ("-83.1%", "18")
    assert {"spill bytes", "occupancy"} < figures.keys()
    assert {each["what"]: each["after"] for each in data["instructions"]}["FMUL"] == "26"
    wide = cli("diff", FORMAT_1, FORCE_COLOR="1", TERM="xterm", COLUMNS="180").stdout
    assert "35mfor\x1b" in wide and "Estimated, not measured: 5.91x" in wide.splitlines()[0].partition(".jit")[2]


def test_a_wrapped_plan_is_joined_and_its_list_is_kept():
    each, line = Run(FORMAT_1).best, "word " * 15 + "end"
    proposed = each.proposed.model_copy(update={"plan": f"{line}\n{line}\n- one\nshort\n\nNext"})
    assert wording.plan(SimpleNamespace(proposed=proposed)) == f"{line} {line}\n- one\nshort\n\nNext"


def test_git_applies_the_patch_in_a_folder_of_a_repository(tmp_path):
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    file = tmp_path / "a" / "my kernels" / "start.py"
    file.parent.mkdir(parents=True)
    file.write_text(Run(FORMAT_1).kernel(0))
    patch = cli("diff", FORMAT_1, "--patch", "--file", "./my kernels/start.py").stdout
    subprocess.run(["git", "apply"], input=patch, text=True, cwd=tmp_path / "a", check=True)
    assert file.read_text() == FAST


def test_any_two_texts_give_a_patch_that_applies_and_a_listing_that_agrees(tmp_path):
    chance, parts = random.Random(0), ["x = 1\n", "\n", "\tz\n", "\f", '"""', "é", "-- a\n", "# c", "\u2028", " "]
    for _ in range(40):
        old, new = ("".join(chance.choices(parts, k=chance.randrange(1, 30))) for _ in range(2))
        (tmp_path / "k.py").write_bytes(old.encode())
        patch = changes.patch(old, new, "a/k.py", "b/k.py")
        subprocess.run(["git", "apply", "--whitespace=nowarn"], input=patch.encode(), cwd=tmp_path, check=True)
        assert (tmp_path / "k.py").read_bytes() == new.encode()
        listed = [line.sign + "".join(text for _, text in line.pieces) for hunk in hunks(old, new) for line in hunk]
        assert listed == [line for line in patch.split("\n")[2:-1] if line[0] in " +-"]


def test_a_cuda_kernel_gets_cudas_colours():
    (hunk,) = hunks("", (ROOT / "kernels" / "softmax" / "start_cuda.py").read_text())
    assert {("keyword", "__global__"), ("keyword", "def")} < {piece for line in hunk for piece in line.pieces}


def test_two_runs_are_compared_in_time_only_on_equal_terms(tmp_path):
    other = shutil.copytree(FORMAT_1, tmp_path / "other")
    data = cli("diff", FORMAT_1, 0, "other", "--out", tmp_path, "--json").data
    assert (data["names"], data["speedup"]) == (["A round 0", "B round 3"], pytest.approx(5.9105, abs=1e-4))
    assert "did not pass" in cli("diff", FORMAT_1, f"{other}:1").stdout
    info = json.loads((other / "run.json").read_text())
    for fields, words in (
        ({"versions": {"cost model": "new"}}, "cost models"),
        ({"gpu": info["gpu"] | {"name": "B200"}}, "GPUs"),
        ({"evidence": "measured"}, "kinds of evidence"),
        ({"problem_sha256": "0"}, "problems"),
    ):
        edit_json(other / "run.json", **fields)
        ours, theirs = Run(FORMAT_1), Run(other)
        found = compare(Side(ours, ours.rounds[0]), Side(theirs, theirs.best))
        assert (found.speedup, found.figures[0].change, found.shapes) == (None, "", []) and words in found.summary


def test_measured_kernels_meet_through_their_baselines_and_show_counters(tmp_path):
    folder = shutil.copytree(FORMAT_1, tmp_path / "run")
    for number, speedup, busy in ((0, 1.0, 40), (3, 1.04, 50)):
        counters = [Counters(kernel="softmax", shape={"rows": 16}, values={"DRAM (%)": busy}).model_dump()]
        figures = {"speedup": speedup, "speedup_interval": [speedup - 0.03, speedup + 0.03], "counters": counters}
        edit_json(folder / "rounds" / f"00{number}" / "evaluation.json", evidence="measured", **figures)
    run = Run(folder)
    found = compare(Side(run, run.rounds[0]), Side(run, run.best))
    assert found.speedup == 1.04 and "within the noise" in found.summary
    assert [each.row for each in found.counters] == [["DRAM (%)", "40", "50", "+25.0%"]]
