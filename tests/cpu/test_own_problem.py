"""A user's own operator: `new`, a start from TorchInductor, --shape and --dtype, and mistakes in the file."""

from contextlib import closing
from unittest import mock

import pytest
import torch
from model_servers import ModelServer, isolate
from own_operators import FIVE
from support import FAST, changed, cli, reply, write_problem

import workbench
from workbench.errors import NoStart, UserError
from workbench.evaluation.inductor_start import Inductor, shapes_to_compare
from workbench.inductor.start import write_start
from workbench.problems.load import load_file
from workbench.problems.overrides import Overrides, parse_shape
from workbench.problems.template import write_new

RANDOM = "torch.randn({}, dtype=dtype, device=device)"
X = RANDOM.format("rows, cols")
SMALL = Overrides(shapes=[{"rows": 64, "cols": 96}])


def problem_in(folder, reference, arguments=X, **fields):
    inputs = f"lambda rows, cols, dtype, device: ({arguments})"
    return write_problem(folder, reference, inputs, shapes=SMALL.shapes, **fields)


def start_of(evaluator):
    evaluator.prepare(timed=False)
    return write_start(evaluator.context.problem, shapes_to_compare(evaluator.context.cases))


def test_a_new_problem_is_tuned_as_it_is_at_another_shape_and_dtype(tmp_path):
    assert "workbench tune my_op" in cli("new", "my_op", cwd=tmp_path).stdout
    arguments = ["--shape", "rows=128,cols=256", "--dtype", "fp16", "--effort", "quick", "--json"]
    result = cli("tune", "my_op", *arguments, cwd=tmp_path)
    assert (result.returncode, "TorchInductor's" in result.stderr) == (0, True), result.stderr
    run = workbench.open_run(tmp_path / result.data["run"])
    assert run.result.verdict == "pass" and len(run.result.shapes[0].trials) == 4
    kept = load_file(run.folder / "problem" / "problem.py")
    assert (kept.shapes, kept.dtype) == ([{"rows": 128, "cols": 256}], torch.float16)
    with pytest.raises(UserError, match="keeps its shapes"):
        workbench.tune(resume=run.folder, dtype=torch.float32)


def test_an_inductor_that_is_given_is_asked_and_left_open(tmp_path, softmax):
    problem = problem_in(tmp_path, "lambda x: torch.conv1d(x[None], x[:, :, None].transpose(0, 1)[:1])")
    with closing(Inductor()) as real:
        inductor = mock.Mock(wraps=real)
        with pytest.raises(NoStart):
            workbench.tune(problem, out=tmp_path / "out", server=softmax.server, inductor=inductor)
    assert [call[0] for call in inductor.method_calls] == ["start_for"]


@pytest.mark.parametrize(("name", "words"), [("mine", "exists"), ("mine/problem.py", "exists"), ('a"b', "cannot name")])
def test_new_overwrites_nothing(name, words, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "problem.py").write_text("my work")
    with pytest.raises(UserError, match=words):
        write_new(str(tmp_path / name))
    assert (tmp_path / "mine" / "problem.py").read_text() == "my work"


@pytest.mark.parametrize(
    ("name", "shape"), [("residual_layer_norm", {"rows": 64, "cols": 96}), ("adam_step", {"n": 4096})]
)
def test_inductors_kernel_passes_the_judge(name, shape, tmp_path, open_evaluator):
    """The layer norm reads back a rounded sum. Adam's `step` changes from case to case."""
    (tmp_path / "problem.py").write_text(FIVE[name])
    evaluator = open_evaluator(tmp_path, overrides=Overrides(shapes=[shape]))
    source = start_of(evaluator)
    evaluation = evaluator.check(source)
    assert evaluation.verdict == "pass", evaluation.reason
    assert "_inductor" not in source and ("written for eps=1e-05 only" in source) == (name != "adam_step")


def test_inductors_kernels_take_strides_and_give_gradients(tmp_path, open_evaluator):
    arguments = f"{RANDOM.format('cols, rows')}.T, {RANDOM.format('2 * cols')}[::2], {RANDOM.format('()')}"
    evaluator = open_evaluator(problem_in(tmp_path, "lambda x, w, s: x * w * s", arguments, backward=True, keep=["s"]))
    evaluation = evaluator.check(start_of(evaluator))
    assert evaluation.verdict == "pass", evaluation.reason


@pytest.mark.parametrize(
    ("reference", "words"),
    [
        ("lambda x: x.topk(1).values", "leaves `topk` to PyTorch"),
        ("lambda x: x * 2 if x.sum() > 0 else x", "depends on a tensor's values"),
        ("lambda x: x.sum(0) / len(x)", "only one size of rows"),
        ("lambda x: x.T", "needs no kernel"),
    ],
)
def test_where_inductor_has_no_kernel_the_cause_is_named(reference, words, tmp_path, open_evaluator):
    with pytest.raises(ValueError, match=words):
        start_of(open_evaluator(problem_in(tmp_path, reference)))


def test_without_any_start_a_model_goes_on_and_the_builtin_agent_does_not(tmp_path, monkeypatch, softmax):
    isolate(monkeypatch)
    folder = problem_in(tmp_path / "p", "lambda x: x.softmax(-1) if x.numel() + x.abs().sum() else x")
    settings = {"out": tmp_path / "out", "server": softmax.server}
    with pytest.raises(NoStart, match="Give --start FILE"):
        workbench.tune(folder, language="cuda", **settings)
    assert not (tmp_path / "out").exists()
    with ModelServer([reply("one pass", FAST)]) as server:
        run = workbench.tune(folder, agent="openai:scripted", base_url=server.url, rounds=1, **settings)
    assert [(each.number, each.outcome) for each in run.rounds] == [(1, "pass")]


@pytest.mark.parametrize(
    ("pairs", "words"),
    [
        (("import torch\n", "\n"), ["line 24: NameError", "Add `import torch`"]),
        (("functional.silu", "functional.sillu"), ["line 10: AttributeError", "nearest name is `silu`"]),
        (("    shapes=", "    shape="), ["nearest field is `shapes`"]),
        (("inputs(rows, cols, dtype, device)", "inputs(rows, cols)"), ["line 13", "(rows, cols, dtype, device)"]),
        (("return x, bias", "return x"), ["line 8", "one value for each parameter"]),
        (("(cols, dtype=dtype, device=device)", "(cols, device='cuda')"), ["line 16", "Use the `device`"]),
        (("problem = ", "mine = "), ["called `mine`"]),
        (("bfloat16,", "bfloat16, keep=['b'],"), ["line 20", "'b' is not an argument"]),
    ],
)
def test_a_mistake_gets_the_users_line_and_what_to_change(pairs, words, tmp_path, open_evaluator):
    file = write_new(str(tmp_path / "op"))
    file.write_text(changed(file.read_text(), *pairs))
    evaluation = open_evaluator(file).bench(FAST)
    assert evaluation.verdict == "error" and all(word in evaluation.reason for word in words), evaluation.reason


def test_a_size_that_is_written_into_inputs_gets_a_warning(tmp_path, open_evaluator):
    evaluator = open_evaluator(problem_in(tmp_path, "lambda x, w: x * w", f"{X}, {RANDOM.format(96)}"))
    evaluator.prepare(timed=False)
    assert any("line 3" in each and "take every size from the axes" in each for each in evaluator.context.warnings)


@pytest.mark.parametrize("text", ["rows=8,cols=16", "rows=8 cols=16", " rows = 8, cols = 16, "])
def test_a_shape_is_read_however_it_is_spaced(text):
    assert parse_shape(text) == {"rows": 8, "cols": 16}


@pytest.mark.parametrize(
    ("shape", "dtype", "words"),
    [
        ("8x16", None, "Cannot read the shape"),
        ("rows=8,rows=9", None, "each axis once"),
        ("n=8", None, "axes are rows, cols"),
        ("rows=0", None, "1 or more"),
        ("rows=8", "float17", "no dtype 'float17'"),
        ("rows=8", "float16", "--dtype has no effect"),
    ],
)
def test_a_bad_shape_or_dtype_is_refused(shape, dtype, words, tmp_path, open_evaluator):
    folder = problem_in(tmp_path, "lambda x: x.exp()", "torch.randn(rows, cols)")
    with pytest.raises(UserError, match=words):
        open_evaluator(folder, overrides=Overrides.given([parse_shape(shape)], dtype)).prepare()


def test_a_start_holds_the_references_small_constants(tmp_path, softmax):
    inputs = "lambda n, dtype, device: (torch.randn(n, 3, device=device), torch.randn(n, device=device))"
    reference = "lambda x, y: (x * torch.tensor([0.25, 2.0, -1.0], device=x.device)).sum(1) + y"
    problem = write_problem(tmp_path / "weighted", reference, inputs, shapes='[{"n": 4096}]')
    assert workbench.tune(problem, effort="quick", out=tmp_path, server=softmax.server).result.verdict == "pass"
