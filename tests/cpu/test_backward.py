"""With `backward=True`, gradients are judged and both passes are timed."""

import pytest
import torch
from sources import PRODUCT, product_problem
from support import changed, write_problem

from workbench.evaluation.evaluator import Evaluator
from workbench.judge import compare
from workbench.judge.cases import Case


@pytest.fixture(scope="module")
def evaluator(tmp_path_factory, softmax):
    return Evaluator(product_problem(tmp_path_factory.mktemp("product")), server=softmax.server)


def test_both_passes_are_judged_and_costed(evaluator):
    evaluation = evaluator.bench(PRODUCT)
    assert (evaluation.verdict, evaluation.warnings) == ("pass", []), evaluation.reason
    assert evaluation.shapes[0].sizes == [[1024], [1024]]
    assert "One call makes 3 launches" in str(evaluation.findings)
    assert evaluator.context.cases.outline({"n": 1024}).work.bytes == 6 * 4096


@pytest.mark.parametrize(
    ("old", "new", "verdict", "words"),
    [
        ("times(upstream, x)", "times(upstream, gate)", "wrong", "the gradient of argument 1 (`gate`) is wrong"),
        ("times(upstream, x)", "x", "wrong", "the gradient of argument 1"),
        ("times(upstream, x)", "None", "wrong", "argument 1 gets no gradient"),
        ("times(upstream, x)", "upstream * x", "rejected", "aten.mul"),
        ("x, gate = ctx.saved_tensors", "x, gate = ctx.saved_tensors; x.tolist()", "rejected", "on the host"),
        ("Product.apply(x, gate)", "times(x, gate)", "wrong", "torch.autograd.Function"),
    ],
)
def test_a_faulty_backward_pass_is_named(old, new, verdict, words, evaluator):
    evaluation = evaluator.check(changed(PRODUCT, old, new))
    assert (evaluation.verdict, words in evaluation.reason) == (verdict, True), evaluation.reason


def test_a_kept_argument_needs_no_gradient(tmp_path, open_evaluator):
    source = changed(PRODUCT, "times(upstream, x)", "None")
    assert open_evaluator(product_problem(tmp_path, keep=["gate"])).check(source).verdict == "pass"


def test_a_reference_without_gradients_is_the_problems_fault(tmp_path, open_evaluator):
    evaluation = open_evaluator(product_problem(tmp_path, "lambda x, gate: x * gate.detach()")).bench(PRODUCT)
    assert (evaluation.verdict, "argument 1 gets no gradient" in evaluation.reason) == ("error", True)


@pytest.mark.parametrize("seq", [1, 24])
def test_a_gradient_that_cancels_is_still_judged(seq, tmp_path, open_evaluator):
    """The first query sees one key, so its gradient is 0, and a fused backward pass leaves a rounding error there."""
    reference = "lambda q, k, v: torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)"
    inputs = "lambda seq, dtype, device: [torch.randn(1, 2, seq, 64, dtype=dtype) for _ in range(3)]"
    write_problem(tmp_path, reference, inputs, shapes='[{"seq": 64}]', dtype=torch.bfloat16, backward=True)
    evaluator = open_evaluator(tmp_path)
    evaluator.prepare(timed=False)
    dq = evaluator.context.oracle.answer(Case((("seq", seq),))).expected[1]
    first_row = (torch.arange(seq) == 0)[:, None]
    assert compare.excess(dq.exact + 3e-7 * first_row, dq) < 1 < compare.excess(dq.exact + 0.1 * first_row, dq)
