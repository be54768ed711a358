"""What the sampled blocks of a CUDA launch tell the cost model."""

import pytest
import torch
from fixtures.cuda.harness import H100, inspect

from workbench.costmodel import cost_model, findings
from workbench.costmodel.kernel_findings import InspectedLaunch
from workbench.harness import wire
from workbench.languages.cuda import sampling
from workbench.languages.faults import BadAccess
from workbench.records import Work

SIDE = 4096
BYTES = 4 * SIDE * SIDE


def matrix(size_bytes=BYTES):
    return wire.untouched(size_bytes).view(torch.float32)


def copying(body, block=256, kind="float"):
    parameters = f"const {kind}* __restrict__ x, {kind}* __restrict__ y, int n"
    return inspect(parameters, body, matrix(), matrix(), SIDE, grid=SIDE, block=block)


def time_us(seen):
    return cost_model.estimate(H100, seen.workload).time_us


def found(seen):
    needed = Work(flops=0, bytes=2 * BYTES, matrix_bits=None)
    return [each.id for each in findings.diagnose(H100, needed, [InspectedLaunch(seen.kernel, seen.workload)])]


def test_uncoalesced_access_is_counted_in_sectors():
    rows = copying("for (int i = t; i < n; i += 256) y[blockIdx.x * n + i] = x[blockIdx.x * n + i];")
    columns = copying("for (int i = t; i < n; i += 256) y[i * n + blockIdx.x] = x[i * n + blockIdx.x];")
    assert (rows.workload.dram_bytes, rows.workload.wasted_bytes, rows.most_bytes_written) == (2 * BYTES, 0, BYTES)
    assert columns.workload.wasted_bytes == pytest.approx(7 * 2 * BYTES)
    assert time_us(columns) > 2.5 * time_us(rows)
    assert "uncoalesced" in found(columns) and "uncoalesced" not in found(rows)
    assert not rows.guessed and not columns.guessed


def test_uncoalesced_access_is_named_even_where_too_few_threads_run():
    body = "for (int i = 0; i < n; i++) y[(blockIdx.x * 32 + t) * n + i] = x[(blockIdx.x * 32 + t) * n + i];"
    assert "uncoalesced" in found(inspect("float* x, float* y, int n", body, matrix(), matrix(), SIDE, grid=128))


def test_narrow_loads_cost_latency():
    body = """n = n * 4 / sizeof *x;
    #pragma unroll 1
    for (int i = t; i < n; i += 128) y[blockIdx.x * n + i] = x[blockIdx.x * n + i];"""
    narrow, wide = (copying(body, 128, kind) for kind in ("char", "uint4"))
    assert time_us(narrow) > 2 * time_us(wide)
    assert "latency" in found(narrow) and "memory_bound" in found(wide)


@pytest.mark.parametrize(("stride", "passes"), [(0, 1), (1, 1), (2, 2), (32, 32), (33, 1)])
def test_bank_conflicts(stride, passes):
    body = "extern __shared__ float s[]; y[t] = s[t * stride];"
    seen = inspect("float* y, int stride", body, matrix(128), stride, shared_bytes=8192)
    assert sum(each.shared_bytes for each in seen.workload.sections) == 128 * (passes + 1)  # The store passes L1.


def test_spills_are_taken_from_the_machine_code():
    body = "float own[400]; for (int i = 0; i < n; i++) own[i % 400] = x[i]; y[t] = own[t];"
    seen = copying(body)
    spilled_bytes = sum(section.spill_bytes * section.trips.mean() for section in seen.workload.sections)
    assert seen.kernel.spill_bytes == 1600 and spilled_bytes == pytest.approx(256 * 4 * SIDE, rel=0.5)


def test_a_loop_that_depends_on_data_is_a_guess_and_its_faults_do_not_count():
    seen = copying("for (int i = (int)x[t] - 1; i < (int)x[t + 1]; i++) y[i] = 1;")
    assert seen.guessed and seen.most_bytes_written == float("inf")


def test_a_block_that_does_not_end_is_cut_short(monkeypatch):
    monkeypatch.setattr(sampling, "STEPS_PER_BLOCK", 10**6)
    assert copying("for (;; n++) { y[t] = n; __syncthreads(); }").guessed


def test_an_index_that_overflows_only_at_the_timed_shape():
    with pytest.raises(BadAccess, match="32-bit overflow"):
        inspect("char* y, int n", "y[(int)blockIdx.x * n + t] = 1;", matrix(3 * 2**30), 2**20, grid=3072)
