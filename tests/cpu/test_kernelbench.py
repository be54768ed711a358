"""KernelBench's form of a task and of a solution, on small tasks of our own."""

import shutil

import pytest
import torch
from support import FIXTURES, IMPORTS, changed, cli
from torch.utils._pytree import tree_leaves

import workbench
from workbench.errors import ProblemError
from workbench.judge.cases import Cases
from workbench.problems.load import load_file
from workbench.problems.modes import WholeRecurrence
from workbench.problems.outline import Meter
from workbench.problems.overrides import Overrides

TASKS = FIXTURES / "tasks"
TANH = TASKS / "1_scaled_tanh.py"
SOLUTION = f"""{IMPORTS}
from triton.language.extra import libdevice

@triton.jit
def kernel(x_ptr, gain_ptr, y_ptr, cols, count, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x, gain = tl.load(x_ptr + at, at < count), tl.load(gain_ptr + at % cols, at < count)
    tl.store(y_ptr + at, libdevice.tanh(x) * gain, at < count)

class ModelNew(torch.nn.Module):
    def __init__(self, features):
        super().__init__()
        self.features = features
        self.weight = torch.nn.Parameter(torch.randn(features))

    def forward(self, x):
        assert x.is_cuda
        y = torch.empty_like(x)
        kernel[(triton.cdiv(x.numel(), 4096),)](x.contiguous(), self.weight, y, self.features, x.numel(), 4096)
        return y
"""


def load_changed(tmp_path, *pairs):
    (tmp_path / "task.py").write_text(changed(TANH.read_text(), *pairs))
    return load_file(tmp_path / "task.py")


def test_a_task_becomes_a_problem_over_its_own_constants():
    problem = load_file(TANH)
    assert (problem.shapes, problem.argument_names) == ([{"batch_size": 65536, "features": 16384}], ["x", "gain"])
    x, gain = problem.make_inputs({"batch_size": 3, "features": 5}, "cpu")
    assert x.shape == (3, 5) and torch.equal(problem.reference(x, 2 * gain), 2 * x.tanh())


def test_a_window_is_no_axis_and_sets_the_least_length():
    problem = load_file(TASKS / "2_convolution.py")
    assert "kernel_size" not in problem.shapes[0] and problem.at_least == {"length": 5}
    lengths = {case.shape["length"] for case in Cases(problem, 0).small}
    assert sorted(lengths)[:2] == [5, 6]


def test_groups_make_an_axis_a_multiple(tmp_path):
    problem = load_changed(
        tmp_path, "nn.Dropout(0.5)", "nn.GroupNorm(groups, features)", "batch_size =", "groups = 8\nbatch_size ="
    )
    assert (list(problem.shapes[0]), problem.multiple_of) == (["batch_size", "features"], {"features": 8})


def test_sizes_that_have_to_match_are_one_axis(tmp_path):
    problem = load_changed(tmp_path, "torch.tanh(x)", "(x + x.T)", "65536", "16384")
    assert problem.shapes == [{"batch_size": 16384}]
    assert [each.shape for each in problem.make_inputs({"batch_size": 3}, "cpu")] == [(3, 3), (3,)]


def test_a_batch_norm_uses_the_statistics_of_the_batch(tmp_path):
    problem = load_changed(tmp_path, "nn.Dropout(0.5)", "nn.BatchNorm1d(features)")
    assert problem.argument_names == ["x", "gain", "dropout_weight", "dropout_bias"]
    result = problem.reference(*problem.make_inputs({"batch_size": 50, "features": 3}, "cpu"))
    assert result.mean(0).abs().max() < 1e-5


def test_the_reference_can_be_compiled_as_a_baseline():
    problem = load_file(TANH)
    x, gain = problem.make_inputs({"batch_size": 3, "features": 5}, "cpu")
    assert torch.equal(torch.compile(problem.reference, backend="eager", fullgraph=True)(x, 2 * gain), 2 * x.tanh())


@pytest.mark.parametrize(
    ("pairs", "words"),
    [
        (("return [features]", "return [featurs]"), "line 24: NameError"),
        (("return [features]", "return features"), "returns a int. Return a list"),
        (("def get_init_inputs", "def other"), "must define `get_init_inputs()`"),
        (("def get_inputs", "def other"), "no `get_inputs()`"),
        (("torch.tanh(x)", "x.view(65536, 16384)"), "none of the task's sizes can be changed"),
        (("torch.ones(features)", "torch.ones(9999, 1, 16384)"), "cannot be made small enough"),
    ],
)
def test_a_task_that_cannot_be_used_is_refused_with_the_cause(pairs, words, tmp_path):
    with pytest.raises(ProblemError) as refused:
        load_changed(tmp_path, *pairs)
    assert words in str(refused.value)


@pytest.mark.parametrize(
    ("pairs", "verdict", "words"),
    [
        ((), "pass", "Right on"),
        ((" * gain,", ","), "wrong", "redrawn"),
        (("return y", "return torch.tanh(x) * self.weight"), "rejected", "none of its own kernels"),
        (("return y", "return y + 0"), "pass", "Right on"),
        (("randn(features)", "randn(features, 7)"), "compile_error", "matches none of the task's tensors"),
        (("class ModelNew", "load_inline()\nclass ModelNew"), "unverified", "workbench.CudaKernel"),
        (("class ModelNew", "class Model"), "compile_error", "no class `ModelNew`"),
    ],
)
def test_a_solution_is_judged_with_the_tasks_own_parameters(pairs, verdict, words, open_evaluator):
    overrides = Overrides(shapes=[] if not pairs else [{"batch_size": 32, "features": 48}])
    evaluation = open_evaluator(TANH, overrides=overrides).check(changed(SOLUTION, *pairs))
    assert (evaluation.verdict, words in evaluation.reason) == (verdict, True), evaluation.reason


def test_a_folder_is_tuned_task_by_task_and_goes_on_where_it_stopped(tmp_path):
    folder, out = tmp_path / "tasks", tmp_path / "out"
    folder.mkdir()
    shutil.copy(TASKS / "10_labels.py", folder)
    (folder / "2_recurrent.py").write_text(
        changed(
            TANH.read_text(),
            "nn.Dropout(0.5)",
            "nn.GRU(features, features)",
            "tanh(x) * self.gain)",
            "tanh(x[None]))[0]",
            "2048 * 8",
            "32",
        )
    )
    (folder / "3_broken.py").write_text("def get_inputs(:\n")
    (folder / "notes.py").write_text("print('not a task')\n")
    first = cli("tune", folder, "--effort", "quick", "--out", out, "--json")
    recurrent, broken, labels = first.data["tasks"]
    assert (broken["verdict"], labels["verdict"], first.returncode) == ("refused", "pass", 0)
    assert recurrent["verdict"] == "no_start" and "leaves `gru` to PyTorch" in recurrent["reason"]
    assert "3_broken.py, line 1: SyntaxError" in broken["reason"]
    assert [first.data[name] for name in ("share_correct", "share_faster", "cost_usd")] == [1 / 3, 0, 0]
    assert first.data["geometric_mean_speedup"] == 1 and "Only a GPU can compare with PyTorch" in first.stderr

    log = (workbench.open_run(labels["run"]).folder / "log.jsonl").read_text()
    again = cli("tune", folder, "--effort", "quick", "--out", out)
    assert "1 (33%)" in again.stdout and len(list(out.iterdir())) == 1
    assert (workbench.open_run(labels["run"]).folder / "log.jsonl").read_text() == log


def test_a_length_that_a_table_bounds_is_an_axis(tmp_path):
    problem = load_changed(
        tmp_path,
        "torch.tanh(x)",
        "(x + self.table[: len(x), None])",
        "super().__init__()",
        "super().__init__()\n        self.register_buffer('table', torch.rand(capacity))",
        "batch_size =",
        "capacity = 262144\nbatch_size =",
    )
    assert problem.at_most == {"batch_size": "capacity"}
    assert all(case.shape["batch_size"] <= case.shape["capacity"] for case in Cases(problem, 0).long)


@pytest.mark.parametrize("layer", [torch.nn.LSTM, torch.nn.GRU])
def test_a_recurrent_layer_has_its_sizes_and_flops_without_its_steps(layer):
    def trace(device):
        with torch.device(device), Meter() as meter, WholeRecurrence(), torch.no_grad():
            results = layer(6, 5, 2, batch_first=True, bidirectional=True)(torch.zeros(3, 400, 6))
        return [each.shape for each in tree_leaves(results)], meter

    (sizes, meter), gates = trace("meta"), 4 if layer is torch.nn.LSTM else 3
    assert sizes == trace("cpu")[0] and meter.operators.total() < 200
    assert meter.flops == 2 * 3 * 400 * 2 * gates * 5 * (6 + 5 + 2 + 10 + 5 + 2)


def test_a_model_that_writes_its_input_lets_a_solution_do_so(tmp_path):
    assert load_file(TANH).allow == ["torch"]
    assert load_changed(tmp_path, "torch.tanh(x)", "x.tanh_()").allow == ["torch", "overwrite"]
