"""With `backward=True`, gradients are judged and both passes are timed."""

import pytest
import torch
from support import IMPORTS, changed, write_problem

from workbench.evaluation.pipeline import evaluate_source
from workbench.evaluation.session import Session
from workbench.judge import compare
from workbench.judge.cases import Case

INPUTS = "lambda n, dtype, device: (torch.randn(n, device=device), torch.randn(n, device=device))"
KERNEL = f"""{IMPORTS}
@triton.jit
def product(x_ptr, y_ptr, out_ptr, n):
    at = tl.program_id(0) * 256 + tl.arange(0, 256)
    tl.store(out_ptr + at, tl.load(x_ptr + at, at < n, 0.0) * tl.load(y_ptr + at, at < n, 0.0), at < n)

def times(x, y):
    assert x.is_cuda
    out = torch.empty(x.shape, device=x.device)
    product[(triton.cdiv(len(x), 256),)](x, y, out, len(x))
    return out

class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gate):
        ctx.save_for_backward(x, gate)
        return times(x, gate)

    @staticmethod
    def backward(ctx, upstream):
        x, gate = ctx.saved_tensors
        return times(upstream, gate), times(upstream, x)

def run(x, gate):
    return Product.apply(x, gate)
"""


def problem(folder, reference="lambda x, gate: x * gate", **fields):
    return write_problem(folder, reference, INPUTS, shapes='[{"n": 1024}]', backward=True, **fields)


@pytest.fixture(scope="module")
def session(tmp_path_factory, softmax):
    return Session(problem(tmp_path_factory.mktemp("product")), server=softmax.server)


def test_both_passes_are_judged_and_costed(session):
    evaluation = evaluate_source(session, KERNEL)
    assert (evaluation.verdict, evaluation.warnings) == ("pass", []), evaluation.reason
    assert evaluation.shapes[0].sizes == [[1024], [1024]]
    assert "One call makes 3 launches" in str(evaluation.findings)
    assert session.cases.outline({"n": 1024}).work.bytes == 6 * 4096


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
def test_a_faulty_backward_pass_is_named(old, new, verdict, words, session):
    evaluation = evaluate_source(session, changed(KERNEL, old, new), timed=False)
    assert (evaluation.verdict, words in evaluation.reason) == (verdict, True), evaluation.reason


def test_a_kept_argument_needs_no_gradient(tmp_path, open_session):
    source = changed(KERNEL, "times(upstream, x)", "None")
    assert evaluate_source(open_session(problem(tmp_path, keep=["gate"])), source, timed=False).verdict == "pass"


def test_a_reference_without_gradients_is_the_problems_fault(tmp_path, open_session):
    evaluation = evaluate_source(open_session(problem(tmp_path, "lambda x, gate: x * gate.detach()")), KERNEL)
    assert (evaluation.verdict, "argument 1 gets no gradient" in evaluation.reason) == ("error", True)


@pytest.mark.parametrize("seq", [1, 24])
def test_a_gradient_that_cancels_is_still_judged(seq, tmp_path, open_session):
    """The first query sees one key, so its gradient is 0, and a fused backward pass leaves a rounding error there."""
    reference = "lambda q, k, v: torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)"
    inputs = "lambda seq, dtype, device: [torch.randn(1, 2, seq, 64, dtype=dtype) for _ in range(3)]"
    write_problem(tmp_path, reference, inputs, shapes='[{"seq": 64}]', dtype=torch.bfloat16, backward=True)
    session = open_session(tmp_path)
    session.prepare()
    dq = session.oracle.answer(Case((("seq", seq),))).expected[1]
    first_row = (torch.arange(seq) == 0)[:, None]
    assert compare.excess(dq.exact + 3e-7 * first_row, dq) < 1 < compare.excess(dq.exact + 0.1 * first_row, dq)


@pytest.mark.gpu
def test_on_a_gpu_both_passes_are_timed_beside_pytorchs(session):
    evaluation = evaluate_source(session, KERNEL)
    assert (evaluation.verdict, evaluation.evidence) == ("pass", "measured"), evaluation.reason
    assert evaluation.shapes[0].skipped_baselines == {}
