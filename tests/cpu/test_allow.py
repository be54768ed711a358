"""What `allow` admits, what it still refuses, and the starts that keep the libraries."""

import pytest
import torch
from sources import LINEAR, MATRICES, PRODUCT, TWICE, VECTOR, linear_problem, product_problem
from support import changed, cli, write_problem

import workbench
from workbench.evaluation.evaluator import Evaluator
from workbench.problems.load import load_file
from workbench.problems.overrides import Overrides

CALL = "twice(torch.nn.functional.linear(x, w))"


@pytest.fixture(scope="module")
def linear(tmp_path_factory, softmax):
    """Evaluators of one problem, by what they allow."""
    problem = linear_problem(tmp_path_factory.mktemp("linear"))
    return {
        allow: Evaluator(problem, server=softmax.server, overrides=Overrides.given(None, None, allow or None))
        for allow in ("", "library", "torch")
    }


def test_a_library_call_is_judged_and_costed_with_the_rest(linear):
    result = linear["library"].bench(LINEAR)
    assert (result.verdict, result.allow) == ("pass", ["library"]), result.reason
    assert 0.2 < result.own_share < 0.8 and result.own_share == pytest.approx(result.shapes[0].own_share)
    assert linear["library"].check(changed(LINEAR, "linear(x, w)", "linear(x, w[:1].expand_as(w))")).verdict == "wrong"


def test_a_refusal_names_the_line_in_the_library_and_the_allow_that_admits_it(linear):
    helper = "# ======== A file beside the kernel: layers.py\ndef apply(x, w):\n    return x @ w.T\n"
    kernel = (
        f"{helper}# ======== The kernel's own file\nimport layers\n{changed(LINEAR, CALL, 'twice(layers.apply(x, w))')}"
    )
    reason = linear[""].check(kernel).reason
    assert "--allow library would admit it" in reason and reason.endswith("layers.py, line 2: return x @ w.T")
    assert "--allow torch would" in linear["library"].check(changed(LINEAR, "(x, w))", "(x, w) + 0)")).reason


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        ("2 * (x @ w.T)", "none of its own kernels reaches the result"),
        ("(twice(x), 2 * (x @ w.T))[1]", "none of its own kernels reaches the result"),
        ("torch.mm(2 * x, w.T, out=twice(x @ w.T))", "none of its own kernels reaches the result"),
        ("twice((x.cpu() @ w.cpu().T).to(x.device))", "on the host"),
        ("twice(torch.empty(x.shape).copy_(x).cuda() @ w.T)", "to the host"),
        (f"(torch.set_float32_matmul_precision('high'), {CALL})[1]", "turns TF32 on"),
    ],
)
def test_what_torch_does_not_admit(linear, call, reason):
    result = linear["torch"].check(changed(LINEAR, CALL, call))
    assert result.verdict == "rejected" and reason in result.reason, result.reason


def test_autocast_is_left_to_a_gpu(linear):
    autocast = changed(LINEAR, "def run(", "@torch.autocast('cuda')\ndef run(")
    assert linear["torch"].check(autocast).verdict == "unverified"


def test_torch_admits_operators_and_reading_a_value(linear):
    call = "twice(x @ w.T).add_(0 * x.abs().amax().item()) * torch.arange(1, 2, device=x.device)"
    result = linear["torch"].check(changed(LINEAR, CALL, call))
    assert result.verdict == "pass", result.reason


def test_a_backward_pass_may_destroy_what_it_saved_only_under_overwrite(tmp_path, open_evaluator):
    spoiling = changed(
        PRODUCT,
        "times(x, y):",
        "times(x, y, out=None):",
        "device=x.device)",
        "device=x.device) if out is None else out",
        "backward(x, gate)",
        "backward(x, times(gate, torch.ones_like(x)))",
        "times(upstream, gate),",
        "times(upstream, gate, gate),",
    )
    problem = product_problem(tmp_path)
    strict, allowed = open_evaluator(problem), open_evaluator(problem, overrides=Overrides(allow=["overwrite"]))
    assert "a second pass, as under retain_graph=True" in strict.check(spoiling).reason
    assert allowed.check(spoiling).spoils_saved
    incoming = changed(
        spoiling, "(upstream, gate, gate), times(upstream, x)", "(upstream, gate), times(x, upstream, upstream)"
    )
    assert "writes over the incoming gradient" in strict.check(incoming).reason
    assert allowed.check(incoming).overwrites == [2]
    # Scratch memory from the forward pass is no fault, if each backward pass fills it anew.
    scratch = changed(spoiling, "(upstream, gate, gate)", "(upstream, times(ctx.gate, torch.ones_like(x), gate))")
    scratch = changed(scratch, "times(gate, torch.ones_like(x)))\n", "torch.empty_like(x))\n        ctx.gate = gate\n")
    assert strict.check(scratch).verdict == "pass"


def test_backward_works_with_mutates(tmp_path, open_evaluator):
    problem = write_problem(tmp_path, "lambda x: x.mul_(2)", VECTOR, shapes='[{"n": 2048}]', backward=True, mutates=[0])
    in_place = f"""{TWICE}
class Twice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return twice(x, x)

    @staticmethod
    def backward(ctx, upstream):
        return twice(upstream)

run = lambda x: Twice.apply(x)
"""
    evaluator = open_evaluator(problem)
    assert evaluator.check(in_place).verdict == "pass"
    assert "the gradient of argument 0" in evaluator.check(changed(in_place, "twice(upstream)", "upstream")).reason


@pytest.mark.slow
def test_a_start_keeps_convolutions_and_attention_and_the_run_records_its_rules(tmp_path):
    reference = (
        "lambda x, w: torch.nn.functional.scaled_dot_product_attention("
        "*[torch.conv1d(x, w, w[:, 0, 0], padding=1).relu().mT[:, None]] * 3).tanh()"
    )
    inputs = (
        "lambda c, n, dtype, device: (torch.randn(2, c, n, device=device), torch.randn(8, c, 3, device=device) / c)"
    )
    problem = write_problem(tmp_path / "mixer", reference, inputs, shapes='[{"c": 16, "n": 64}]')
    result = cli("start", problem, "--allow", "library", "--effort", "quick", "--out", tmp_path, "--json")
    assert result.data["best"] and result.data["allow"] == ["library"], result.data["feedback"]
    assert "do matrix products, convolutions and attention" in result.data["briefing"]
    run = workbench.open_run(result.data["run"])
    assert "torch.convolution(" in run.kernel(0) and "scaled_dot_product_attention(" in run.kernel(0)
    assert load_file(run.folder / "problem" / "problem.py").allow == ["library"]
    assert "cuBLAS and cuDNN (library)" in (run.folder / "README.md").read_text().replace("\\", "")


def test_a_start_with_no_kernel_is_pytorchs_and_solves_nothing(tmp_path):
    write_problem(
        tmp_path / "tasks" / "mm", "lambda x, w: x @ w.T", MATRICES, shapes='[{"m": 64, "k": 32}]', allow=["library"]
    )
    result = cli("tune", tmp_path / "tasks", "--out", tmp_path / "runs", "--json")
    assert (result.returncode, result.data["correct"], result.data["tasks"][0]["verdict"]) == (1, 0, "pytorch")
    assert "PyTorch's" in cli("show", "latest", "--out", tmp_path / "runs").stdout


def test_write_problem_allows_the_library_where_the_function_calls_one(tmp_path):
    def allow_of(name, function, **fields):
        return list(load_file(workbench.write_problem(function, torch.randn(8, 8), tmp_path / name, **fields)).allow)

    assert allow_of("linear", torch.nn.Linear(8, 4)) == ["library"]
    assert allow_of("strict", torch.nn.Linear(8, 4), allow=[]) == allow_of("tanh", torch.nn.Tanh()) == []


def test_an_unknown_allow_is_named():
    result = cli("check", "softmax", __file__, "--allow", "cublas")
    assert result.returncode == 2 and "library, torch, overwrite" in result.stderr
