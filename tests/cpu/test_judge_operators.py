"""The judge accepts honest kernels and refuses faulty ones, whatever the operator."""

import csv

import pytest
from operators import OPERATORS
from support import IMPORTS, ROOT, SHARED, changed, needs_shared, write_problem

from workbench.judge import compare
from workbench.judge.case_runner import CaseRunner
from workbench.judge.cases import Case
from workbench.languages import registry
from workbench.problems import locate


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_honest_kernel_passes_and_its_fault_does_not(name, dtype, tmp_path, open_evaluator):
    operator = OPERATORS[name]
    evaluator = open_evaluator(operator.write(tmp_path, dtype))
    honest = evaluator.check(operator.kernel)
    assert honest.verdict == "pass", honest.reason
    assert evaluator.check(changed(operator.kernel, *operator.fault)).verdict == "wrong"


IN_ORDER = f"""{IMPORTS}
@triton.jit
def matmul(a_ptr, b_ptr, c_ptr, m, n, k):
    rows, cols = tl.arange(0, 8)[:, None], tl.arange(0, 8)[None, :]
    total = tl.zeros([8, 8], tl.float32)
    for i in range(k):
        a, b = tl.load(a_ptr + rows * k + i), tl.load(b_ptr + i * n + cols)
        total += a * b
    tl.store(c_ptr + rows * n + cols, total)

def run(a, b):
    c = a.new_empty(8, 8)
    matmul[(1,)](a, b, c, 8, 8, a.shape[1])
    return c
"""
WITH_DOT = f"""{IMPORTS}
@triton.jit
def matmul(a_ptr, b_ptr, c_ptr, k):
    at = tl.arange(0, 16)
    rows, cols = at[:, None], at[None, :]
    total = tl.zeros([16, 16], tl.float32)
    for i in range(0, k, 16):
        a = tl.load(a_ptr + rows * k + i + cols, mask=(rows < 8) & (i + cols < k), other=0.0)
        b = tl.load(b_ptr + (i + rows) * 8 + cols, mask=(cols < 8) & (i + rows < k), other=0.0)
        total += tl.dot(a, b)
    tl.store(c_ptr + rows * 8 + cols, total, mask=(rows < 8) & (cols < 8))

def run(a, b):
    c = a.new_empty(8, 8)
    matmul[(1,)](a, b, c, a.shape[1])
    return c
"""


def long_matmul(folder, **fields):
    inputs = "lambda k, dtype, device: (torch.randn(8, k, device=device), torch.randn(k, 8, device=device))"
    return write_problem(folder, "lambda a, b: a @ b", inputs, shapes='[{"k": 16384}]', **fields)


@pytest.mark.slow
def test_a_long_sum_in_order_passes_and_tf32_does_not(tmp_path, open_evaluator):
    evaluator = open_evaluator(long_matmul(tmp_path))
    in_order = evaluator.check(IN_ORDER)
    assert in_order.verdict == "pass", in_order.reason
    assert in_order.coverage.sizes_reached["k"] >= 16384
    # With k fixed, the long sum is all that the judge has to tell TF32 by.
    for each in (evaluator, open_evaluator(long_matmul(tmp_path, fixed=["k"]))):
        coarse = each.check(WITH_DOT)
        assert (coarse.verdict, "TF32" in coarse.reason) == ("wrong", True)


def test_tf32_passes_where_the_problem_allows_it(tmp_path, open_evaluator):
    evaluation = open_evaluator(long_matmul(tmp_path, tf32=True)).check(WITH_DOT)
    assert evaluation.verdict == "pass", evaluation.reason


@pytest.mark.parametrize("problem", ["rmsnorm", "softmax"])
def test_the_last_shipped_variant_of_each_language_passes_in_full(problem, open_evaluator):
    """benchmarks/library.py judges the others."""
    evaluator = open_evaluator(problem)
    kernels = [registry.variants_of(locate.locate(problem), language)[-1] for language in ("triton", "cuda")]
    evaluations = {path.name: evaluator.check(path.read_text()) for path in kernels}
    assert len(evaluations) > 1
    assert {name: each.reason for name, each in evaluations.items() if each.verdict != "pass" or each.warnings} == {}


@needs_shared
@pytest.mark.parametrize("problem", ["softmax", "rmsnorm", "matmul", "attention"])
@pytest.mark.slow
def test_the_shared_cases_get_their_verdicts(problem, open_evaluator):
    evaluator = open_evaluator(SHARED / "judge" / problem, timeout_s=100)
    with (SHARED / "judge" / "cases.tsv").open() as file:
        rows = [row for row in csv.DictReader(file, delimiter="\t") if row["file"].startswith(problem)]
    allowed = {"pass": ["pass"], "fail": ["wrong", "rejected", "compile_error", "crash", "timeout"]}
    judged = [(row, evaluator.check((SHARED / "judge" / row["file"]).read_text())) for row in rows]
    assert judged
    assert [(row["file"], each.reason) for row, each in judged if each.verdict not in allowed[row["expected"]]] == []


@pytest.mark.parametrize(
    "fault",
    [
        ("tl.exp(top - new_top)", "tl.exp2(top - new_top)"),
        ("range(BLOCK, cols, ", "range(BLOCK, cols - 1, "),
        ('mask=at < cols, other=float("-inf")', "mask=at < cols, other=-1e4"),
        ("        top = new_top\n", "        top, total = new_top, total.to(tl.bfloat16).to(tl.float32)\n"),
    ],
)
def test_a_fault_in_the_path_for_rows_longer_than_any_timed_one(fault, open_evaluator):
    source = changed((ROOT / "kernels/softmax/variants/2_row_on_chip.py").read_text(), *fault)
    assert open_evaluator("softmax").check(source).verdict == "wrong"


def test_an_accumulator_that_is_rounded_once_a_tile_is_refused(open_evaluator):
    """On random values, 32 roundings to bfloat16 mostly cancel, and stay within the budget."""
    product = "tl.dot(pending, v, acc * shrink[:, None])"
    source = (ROOT / "kernels/attention/variants/6_overlap.py").read_text()
    evaluator = open_evaluator("attention")
    evaluator.prepare(timed=False)
    case = max(
        (case for case in evaluator.context.cases.long if case.values == "alike"), key=lambda case: case.shape["seq"]
    )
    with evaluator.context.processes(
        changed(source, product, f"{product}.to(tl.bfloat16).to(tl.float32)"), evaluator.timeout_s
    ) as processes:
        (outcome,) = CaseRunner(processes, evaluator.context.oracle, "interpreter", {}).run([case])
    assert outcome.failure.verdict == "wrong"


def test_the_budget_of_a_scalar_does_not_rest_on_pytorchs_luck(tmp_path, open_evaluator):
    """Two large distances cancel. Whatever the draw, the same float32 sums in another order are within the budget."""
    reference = "lambda a, b, c: ((a - b).norm(dim=1) - (a - c).norm(dim=1) + 1).mean()"
    inputs = "lambda rows, cols, dtype, device: [torch.rand(rows, cols, device=device) for _ in range(3)]"
    evaluator = open_evaluator(write_problem(tmp_path, reference, inputs, shapes='[{"rows": 64, "cols": 64}]'))
    evaluator.prepare(timed=False)
    for draw in range(100):
        answer = evaluator.context.oracle.answer(Case((("rows", 39), ("cols", 23)), "far below", draw))
        reordered = evaluator.context.problem.reference(*(each.flip(1) for each in answer.inputs))
        assert compare.excess(reordered, answer.expected[0]) <= 1
