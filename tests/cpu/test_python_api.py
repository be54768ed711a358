"""Problems made from functions and modules, with and without their source, and runs as data frames."""

import functools
import importlib
import math
import shutil

import pytest
import torch
from support import FIXTURES, SOFTMAX
from torch import nn
from torch.nn import functional

import workbench
from workbench.errors import UserError
from workbench.problems.load import load_file

EPS = 1e-3
OUTSIDE = torch.ones(8)


def normalised(x: torch.Tensor, eps=EPS):
    # A comment for the agent.
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


def rmsnorm(x, weight):
    return normalised(x) * weight


def without_source(text):
    """As at a prompt, or in `python -c`."""
    names = {"__name__": "__main__", "torch": torch, "math": math}
    exec(text, names)
    return names["f"]


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.unused = nn.LayerNorm(16), nn.Linear(16, 48), nn.Linear(3, 3)

    def forward(self, x):
        _, tokens, _ = x.shape
        q, k, v = self.qkv(self.norm(x)).chunk(3, -1)
        hidden = torch.ones(tokens, tokens, dtype=torch.bool, device=x.device).triu(1)
        scores = (q @ k.mT / math.sqrt(q.size(-1))).masked_fill(hidden, torch.finfo(x.dtype).min)
        return scores.softmax(-1) @ v


@pytest.fixture
def written(tmp_path):
    torch.manual_seed(0)
    return lambda *args, **fields: load_file(workbench.write_problem(*args, folder=tmp_path, **fields))


def test_a_function_is_written_as_it_stands_with_what_it_uses(written):
    problem = written(rmsnorm, (torch.randn(64, 64).bfloat16(), torch.ones(64).bfloat16()), tolerance=2.0)
    assert "# A comment for the agent." in problem.file.read_text()
    assert (problem.shapes, problem.dtype, problem.tolerance) == ([{"x_0": 64, "x_1": 64}], torch.bfloat16, 2)
    x, weight = problem.make_inputs({"x_0": 3, "x_1": 5}, "cpu")
    assert (x.shape, weight.shape) == ((3, 5), (5,)) and problem.reference(x, weight).equal(rmsnorm(x, weight))


def test_of_two_lambdas_on_a_line_the_right_one_is_taken(written):
    pair = (lambda x: x.sin()), (lambda x: x.cos())
    assert "(lambda x: x.cos())" in written(pair[1], torch.randn(4)).file.read_text()


def test_a_file_that_was_edited_after_its_import_is_not_believed(written, tmp_path, monkeypatch):
    (file := tmp_path / "edited_later.py").write_text("def f(x):\n    return x.clamp(max=1000)\n")
    monkeypatch.syspath_prepend(tmp_path)
    function = importlib.import_module("edited_later").f
    file.write_text("def f(x):\n    return x.clamp(max=50000)\n")
    assert written(function, torch.randn(4)).reference(torch.tensor([2000.0])) == 1000


def test_a_module_holds_for_other_sizes_and_dtypes_and_is_left_alone(written):
    module = Attention()
    problem = written(module, torch.randn(2, 10, 16))
    assert problem.argument_names == ["x", "norm_weight", "norm_bias", "qkv_weight", "qkv_bias"]
    assert "x_2" in problem.fixed and not {"x_0", "x_1"} & set(problem.fixed)
    x = torch.randn(3, 7, 16).double()
    assert problem.reference(x, *list(module.double().parameters())[:4]).equal(module(x))
    assert not isinstance(torch.ones, functools.partial)


def test_without_source_writes_in_place_and_branches_are_kept(written):
    function = without_source(
        "def f(p, g, rate, mode):\n  p -= rate * g\n  if mode and p.shape[1] % 4 == 0: g[:, 0] = 0"
    )
    problem = written(function, (torch.randn(6, 32), torch.randn(6, 32), 0.5, True))
    assert (problem.mutates, problem.multiple_of, problem.fixed) == ([0, 1], {"p_1": 4}, ())
    p, g = torch.ones(2, 3, 8)
    problem.reference(p, g, 0.25, True)
    assert p.unique().tolist() == [0.75] and g[0].tolist() == [0, *[1] * 7]
    for arguments in ((p[:, :7], g[:, :7], 0.25, True), (p, g, 0.25, False)):
        with pytest.raises(AssertionError, match="as in the example"):
            problem.reference(*arguments)


@pytest.mark.parametrize(
    ("function", "examples", "axes", "rules"),
    [
        (torch.mm, (torch.empty(8, 8, device="meta"),) * 2, ["x_0", "x_1", "x1_1"], {}),
        (lambda x: x.view(-1, 8).sum(-1), torch.randn(16, 64), ["x_0", "x_1"], {"multiple_of": {"x_1": 8}}),
        (nn.MaxPool1d(5), torch.randn(1, 4, 64), ["input_1", "input_2"], {"at_least": {"input_2": 5}}),
        (lambda x: x[x > 0].sum(), torch.randn(5, 6), ["x_0", "x_1"], {}),
        (without_source("def f(x): return -x if len(x) < 99 else x"), torch.randn(50), ["x_0"], {"fixed": ["x_0"]}),
    ],
)
def test_axes(written, function, examples, axes, rules):
    problem = written(function, examples)
    found = {name: value for name in ("fixed", "multiple_of", "at_least") if (value := getattr(problem, name))}
    assert (list(problem.shapes[0]), found) == (axes, rules)


@pytest.mark.parametrize("view", ["x.transpose(0, 2)", "x[..., :4]", "x[:, :3].mT", "x[0].expand(7, 5, 12)"])
def test_layouts_are_kept(written, view):
    example = eval(view, {"x": torch.randn(3, 5, 12)})
    problem = written(torch.sin, example)
    (drawn,) = problem.make_inputs(problem.shapes[0], "cpu")
    assert (drawn.shape, drawn.stride()) == (example.shape, example.stride())


def test_labels_masks_variances_and_offsets_keep_their_meaning(written):
    def loss(logits, labels, mask, variance, ends):
        return functional.cross_entropy(logits / variance.sqrt() + mask, labels) * ends[-1]

    labels = torch.randint(50, (200,)).index_fill(0, torch.arange(60), -100)
    mask = torch.zeros(200, 50).masked_fill(torch.rand(200, 50) < 0.3, -math.inf)
    problem = written(loss, (torch.randn(200, 50), labels, mask, torch.rand(50), torch.tensor([0, 70, 200])))
    assert (problem.keep, problem.fixed) == ([2], ["ends_0", "logits_0"])
    _, labels, mask, variance, ends = problem.make_inputs(problem.shapes[0] | {"logits_1": 3}, "cpu")
    assert labels.unique().tolist() == [-100, 0, 1, 2] and mask.isneginf().any()
    assert variance.min() >= 0 and ends.tolist() == [0, 70, 200]


def test_a_problem_object_is_written_whole(written):
    def inputs(n, dtype, device):
        return torch.randn(2, n, dtype=dtype, device=device)

    given = workbench.Problem(reference=normalised, inputs=inputs, shapes=[{"n": 64}], valid=lambda n: n > 2, tf32=True)
    problem = written(given)
    assert (problem.tf32, problem.allows({"n": 2}), problem.make_inputs({"n": 3}, "cpu")[0].shape) == (
        True,
        False,
        (2, 3),
    )


@pytest.mark.parametrize(
    ("function", "examples", "fields", "words"),
    [
        (lambda x: x * OUTSIDE, torch.randn(8), {}, "from outside. Pass that as an argument"),
        (without_source("def f(x): return x if x.sum() > 0 else -x"), torch.randn(8), {}, "branches on the values"),
        (without_source("def f(x): return x * (1 + isinstance(x, torch.Tensor))"), torch.randn(8), {}, "other results"),
        (rmsnorm, (torch.randn(2, 3), torch.randn(4)), {}, r"in `return normalised\(x\) \* weight`"),
        (rmsnorm, None, {}, "as a tuple"),
        (rmsnorm, {"x": torch.randn(3)}, {}, "functools.partial"),
        (rmsnorm, (torch.randn(3), object()), {}, "Example input 1"),
        (nn.ReLU, torch.randn(3), {}, "Give a function, a module"),
        (torch.sin, torch.randn(3), {"fixed": ["rows"]}, "It may name: x_0"),
    ],
)
def test_refusals_make_no_run(tmp_path, function, examples, fields, words):
    with pytest.raises(UserError, match=words):
        workbench.tune(function, examples, out=tmp_path, **fields)
    assert not list(tmp_path.iterdir())


def test_a_function_without_source_leaves_a_run_that_stands_alone(tmp_path, softmax):
    function, x = without_source("def f(x): return x.softmax(-1)"), torch.randn(16, 512).bfloat16()
    run = workbench.tune(function, (x,), start=SOFTMAX / "fast.py", rounds=0, out=tmp_path, server=softmax.server)
    moved = workbench.open_run(shutil.move(run.folder, tmp_path / "moved"))
    assert (moved.info.problem, moved.result.verdict, "round 0 is the best" in repr(moved)) == ("f", "pass", True)
    assert load_file(moved.folder / "problem" / "problem.py").reference(x).equal(function(x))
    assert not any("/tmp" in file.read_text() for file in moved.folder.rglob("*.*"))


def test_rounds_as_a_data_frame():
    run = workbench.open_run(FIXTURES / "run-format-1")
    frame = run.to_frame()
    assert frame.verdict.tolist() == ["pass", "wrong", "no_kernel", "pass"] and set(frame.evidence) == {"estimated"}
    assert frame.time_us.idxmin() == run.best.number and frame.time_us.isna().tolist() == [False, True, True, False]
    assert frame.cost_usd.sum() == pytest.approx(run.cost_usd)
    run.rounds.clear()
    assert list(run.to_frame()) == list(frame)
