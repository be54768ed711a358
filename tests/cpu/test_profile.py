"""`workbench profile` and `workbench.profile`, on real programs."""

import json
import signal
import sys

import pytest
import torch
import torch._dynamo
from profiled import findings, here, train
from stand_in_tools import install_tool
from support import FIXTURES, changed, cli
from torch import nn

import workbench
from workbench.errors import UserError
from workbench.problems.load import load_file
from workbench.profiling.ncu import tool as ncu_tool
from workbench.profiling.recording import launch, script
from workbench.profiling.recording.plan import Plan, Recording

TRAIN = FIXTURES / "train.py"


@pytest.fixture(autouse=True)
def nothing_compiled():
    """A process that has compiled is not watched, and other files' tests compile in this one."""
    torch._dynamo.utils.counters.clear()


def place(file, text):
    (number,) = (
        number for number, line in enumerate(file.read_text().splitlines(), 1) if text in line and "place(" not in line
    )
    return f"{file.name}:{number}"


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    """More would spin while they wait for each other on a busy machine."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def test_a_slow_loader_and_an_item_are_named_with_their_lines_until_they_are_mended(tmp_path):
    slow = cli("profile", TRAIN, "--out", tmp_path / "slow", "--json")
    found = {each["id"]: each for each in slow.data["findings"]}
    assert slow.returncode == 0 and "No work on a GPU" in slow.data["warnings"][0]
    assert (slow.data["steps"], slow.data["step"], slow.data["stopped_early"]) == (6, "SGD.step()", True)
    assert found["dataloader"]["location"] == place(TRAIN, "in DataLoader(")
    assert (found["sync"]["location"], found["sync"]["cost_ns"]) == (place(TRAIN, ".item()"), None)
    events = json.loads((tmp_path / "slow" / "trace.2.pt.trace.json").read_text())["traceEvents"]
    assert {"[memory]", "ProfilerStep#9"} <= {each["name"] for each in events}
    assert any([8, 64, 128] in each.get("args", {}).get("Input Dims", []) for each in events)

    repaired = tmp_path / "repaired.py"
    repaired.write_text(changed(TRAIN.read_text(), "time.sleep(0.02)", "", ".item()", ".detach()", "4000", "96"))
    arguments = ["--no-stop", "--nsys", "--against", tmp_path / "slow", "--html", "page.html", "--json"]
    fast = cli("profile", repaired, *arguments, cwd=tmp_path)
    assert fast.data["findings"] == [] and "The losses add up" in fast.stderr and "No NVIDIA GPU" in fast.stderr
    assert [each["status"] for each in fast.data["against"]["findings"]] == ["gone", "gone"]
    assert "Before and after" in (tmp_path / "page.html").read_text()


def test_the_context_manager_finds_a_models_calls_and_leaves_nothing_behind(tmp_path):
    model, x, tracer = nn.Sequential(nn.Linear(8, 8), nn.ReLU()), torch.ones(2, 8), sys.gettrace()
    with workbench.profile(tmp_path) as recorder, torch.inference_mode():
        for _ in range(12):
            y = model(x)
            y.tolist()
            y.cpu().numpy()
    result = recorder.analyze()
    assert (recorder.outcome.step, result.steps, result.operators[0].calls) == ("a call of Sequential", 6, 6)
    assert {each.location: each.message.partition(" in")[0] for each in result.findings} == {
        here(-5): ".tolist()",
        here(-5): ".cpu() and .numpy()",
    }
    assert sys.gettrace() is tracer and not nn.modules.module._global_forward_hooks
    assert not torch.autograd._profiler_enabled() and not torch.overrides._get_current_function_mode_stack()
    with pytest.raises(UserError, match="already holds"):
        workbench.profile(tmp_path)


def test_training_takes_over_from_an_evaluation_and_two_optimizers_make_one_step(tmp_path):
    models, x = [nn.Linear(4, 4), nn.Linear(4, 4)], torch.ones(4)
    optimizers = [torch.optim.SGD(models[0].parameters()), torch.optim.Adam(models[1].parameters())]
    with workbench.profile(tmp_path, repeat=1) as recorder:
        for _ in range(7):
            models[0](x)
        for _ in range(5):
            for pair in zip(models, optimizers, strict=True):
                train(*pair, x)
    result = recorder.analyze()
    assert (recorder.outcome.step, result.steps, len(list(tmp_path.iterdir()))) == ("SGD.step()", 3, 1)
    assert {each.name: each.calls for each in result.operators}["aten::linear"] == 6
    assert "sync" not in findings(recorder)  # Adam reads its own step count, which is not the user's doing.


def test_marked_steps_short_runs_and_a_second_profiler(tmp_path):
    with workbench.profile(tmp_path / "marked") as recorder:
        for _ in range(4):
            torch.ones(4).exp()
            recorder.step()
    assert (recorder.outcome.step, recorder.analyze().steps) == ("step()", 2)
    with workbench.profile(tmp_path / "none") as recorder:
        torch.ones(4).exp()
    with pytest.raises(UserError, match="wait=0 and warmup=0"):
        recorder.analyze()
    with workbench.profile(tmp_path / "whole", wait=0, warmup=0) as recorder:
        torch.ones(4).exp()
    assert "aten::exp" in {each.name for each in recorder.analyze().operators}
    with torch.profiler.profile(), pytest.raises(UserError, match="profiler of its own"):
        workbench.profile(tmp_path / "second", wait=0).__enter__()


@pytest.mark.parametrize("is_faulty", [True, False])
def test_repeated_work_padding_and_changing_shapes(tmp_path, is_faulty):
    embedding, w = nn.Embedding(100, 64), torch.randn(400, 400)
    with workbench.profile(tmp_path, repeat=1) as recorder, torch.no_grad():
        for step in range(5):
            tokens = torch.arange(1, 81).view(4, 20)
            tokens[1:, 4 if is_faulty else 20 :] = 0
            for _ in range(3):
                w @ w
                nn.functional.dropout(w)
                if not is_faulty:
                    w.neg_()
            torch.ones(1 + step * is_faulty, 400) @ w
            embedding(tokens)
    found = findings(recorder)
    assert found.keys() - {"fusion"} == ({"repeated_work", "padding", "changing_shapes"} if is_faulty else set())
    if is_faulty:
        assert found["repeated_work"].location == here(-9) and "2 calls a step" in found["repeated_work"].message
        assert found["padding"].message.startswith("60%")


class Norm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * self.weight


def test_problems_have_the_models_shapes_and_dtypes(tmp_path):
    model = nn.Sequential(Norm(512), nn.Linear(512, 512), nn.Dropout(), Norm(512)).to(torch.float16)
    loader = torch.utils.data.DataLoader(torch.randn(5 * 256, 512, dtype=torch.float16), batch_size=256)
    with workbench.profile(tmp_path / "traces", active=1, repeat=1, problems=tmp_path) as recorder:
        for x in loader:
            model(x)
    written = {each.summary: each for each in recorder.outcome.problems}
    assert {summary: each.calls for summary, each in written.items()} == {
        "Norm(256x512)": 2,
        "linear(256x512, 512x512, 512)": 1,
    }
    weights = json.loads((tmp_path / "weights.json").read_text())
    assert weights.keys() == {each.file.parent.name for each in written.values()} and 0 < sum(weights.values()) <= 1
    problem = load_file(written["Norm(256x512)"].file)
    arguments = problem.inputs(**problem.shapes[0], dtype=problem.dtype, device="cpu")
    assert (arguments[0].shape, arguments[0].dtype) == ((256, 512), torch.float16)
    torch.testing.assert_close(problem.reference(arguments[0], model[0].weight), model[0](arguments[0]))


@pytest.mark.parametrize("step", [lambda x: x + x.t(), lambda x: 2 - x, lambda x: x.softmax(-1), lambda x: x**3])
def test_a_tensors_method_or_operator_becomes_a_problem(tmp_path, step):
    x = torch.randn(512, 512)
    with workbench.profile(tmp_path / "traces", active=1, repeat=1, problems=tmp_path) as recorder:
        for _ in range(4):
            step(x)
            recorder.step()
    (written,) = recorder.outcome.problems
    problem = load_file(written.file)
    count = len(problem.inputs(**problem.shapes[0], dtype=problem.dtype, device="cpu"))
    torch.testing.assert_close(problem.reference(*[x, x.t()][:count]), step(x))


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import sys\nraise ValueError(sys.argv[1])", "failed at run.py:2 with ValueError: --size"),
        ("raise SystemExit(3)", "exited with 3"),
        ("def f(:", "SyntaxError"),
        ("import torch\ntorch.nn.Linear(1, 1)(torch.ones(1))", "run.py: 1, and the first 2 are not kept"),
    ],
)
def test_a_script_that_fails_or_is_too_short_gets_one_message(tmp_path, monkeypatch, source, cause):
    def in_this_process(program, plan, tool):
        script.main(plan.model_dump_json(), str(tmp_path / "outcome"), str(program.file), *program.arguments)
        return Recording.model_validate_json((tmp_path / "outcome").read_text())

    monkeypatch.setattr(launch, "_run", in_this_process)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "run.py").write_text(source)
    with pytest.raises(UserError, match=cause):
        launch.record(launch.ProfiledScript(tmp_path / "run.py", ["--size"], False), Plan(out=tmp_path / "out"))


@pytest.mark.slow
def test_a_stopped_script_cleans_up_and_its_waiting_thread_does_not_hang_the_command(tmp_path):
    (tmp_path / "run.py").write_text(
        "import sys, threading, torch\nthreading.Thread(target=threading.Event().wait).start()\n"
        "model = torch.nn.Linear(1, 1)\ntry:\n    while True: model(torch.ones(1))\nfinally:\n    print(sys.argv[1:])"
    )
    done = cli("profile", "run.py", "--repeat", "1", "--", "--json-log", "a b", cwd=tmp_path)
    assert done.returncode == 0 and "['--json-log', 'a b']" in done.stdout and "stopped after 5 steps" in done.stdout


def test_counters_that_are_not_permitted_cost_one_line(tmp_path, monkeypatch):
    body = "import sys\nopen(sys.argv[sys.argv.index('--log-file') + 1], 'w').write('==ERROR== ERR_NVGPUCTRPERM')"
    install_tool(tmp_path, "ncu", body)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match="SYS_ADMIN"):
        launch.count_kernels(launch.ProfiledScript(TRAIN, [], False), Plan(out=tmp_path), ["k"], 90)


@pytest.mark.skipif(not ncu_tool.find(), reason="ncu is not installed")
def test_the_real_ncu_takes_our_filters(tmp_path):
    with pytest.raises(UserError, match=r"failed under ncu|no kernel launch"):  # Either comes after its options.
        launch.count_kernels(
            launch.ProfiledScript(FIXTURES / "softmax" / "start.py", [], False), Plan(out=tmp_path), ["a<b>"], 90
        )
