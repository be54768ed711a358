"""`replay`: the same verdicts and estimates anywhere, edits noticed, and the nightly test's statistics."""

import json
import random
import shutil

import pytest
from sources import WITH_WARPS
from support import FAST, FORMAT_1, ROOT, SLOW, SOFTMAX, changed, cli

import workbench
from workbench.cli.replaying import show_replay
from workbench.cli.screen import Screen
from workbench.evaluation.pipeline import with_times
from workbench.judge import statistics
from workbench.replay import drift
from workbench.replay.replayer import Replayer
from workbench.replay.results import Replay, Replayed
from workbench.runs import edits
from workbench.runs.reader import Run, run_folders

WRONG = changed(FAST, "e / tl.sum(e, 0)", "e")


@pytest.fixture(scope="module")
def twins(tmp_path_factory, softmax):
    """Two runs of the built-in agent with one seed. The search cannot try all configs."""
    problem = tmp_path_factory.mktemp("replay") / "softmax"
    (problem / "variants").mkdir(parents=True)
    space = "SPACE = {'warps': [4, 1, 2, 8, 16]}\n"
    files = {"problem.py": (SOFTMAX / "problem.py").read_text(), "start.py": SLOW}
    for name, source in (files | {"variants/1.py": WRONG, "variants/2.py": WITH_WARPS + space}).items():
        (problem / name).write_text(source)
    settings = {"out": problem.parent / "out", "seed": 7, "effort": "quick", "server": softmax.server}
    return [workbench.tune(problem, **settings) for _ in range(2)]


@pytest.fixture
def copy(twins, tmp_path):
    return shutil.copytree(twins[0].folder, tmp_path / "else where" / "copy")


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_one_seed_gives_the_same_kernels_and_estimates(twins):
    first, second = ([(run.kernel(n), run.evaluation(n)) for n in range(3)] for run in twins)
    assert first == second and [each.verdict for _, each in first] == ["pass", "wrong", "pass"]


def test_a_copy_replays_to_the_same_verdicts_and_estimates_and_is_not_changed(copy):
    before = contents(copy)
    result = cli("replay", ".", "--json", cwd=copy)
    assert (result.returncode, result.data["ranking"], result.data["differences"]) == (0, [2, 0], []), result.stderr
    assert [each["status"] for each in result.data["kernels"]] == ["holds"] * 3 and "copy: holds" in result.stderr
    for each in result.data["kernels"]:
        assert all(each["then"][field] == each["now"][field] for field in ("verdict", "reason", "time_us", "kernels"))
    assert contents(copy) == before


def test_edited_broken_and_missing_kernels_are_named(copy):
    (copy / "rounds/000/kernel.py").write_text(WRONG)
    (copy / "rounds/001/kernel.py").unlink()
    (copy / "best.py").write_text((copy / "best.py").read_text().replace("base + at", "at + base"))
    result = cli("replay", copy, "--json")
    assert [(each["file"], each["status"], each["edited"]) for each in result.data["kernels"]] == [
        ("rounds/000/kernel.py", "broke", True),
        ("rounds/001/kernel.py", "broke", True),
        ("rounds/002/kernel.py", "holds", False),
        ("best.py", "drifted", True),
    ]
    assert result.returncode == 1 and "best.py: It was edited after round 2 was judged." in result.stderr


def test_a_moved_estimate_drifts_and_an_edited_problem_is_refused(copy, softmax):
    def replay(**options):
        return Replayer(softmax.server, only_best=True, **options).replay(Run(copy), softmax.target)

    def edit(name, change):
        data = json.loads((copy / name).read_text())
        (copy / name).write_text(json.dumps(data | change(data)))

    edit("rounds/002/evaluation.json", lambda data: {"time_us": data["time_us"] / 1.02})
    done = replay()
    assert (done.status, done.kernels[0].why) == ("drifted", "Its estimated time moved by +2.0%.")

    # A better cost model must not fail a user's nightly test.
    edit("run.json", lambda data: {"versions": data["versions"] | {"cost model": "old"}})
    result = cli("replay", copy, "--best", "--json")
    assert (result.returncode, result.data["status"], result.data["kernels"][0]["time_compared"]) == (0, "holds", False)
    assert [(each["what"], each["then"]) for each in result.data["differences"]] == [("cost model", "old")]
    assert "the estimates are not comparable" in result.stderr
    (copy / "problem/problem.py").write_text((SOFTMAX / "problem.py").read_text().replace("512", "8"))
    assert (replay().status, replay().kernels) == ("broke", [])


def test_edits_are_seen_in_a_run_that_recorded_no_digests(tmp_path):
    for folder in [FORMAT_1, *run_folders(ROOT / "results")]:
        run = Run(folder)
        assert edits.notices(run, run.rounds) == []
    run = Run(shutil.copytree(FORMAT_1, tmp_path / "run"))
    run.file(1, "kernel.py").write_bytes(run.kernel(1).replace("\n", "\r\n").encode())  # As a checkout may do.
    for number in (0, 3):
        run.file(number, "kernel.py").write_text(run.kernel(number).removesuffix("    return y\n"))
    assert [each.number for each in run.rounds if edits.edited_files(run, each)] == [0, 3]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "Name one run"),
        (["--all"], "No runs in results/"),
        ([FORMAT_1, "--threshold", "nan"], "such as 5%"),
        ([FORMAT_1, "--against", FORMAT_1 / "run.json"], "is not a replay"),
    ],
)
def test_bad_usage(arguments, words, tmp_path):
    result = cli("replay", *arguments, cwd=tmp_path)
    assert (result.returncode, result.stderr.count("\n"), words in result.stderr) == (2, 1, True), result.stderr


class Nights:
    """Every block of calls is off by 3% (one standard deviation), and every timing has a clock speed of its own."""

    def __init__(self, seed):
        self.chance, self.blank = random.Random(seed), Run(FORMAT_1).result
        self.recorded = self.time(1.0)

    def with_times(self, evaluation, shapes):
        return with_times(evaluation, shapes, [1.0])

    def time(self, slowdown):
        clock = self.chance.lognormvariate(0, 0.1)
        ours, theirs = (
            [[time_us * clock * self.chance.lognormvariate(0, 0.03)] for _ in range(10)]
            for time_us in (100 * slowdown, 150)
        )
        speedup, interval = statistics.speedup(theirs, ours)
        paired = {"baseline": "eager", "baselines": {"eager": statistics.timing(theirs)}}
        paired |= {"speedup": speedup, "speedup_interval": interval}
        shape = self.blank.shapes[0].model_copy(update=statistics.timing(ours).model_dump() | paired)
        return self.with_times(self.blank.model_copy(update={"evidence": "measured"}), [shape])

    def status(self, slowdown):
        threshold = drift.THRESHOLDS["measured"]
        now = drift.confirmed(
            self.recorded, self.time(slowdown), threshold, lambda: self.time(slowdown), self.with_times
        )
        return drift.status_of(self.recorded, now, threshold)[0]


def test_noise_passes_a_hundred_nights_and_a_slowdown_fails():
    nights = Nights(seed=0)
    assert {nights.status(1.0) for _ in range(100)} == {"holds"}
    assert {nights.status(0.8) for _ in range(10)} == {"holds"}
    assert {nights.status(1.1) for _ in range(10)} == {"drifted"}
    assert sum(Nights(seed).status(1.1) == "drifted" for seed in range(100)) >= 97


def test_measured_kernels_are_ranked_again(capsys):
    nights, run = Nights(seed=0), Run(FORMAT_1)
    kernels = [
        Replayed(round=n, file="", status="holds", why="", edited=False, then=run.evaluation(n), now=nights.time(slow))
        for n, slow in ((0, 1.0), (3, 1.5))
    ]
    facts = {"run": "", "name": "", "gpu": "", "environment": {}, "differences": [], "problem_edited": False}
    done = Replay(evidence="measured", threshold=0.05, best=3, kernels=kernels, **facts)
    show_replay(Screen(), done)
    assert done.ranking == [0, 3] and "Here round 0 is the fastest: 1." in capsys.readouterr().out


def test_only_the_start_and_the_best_keep_their_machine_code_and_any_other_compiles_again(softmax, tmp_path):
    problem = shutil.copytree(SOFTMAX, tmp_path / "softmax")
    (problem / "variants").mkdir()
    for number, source in enumerate(
        [changed(SLOW, "BLOCK=32", "BLOCK=64"), FAST, changed(SLOW, "BLOCK=32", "BLOCK=16")], 1
    ):
        (problem / "variants" / f"{number}.py").write_text(source)
    seen = {}

    def note(run):
        seen.update({run.best.number: run.machine_code(None)[2]} if run.best else {})

    run = workbench.tune(problem, out=tmp_path, server=softmax.server, on_round=note)
    assert list(seen) == [0, 1, 2] and [each.outcome for each in run.rounds] == ["pass"] * 4
    assert sorted(file.parent.name for file in run.folder.glob("rounds/*/machine_code.txt")) == ["000", "002"]
    assert cli("show", run.folder, 1, "--sass", "--json").data["machine_code"] == seen[1]
