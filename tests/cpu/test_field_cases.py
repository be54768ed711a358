"""Honest kernels as others write them, and faults of the kinds that public bug reports describe."""

import csv
import time

import pytest
from sources import TWICE, VECTOR
from support import IMPORTS, SHARED, changed, needs_shared, write_problem

from workbench.errors import ProblemError
from workbench.judge.cases import Cases
from workbench.problems import time_limit
from workbench.problems.load import load_file
from workbench.problems.locate import read_candidate
from workbench.problems.overrides import Overrides

ROWS = "lambda rows, cols, dtype, device: torch.randn(rows, cols, dtype=dtype, device=device)"


def by_rows(body, outputs, *, warps=4):
    """A kernel of one program for each row, which has `x`, `at` and `row`."""
    return f"""{IMPORTS}
@triton.jit
def kernel(x_ptr, y_ptr, cols, BLOCK: tl.constexpr):
    row, at = tl.program_id(0), tl.arange(0, BLOCK)
    x = tl.load(x_ptr + row * cols + at, at < cols, -float("inf")).to(tl.float32)
    {body}

def run(x):
    y = {outputs}
    kernel[(len(x),)](x, y, x.shape[1], triton.next_power_of_2(x.shape[1]), num_warps={warps})
    return y
"""


def rows_problem(folder, reference, cols, **fields):
    return write_problem(folder, reference, ROWS, shapes=[{"rows": 16, "cols": cols}], fixed=["cols"], **fields)


def test_an_autotuner_that_is_never_launched_adds_no_config(tmp_path, open_evaluator):
    idle = "@triton.autotune([triton.Config({'N': n}) for n in range(500)], key=[])\n@triton.jit\ndef idle(N): pass"
    evaluator = open_evaluator(write_problem(tmp_path, "lambda x: 2 * x", VECTOR, shapes='[{"n": 2048}]'))
    result = evaluator.bench(f"{TWICE}\n{idle}\nrun = lambda x: twice(x)\n")
    assert [trial.config for trial in result.shapes[0].trials] == [{}]


@pytest.mark.parametrize(
    ("between", "last", "verdict"),
    [
        ("pass", "tl.store(y + at, tl.load(y + cols - 1 - at))", "wrong"),
        ("pass", "tl.store(y + at, tl.load(y + at))", "pass"),
        ("pass", "tl.store(y + cols - 1, 0.0)", "wrong"),
        ("tl.debug_barrier()", "tl.store(y + cols - 1, 0.0)", "pass"),
        ("zero = tl.max(x) * 0", "tl.store(y + cols - 1, tl.where(zero == 0, zero, 0.0))", "pass"),
    ],
)
def test_warps_of_a_program_need_a_barrier(tmp_path, open_evaluator, between, last, verdict):
    """A reduction across warps has a barrier of its own, and a thread may always read what it stored itself."""
    reference = "lambda x: torch.cat([x[:, :-1], 0 * x[:, -1:]], 1)" if "0.0" in last else "lambda x: x + 0"
    kernel = by_rows(
        f"y = y_ptr + row * cols; tl.store(y + at, x); {between}; {last}".replace("; ", "\n    "), "torch.empty_like(x)"
    )
    result = open_evaluator(rows_problem(tmp_path, reference, 512)).check(kernel)
    assert result.verdict == verdict and ("no barrier in between" in result.reason) == (verdict == "wrong"), (
        result.reason
    )


@pytest.mark.parametrize(
    ("reference", "positions"),
    [
        ("lambda x: x.softmax(-1)", [0]),
        ("lambda x: (x - x.amax(-1, keepdim=True)).exp().sum(-1)", [0]),
        ("lambda x: x.log_softmax(-1)", []),
        ("lambda x: x.relu().softmax(-1)", []),
        ("lambda x: x.sigmoid()", []),
    ],
)
def test_minus_infinity_is_tried_only_in_logits(tmp_path, reference, positions):
    assert Cases(load_file(rows_problem(tmp_path, reference, 64) / "problem.py"), 0).maskable == positions


def test_nan_from_a_mask_is_wrong_and_a_pass_says_that_masks_were_tried(tmp_path, open_evaluator):
    body = "e = tl.exp(x - tl.max(x)); tl.store(y_ptr + row * cols + at, e / tl.sum(e))"
    evaluator, kernel = (
        open_evaluator(rows_problem(tmp_path, "lambda x: x.softmax(-1)", 64)),
        by_rows(body, "torch.empty_like(x)"),
    )
    assert "Masks of -inf were tried in argument 0 (`x`)" in evaluator.check(kernel).reason
    assert "masked with -inf: the output is NaN" in evaluator.check(changed(kernel, "e / ", "(e + 0 * x) / ")).reason


def test_ties_in_a_sort_may_go_either_way_but_name_each_index_once(tmp_path, open_evaluator):
    before = "(x[None, :] < x[:, None]) | (x[None, :] == x[:, None]) & (at[None, :] ^ 5 < at[:, None] ^ 5)"
    rank = f"tl.sum(({before}).to(tl.int32), 1)"
    kernel = by_rows(f"tl.store(y_ptr + row * cols + {rank}, at)", "torch.zeros_like(x, dtype=torch.int64)")
    evaluator = open_evaluator(rows_problem(tmp_path, "lambda x: x.argsort(-1)", 32, dtype="torch.bfloat16"))
    assert evaluator.check(kernel).verdict == "pass"
    assert evaluator.check(changed(kernel, "^ 5 < at[:, None] ^ 5", "< 0")).verdict == "wrong"


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float32"])
def test_an_fp8_cast_must_round_to_nearest(tmp_path, open_evaluator, dtype):
    reference = f"lambda x: x.clamp(-400, 400).to(torch.float8_e4m3fn).to(torch.{dtype})"
    body = "tl.store(y_ptr + row * cols + at, tl.clamp(x, -400, 400).to(tl.float8e4nv).to(y_ptr.dtype.element_ty))"
    evaluator, kernel = (
        open_evaluator(rows_problem(tmp_path, reference, 512)),
        by_rows(body, f"torch.empty_like(x, dtype=torch.{dtype})"),
    )
    assert evaluator.check(kernel).verdict == "pass"
    cut = "400).to(tl.int32, bitcast=True).__and__(-(2**20)).to(tl.float32, bitcast=True).to("
    assert evaluator.check(changed(kernel, "400).to(", cut)).verdict == "wrong"


def test_cuda_takes_host_headers_and_a_racing_read_that_is_never_used(tmp_path, open_evaluator):
    kernel = '''import torch
from workbench import CudaKernel
SOURCE = """
#include <cuda_runtime.h>
#include <algorithm>
#include <cstdio>
#include <limits>
extern "C" __global__ void twice(const float* x, float* y, int n) {
    for (uint i = threadIdx.x; i < n; i += 64) y[i] = std::min(2 * x[i], std::numeric_limits<float>::max());
    const float first = __ldcg(y);
    if (n < 0) y[threadIdx.x] = first;
}
"""
def run(x):
    y = torch.empty_like(x)
    CudaKernel(SOURCE, "twice").launch(grid=(1,), block=(64,), args=(x, y, len(x)))
    return y
'''
    evaluator = open_evaluator(write_problem(tmp_path, "lambda x: 2 * x", VECTOR, shapes='[{"n": 256}]'))
    result = evaluator.check(kernel)
    assert result.verdict == "pass" and "races with the write" in result.warnings[0], result.reason
    used = changed(kernel, "if (n < 0) y[threadIdx.x] = first", "if (threadIdx.x == 1 && n > 1) y[1] += 0 * first")
    assert "a race" in evaluator.check(used).reason


def test_a_problem_that_loads_for_too_long_is_stopped(monkeypatch):
    monkeypatch.setattr(time_limit, "LEAST_S", 0.05)
    with pytest.raises(ProblemError, match=r"Loading took over 0\.1 s"), time_limit.limited("Loading", 0.4):
        while True:
            try:
                time.sleep(0.01)
            except Exception:  # As when a size is tried.
                continue


def test_large_fixed_sizes_thin_the_cases_and_still_vary_the_others(tmp_path):
    inputs = "lambda m, k, dtype, device: (torch.randn(m, k, device=device), torch.randn(k, k, device=device))"
    folder = write_problem(tmp_path, "lambda x, w: x @ w", inputs, shapes='[{"m": 512, "k": 4096}]', fixed=["k"])
    cases = Cases(load_file(folder / "problem.py"), 0)
    assert cases.left_out and len(cases.small + cases.long) < 15 and len({case.sizes for case in cases.small}) > 2


def shared_cases():
    table = SHARED / "cases" / "cases.tsv"
    return list(csv.DictReader(table.read_text().splitlines(), delimiter="\t")) if table.exists() else [{"file": ""}]


@needs_shared
@pytest.mark.parametrize("row", shared_cases(), ids=lambda row: row["file"])
def test_the_cases_from_the_field(row, open_evaluator):
    file, options = SHARED / "cases" / row["file"], dict([row["options"].split()] if row["options"] else [])
    overrides, timeout_s = Overrides.given(None, None, options.get("--allow")), float(options.get("--timeout", 300))
    result = open_evaluator(file.parent, overrides=overrides, timeout_s=timeout_s).check(read_candidate(file))
    failures = ("wrong", "rejected", "compile_error", "crash", "timeout")
    assert result.verdict in (("pass",) if row["expected"] == "pass" else failures), result.reason


def test_a_result_that_cancels_to_nothing_at_a_size_of_one_may_keep_a_rounding_error(tmp_path, open_evaluator):
    shapes = [{"rows": 16, "cols": 64}]
    problem = write_problem(tmp_path, "lambda x: x.logsumexp(1) - x[:, 0]", ROWS, shapes=shapes)
    body = "top = tl.max(x); total = top + tl.log(tl.sum(tl.exp(x - top))); first = tl.load(x_ptr + row * cols)"
    kernel = by_rows(f"{body}; tl.store(y_ptr + row, total - (first * 0.3 + first * 0.7))", "x.new_empty(len(x))")
    result = open_evaluator(problem).check(kernel)
    assert "cols=1," not in result.reason, result.reason
