"""A problem is tested before any candidate, and a mistake in it is blamed on it."""

import pytest
import torch
from support import FAST, ROOT, SOFTMAX, in_run, write_problem
from torch._subclasses import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel

from workbench.harness.child.gpu import BASELINE_MEMORY_BYTES
from workbench.judge import oracle as oracle_module
from workbench.judge.cases import Case, Cases
from workbench.judge.oracle import Oracle
from workbench.problems.load import load_file
from workbench.problems.outline import Meter, outline

TWO = "lambda n, dtype, device: (torch.randn(4, n, dtype=dtype), torch.randn(n, dtype=dtype))"
SHAPES = '[{"n": 256}]'
ATTENTION = ROOT / "kernels" / "attention" / "problem.py"


@pytest.mark.parametrize(
    ("reference", "fields", "words"),
    [
        ("lambda x, w: torch.dropout(x * w, 0.5, True)", {}, "is random"),
        ("lambda x, w: x * 2", {}, "ignores its argument 1 (`w`)"),
        ("lambda x, w: (x * w).softmax(-1).sum(-1)", {}, "gives a constant"),
        ("lambda x, w: x @ x", {"fixed": ["n"]}, "problem.py, line 3: RuntimeError"),
        ("lambda x, w: (x * w).tolist()", {}, "must return a tensor"),
        ("lambda x, w: x * w", {"fixed": ["m"]}, "'m' is not an axis"),
        ("lambda x, w: x * w", {"keep": ["mask"]}, "'mask' is not an argument"),
        ("lambda x, w: x * w", {"multiple_of": {"n": 3}}, "breaks `valid`, `multiple_of` or `at_most`"),
        ("lambda x, w: x * w", {"weights": [1, 2]}, "one positive number per shape"),
        ("lambda x, w: x * w", {"colour": 1}, "line 3: TypeError"),
        ("lambda x, w: x *", {}, "line 3: SyntaxError"),
    ],
)
def test_a_bad_problem_gets_the_verdict_error(reference, fields, words, tmp_path, open_evaluator):
    evaluation = open_evaluator(write_problem(tmp_path, reference, TWO, shapes=SHAPES, **fields)).bench(FAST)
    assert (evaluation.verdict, words in evaluation.reason) == ("error", True), evaluation.reason


@pytest.mark.parametrize(
    ("reference", "fields", "words"),
    [
        ("lambda x, w: torch.nn.functional.pad(x * w, (0, 1))", {}, ["a dropped tail"]),
        (
            "lambda x, w: x * w",
            {"tolerance": 1e8},
            ["of zeros", "dropped tail", "wrong row", "lower precision", "by 1e+08"],
        ),
        ("lambda x, w: x * w", {}, []),
    ],
)
def test_the_judge_warns_of_faults_that_it_would_miss(reference, fields, words, tmp_path, open_evaluator):
    evaluator = open_evaluator(write_problem(tmp_path, reference, TWO, shapes=SHAPES, **fields))
    evaluator.prepare(timed=False)
    assert len(evaluator.context.warnings) == len(words)
    assert all(word in warning for word, warning in zip(words, evaluator.context.warnings, strict=True))


def test_check_shapes_are_judged_and_weights_weigh_the_times(tmp_path, open_evaluator):
    fields = 'problem.shapes, problem.weights = [{"rows": 16, "cols": 512}, {"rows": 4096, "cols": 512}], [3, 1]\n'
    fields += 'problem.check_shapes = [{"rows": 777, "cols": 33}]\n'
    (tmp_path / "problem.py").write_text((SOFTMAX / "problem.py").read_text() + fields)
    evaluator = open_evaluator(tmp_path)
    evaluation = evaluator.bench(FAST)
    short, long = (each.time_us for each in evaluation.shapes)
    assert long > 1.2 * short and evaluation.time_us == pytest.approx(short**0.75 * long**0.25)
    faulty = evaluator.check(in_run("x = x[:-1] if x.shape == (777, 33) else x"))
    assert (faulty.verdict, "rows=777 cols=33" in faulty.reason) == ("wrong", True)


def oracle_for(file):
    problem = load_file(file)
    return Oracle(problem, Cases(problem, 0), seed=0, device="cpu")


def test_casts_inside_a_reference_do_not_narrow_the_oracle(tmp_path):
    folder = write_problem(
        tmp_path, "lambda x, w: (x.float() / 3 + w.to(torch.float16)).to(x.dtype)", TWO, shapes=SHAPES
    )
    answer = oracle_for(folder / "problem.py").answer(Case((("n", 40),)))
    x, w = answer.inputs
    assert torch.equal(answer.expected[0].exact, x.double() / 3 + w.double())


def test_cases_are_ragged_unequal_and_reach_the_timed_sizes():
    cases = oracle_for(ATTENTION).cases
    shapes = [case.shape for case in cases.small + cases.long]
    assert {shape["head_dim"] for shape in shapes} == {128}
    assert {"batch": 1, "kv_heads": 1, "group": 1, "seq": 1, "head_dim": 128} in shapes
    assert any(len(set(shape.values())) == 4 and shape["seq"] % 2 and shape["seq"] > 128 for shape in shapes)
    assert [max(shape[axis] for shape in shapes) for axis in ("batch", "kv_heads", "group", "seq")] == [9, 9, 5, 4097]


def test_causal_attention_needs_half_the_flops_without_being_told():
    problem = load_file(ATTENTION)
    declared, problem.flops = problem.flops(**problem.shapes[1]), None
    assert outline(problem, problem.shapes[1]).work.flops == declared


def test_the_oracle_gives_the_same_in_pieces(monkeypatch):
    shape = {"batch": 3, "kv_heads": 3, "group": 2, "seq": 150, "head_dim": 128}
    oracle, case = oracle_for(ATTENTION), Case(tuple(shape.items()))
    inputs, sizes = oracle.draw(case), []

    def exact(values):
        sizes.extend([] if values[0].is_meta else [tuple(values[0].shape)])
        return oracle.exact(values)

    monkeypatch.setitem(oracle_module.PIECE_BYTES, "cpu", 1)
    assert torch.allclose(oracle.run(exact, case, inputs)[0], oracle.exact(inputs)[0], rtol=0, atol=1e-12)
    assert sizes == [(1, 1, 1, 150, 128)] * 18


class FakeMeter(Meter):
    """Leaves out the trials on meta tensors, which take no memory on a GPU either."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        trial = any(getattr(each, "is_meta", False) for each in args) or (kwargs or {}).get("device") == torch.device(
            "meta"
        )
        return func(*args, **(kwargs or {})) if trial else super().__torch_dispatch__(func, types, args, kwargs)


@pytest.mark.parametrize("file", sorted(ROOT.glob("kernels/*/problem.py")), ids=lambda file: file.parent.name)
@pytest.mark.slow
def test_a_full_shape_evaluation_stays_under_40_gb(file, monkeypatch):
    """The judge's peak on fake tensors, with attention unfused, plus the answers it keeps and the two workers."""
    oracle = oracle_for(file)
    oracle._splits()
    monkeypatch.setitem(oracle_module.PIECE_BYTES, "cpu", oracle_module.PIECE_BYTES["cuda"])
    kept, candidate = [], 0
    with FakeTensorMode(), sdpa_kernel(SDPBackend.MATH), FakeMeter() as meter:
        for shape in oracle.problem.shapes:
            case, inputs = Case(tuple(shape.items())), oracle.problem.make_inputs(shape, "cpu")
            results = [oracle.run(function, case, inputs) for function in (oracle.own, oracle.exact)]
            kept += [[each.clone() for each in results[1]] for _ in range(3)]  # Two draws, and one jittered.
            candidate = max(candidate, 5 * oracle.cases.outline(shape).work.bytes)  # Two staged sets, and snapshots.
    assert candidate / 5 < meter.peak_bytes < 40e9 - BASELINE_MEMORY_BYTES - candidate
