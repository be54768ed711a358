"""`workbench export`: packages that install, run and fall back without the workbench, and KernelBench solutions."""

import contextlib
import importlib
import json
import runpy
import shutil
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from exporting import EXPORTS, exports, run_their_tests, tuned  # noqa: F401
from fixtures.cuda.harness import H100, buffers
from sources import PRODUCT, TWICE, product_problem
from support import FORMAT_1, changed, cli, write_problem

import workbench
from workbench.errors import UserError
from workbench.judge.cases import Cases
from workbench.languages.cuda import api, launch
from workbench.languages.schedule import Schedule
from workbench.optimizing import packing
from workbench.packaging.relocation import relocate
from workbench.packaging.runtime.interpreter import interpreting
from workbench.packaging.signature import noise_floors
from workbench.problems.load import load_file


@pytest.fixture(scope="module", autouse=True)
def without_the_trial_import():
    """It costs a process for each export. One test of the command makes it, and the others import the packages."""
    with mock.patch("workbench.packaging.export._check_import"):
        yield


@pytest.fixture
def spied(exports, monkeypatch):
    """Imports an export, with the CPU taken for its GPU and the reference for its kernel, whose calls are listed."""

    def load(name):
        package, calls = importlib.import_module(f"{name}_kernel"), []
        monkeypatch.setattr(package.operator, "_run", lambda *args: calls.append(args) or package.reference(*args))
        monkeypatch.setattr(package.operator, "_reasons", {})
        monkeypatch.setattr(package.operator, "device_type", "cpu")
        return package, calls

    return load


def test_installed_kernels_pass_opcheck_and_compile_without_the_workbench(exports):
    report = run_their_tests(exports)
    for name in ("quantise", "momentum", "product"):
        for test in ("passes_opcheck", "runs_under_torch_compile"):
            assert f"{name}/tests/test_operator.py::test_the_kernel_{test} PASSED" in report
    assert "softmax/tests/test_operator.py::test_the_kernel_compiles PASSED" in report


def test_an_installed_cuda_kernel_runs_as_an_op_in_the_emulator(spied, monkeypatch):
    package, _ = spied("softmax")
    launches = []

    def emulate(each):
        launches.append(each.simulate(buffers([tensor for _, tensor in each.tensors]), Schedule()))

    monkeypatch.setattr(package.operator, "_run", None)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: SimpleNamespace(cuda_stream=0))
    monkeypatch.setattr(api, "routes", [])
    launch.intercept(emulate, contextlib.nullcontext, H100)
    monkeypatch.setattr("softmax_kernel.runtime.cuda.api.routes", api.routes)
    x = torch.randn(5, 77, dtype=torch.bfloat16)
    for function in (package.softmax, torch.compile(package.softmax, fullgraph=True, backend="aot_eager")):
        torch.testing.assert_close(function(x), x.softmax(-1))
    assert len(launches) == 2
    torch.library.opcheck(torch.ops.softmax_kernel.softmax.default, (x,))
    assert len(launches) > 2


@pytest.mark.parametrize(
    ("x", "words"),
    [
        (torch.randn(7, 24), None),
        (torch.randn(7, 24).half(), "is torch.float16"),
        (torch.randn(24, 8).T, "strides"),
        (torch.randn(2, 7, 24), "3 dimensions"),
        (torch.randn(7, 23), "does not allow"),
        (torch.randn(0, 24), "does not allow"),
        (torch.randn(7 * 24 + 1)[1:].view(7, 24), "multiple of 16 bytes"),
        (torch.randn(7, 24, requires_grad=True), "gradient"),
    ],
)
def test_what_was_not_judged_goes_to_the_reference(spied, x, words):
    package, calls = spied("quantise")
    torch.testing.assert_close(package.quantise(x), package.reference(x))
    assert (package.explain(x) is None and len(calls) == 1) if words is None else words in package.explain(x)
    assert words is None or not calls


def test_python_values_and_arguments_written_in_place(spied):
    package, calls = spied("momentum")
    weight, speed, gradient = torch.randn(3, 48)
    assert package.momentum(weight, speed, gradient, 0.123) is weight and len(calls) == 1
    assert "judged with 0.9" in package.explain(weight, speed, gradient, 0.123, 0.5)
    assert "overlaps" in package.explain(weight, weight, gradient, 0.123)
    assert "sizes [1]" in package.explain(weight, speed, gradient[:1], 0.123)

    with torch.inference_mode():
        package.momentum(*torch.randn(3, 48), 0.123)
    assert len(calls) == 2

    package.operator._run = lambda *args: args[0]  # A kernel writes behind autograd's back.
    loss = (torch.ones(48, requires_grad=True) * speed).sum()
    package.momentum(weight, speed, gradient, 0.123)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_trace_holds_the_op_and_the_table_picks_the_config(spied, exports):
    package, _ = spied("quantise")
    traced = torch.fx.experimental.proxy_tensor.make_fx(lambda x: package.quantise(x))(torch.randn(3, 8))
    assert "torch.ops.quantise_kernel.quantise" in traced.code
    (winner,) = importlib.import_module("quantise_kernel.kernel").WINNERS
    assert winner["sizes"] == [[64, 256]] and "num_warps" in winner["config"]
    readme = (exports / "quantise" / "README.md").read_text()
    assert '"cupy-' in (exports / "softmax" / "pyproject.toml").read_text()
    assert "The kernel alone: estimated" in readme and "any multiple of 4" in readme and str(exports) not in readme


def test_a_kernel_that_fails_is_replaced_once_with_a_warning(spied):
    package, _ = spied("quantise")
    package.operator._run, x = lambda x: 1 / 0, torch.randn(3, 8)
    with pytest.warns(UserWarning, match="ZeroDivisionError"):
        torch.testing.assert_close(package.quantise(x), package.reference(x))
    assert "the kernel failed" in package.explain(x)


def test_the_backward_pass_gets_contiguous_gradients_and_no_second_one(spied):
    package, _ = spied("product")
    x, gate = (torch.randn(9, requires_grad=True) for _ in range(2))
    seen, y = [], package.product(x, gate)
    y.grad_fn.register_prehook(lambda gradients: seen.append(gradients[0].stride()))
    y.sum().backward()
    assert seen == [(1,)] and x.grad.equal(gate)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(package.product(x, gate).sum(), x, create_graph=True)


def test_a_shape_that_lost_in_a_measured_run_goes_to_the_reference(tmp_path, monkeypatch):
    run = shutil.copytree(FORMAT_1, tmp_path / "run")
    file = run / "rounds" / "003" / "evaluation.json"
    evaluation = json.loads(file.read_text())
    timings = {"eager": 0.1, "torch.compile": 0.2}
    evaluation["shapes"][0]["baselines"] = {
        name: {"time_us": time_us, "interval_us": [time_us] * 2, "samples_us": []} for name, time_us in timings.items()
    }
    file.write_text(json.dumps(evaluation))
    monkeypatch.syspath_prepend(workbench.export(run, tmp_path / "out", name="lost").path)
    package = importlib.import_module("lost")
    package.operator.device_type = "cpu"
    assert "measured to be faster" in package.explain(torch.zeros(16, 512, dtype=torch.bfloat16))
    assert package.explain(torch.zeros(17, 512, dtype=torch.bfloat16)) is None
    graphs = []
    package.operator._run = package.reference
    compiled = torch.compile(
        package.softmax, fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph
    )
    for rows in (16, 17):
        compiled(torch.zeros(rows, 512, dtype=torch.bfloat16))
    assert ["torch.ops.lost" in code for code in graphs] == [False, True]
    assert "(eager); rows=16 cols=512 (compiled). It is used there" in (tmp_path / "out" / "README.md").read_text()


def test_an_edit_is_refused_in_a_run_that_waits_for_a_submission(tmp_path):
    run = shutil.copytree(FORMAT_1, tmp_path / "run")
    events = (run / "log.jsonl").read_text().splitlines(keepends=True)
    (run / "log.jsonl").write_text("".join(events[:-1]))
    (run / "best.py").write_text((run / "best.py").read_text().replace("tl.exp(", "tl.exp2("))
    done = cli("export", run, "--out", tmp_path / "out")
    assert done.returncode == 2 and "is not the kernel that round 3 judged" in done.stderr


def test_a_rounds_edited_kernel_is_refused_where_there_is_no_best_file(tmp_path):
    run = shutil.copytree(FORMAT_1, tmp_path / "run")
    (run / "best.py").unlink()
    kernel = run / "rounds" / "003" / "kernel.py"
    kernel.write_text(kernel.read_text().replace("tl.exp(", "tl.exp2("))
    done = cli("export", run, "--out", tmp_path / "out")
    assert done.returncode == 2 and "kernel.py is not the kernel" in done.stderr


@pytest.mark.parametrize(
    ("edited", "options", "words"),
    [
        ("run/best.py", {}, "is not the kernel that round 3 judged"),
        ("run/rounds/003/kernel.py", {}, "kernel.py is not the kernel that round 3 judged"),
        ("run/problem/problem.py", {}, "has been edited"),
        ("out/mine.txt", {}, "is not empty"),
        (None, {"name": "a-b"}, "cannot name a Python package"),
        (None, {"name": "torch"}, "would hide"),
        (None, {"format": "onnx"}, "There is no format"),
        (None, {"format": "kernelbench"}, "not a run of a KernelBench task"),
    ],
)
def test_refusals_write_nothing(tmp_path, edited, options, words):
    shutil.copytree(FORMAT_1, tmp_path / "run")
    if edited:
        (tmp_path / edited).parent.mkdir(exist_ok=True)
        with (tmp_path / edited).open("a") as file:
            file.write("# edited\n")
    before = set(tmp_path.rglob("*"))
    with pytest.raises(UserError, match=words):
        workbench.export(tmp_path / "run", tmp_path / "out", **options)
    assert set(tmp_path.rglob("*")) == before


def test_a_package_that_does_not_import_is_not_written(tmp_path):
    (kernel := shutil.copytree(FORMAT_1, tmp_path / "run") / "rounds" / "003" / "kernel.py").write_text("import absent")
    (kernel.parents[2] / "best.py").unlink()
    kernel.with_name("reply.md").unlink()  # This log has no digests, so nothing else shows the edit.
    done = cli("export", "run", "--out", "out", cwd=tmp_path)
    assert (done.returncode, "No module named 'absent'" in done.stderr) == (2, True)
    assert [each.name for each in tmp_path.iterdir()] == ["run"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("import os, workbench as wb  # é", "import os; from ..runtime import api as wb  # é"),
        ("from workbench import (\n    Problem as P,\n)", "from ..runtime.api import Problem as P"),
        ("def f():\n    from tables import cos", "def f():\n    from ..problem.tables import cos"),
        ("text = 'import workbench'", "text = 'import workbench'"),
    ],
)
def test_imports_are_relocated(old, new):
    assert relocate(old, "problem/problem.py", {"workbench": "runtime.api", "tables": "problem.tables"}) == new


@pytest.mark.slow
def test_a_kernelbench_task_as_a_solution_and_as_a_package(tuned, tmp_path, open_evaluator, monkeypatch):
    run = tuned(EXPORTS / "scale_task.py", EXPORTS / "scale_kernel.py")
    source = workbench.export(run, tmp_path, format="kernelbench").path.read_text()
    assert "class ModelNew(nn.Module)" in source and "relu" not in source and "get_inputs" not in source
    evaluation = open_evaluator(EXPORTS / "scale_task.py").check(changed(source, "run(", "launch("))
    assert evaluation.verdict == "pass", evaluation.reason

    monkeypatch.syspath_prepend(workbench.export(run, tmp_path / "package").path)
    package, (x, scale) = importlib.import_module("scale_task_kernel"), (torch.randn(3, 5), torch.randn(5))
    torch.testing.assert_close(
        torch.compile(package.scale_task, fullgraph=True, backend="eager")(x, scale), (x * scale).relu()
    )
    package.operator.device_type = "cpu"
    assert package.explain(x, scale) is None


def imported(path, monkeypatch):
    """Imports an export, with the CPU taken for its GPU."""
    monkeypatch.syspath_prepend(path)
    package = importlib.import_module(next(path.glob("*/operator.json")).parent.name)
    package.operator.device_type = "cpu"
    return package


def test_a_file_beside_the_kernel_is_carried_and_scratch_tensors_limit_the_sizes(tuned, tmp_path, monkeypatch):
    inputs = "lambda m, n, dtype, device: (torch.randn(m, 1, device=device), torch.randn(n, device=device))"
    problem = write_problem(tmp_path / "pair", "lambda a, b: (2 * a, 2 * b)", inputs, shapes='[{"m": 64, "n": 64}]')
    (tmp_path / "doubling.py").write_text(
        changed(TWICE, "y_ptr, n)", "y_ptr, n, room)", "y=None)", "room, y=None)", "x.numel())\n", "x.numel(), room)\n")
    )
    start = "import doubling\ndef run(a, b):\n    room = a.new_empty(8, len(a), len(b))\n"
    (tmp_path / "start.py").write_text(start + "    return doubling.twice(a, room), doubling.twice(b, room)\n")
    run = tuned(problem, tmp_path / "start.py")
    (tmp_path / "doubling.py").unlink()
    assert (run.folder / "doubling.py").exists() and (run.folder / "rounds" / "000" / "doubling.py").exists()
    path = workbench.export(run, tmp_path / "out", measure=False).path
    package = imported(path, monkeypatch)
    assert importlib.import_module("pair_kernel.kernel").doubling.twice
    assert "m * n < 268,435,456" in (path / "README.md").read_text()
    assert package.explain(torch.empty(2**14 - 1, 1), torch.empty(2**14)) is None
    assert "`room` needs 64-bit offsets" in package.explain(torch.empty(2**14, 1), torch.empty(2**14))


def test_an_export_raises_where_an_overwritten_tensor_is_used_again(tuned, tmp_path, monkeypatch):
    reusing = changed(
        PRODUCT,
        *("times(x, y):", "times(x, y, out=None):", "device=x.device)", "device=x.device) if out is None else out"),
        *("times(upstream, x)", "times(upstream, x, x)"),
    )
    (tmp_path / "start.py").write_text(reusing)
    run = tuned(product_problem(tmp_path / "reusing", allow=["overwrite"]), tmp_path / "start.py")
    path = workbench.export(run, tmp_path / "out", measure=False).path
    assert "An eager call destroys `x`" in (path / "README.md").read_text()
    package = imported(path, monkeypatch)
    package.operator._run = package.reference
    leaf, gate = torch.randn(8, requires_grad=True), torch.randn(8, requires_grad=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        package.reusing(leaf.exp(), gate).sum().backward()  # exp keeps its result for its own backward pass.
    total = package.reusing(leaf + 1, gate).sum()
    total.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match=r"inplace operation|cannot run again"):
        total.backward()


def test_a_fall_back_for_a_gradient_is_logged_once(spied, caplog):
    package, calls = spied("softmax")
    package.operator._logged.clear()
    with caplog.at_level("INFO"):
        for _ in range(2):
            package.softmax(torch.randn(2, 8, dtype=package.operator.problem.dtype, requires_grad=True))
    assert not calls and caplog.text.count("a gradient is needed") == 1


def test_an_exports_floors_admit_the_noise_of_a_result_that_cancels(tmp_path):
    inputs = "lambda rows, cols, dtype, device: torch.randn(rows, cols, dtype=dtype, device=device)"
    fields = {"shapes": '[{"rows": 64, "cols": 64}]', "dtype": "torch.float16", "backward": True}
    folder = write_problem(tmp_path, "lambda x: torch.nn.functional.layer_norm(x, x.shape[1:])", inputs, **fields)
    narrow, wide = noise_floors(Cases(load_file(folder / "problem.py"), 0), [{"rows": 4, "cols": n} for n in (1, 64)])
    assert narrow[1] > 1e-7 and 0 < wide[1] < 0.1  # At width 1 the gradient is exactly 0, and at 64 its norm is 16.


def test_one_file_and_a_repository_for_the_hub(tmp_path):
    alone = runpy.run_path(str(workbench.export(FORMAT_1, tmp_path / "mine.py", format="file").path))
    assert (tmp_path / "mine.py").is_file()
    x = torch.randn(3, 40).to(getattr(torch, alone["JUDGED"][0][1].removeprefix("torch.")))
    with interpreting():
        torch.testing.assert_close(alone["run"](x), x.softmax(-1))
    with pytest.raises(ValueError, match="must be contiguous"):
        alone["run"](x.T)
    variant = workbench.export(FORMAT_1, tmp_path / "hub", format="hub").path / "build" / "torch-cuda"
    assert json.loads((variant / "metadata.json").read_text())["backend"] == {"type": "cuda"}
    with packing.imported(variant) as module:  # The Hub's loader also imports it by its path, under a name of its own.
        assert torch.equal(module.softmax(x), x.softmax(-1))
