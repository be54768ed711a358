"""The cost model, on real machine code and on its own terms."""

import re
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import triton
from support import FAST, FIXTURES, ROOT, SOFTMAX, changed

from workbench.costmodel import cost_model, findings, sass, whole_call
from workbench.costmodel.cost_model import LAUNCH_US, Section, Traffic, Workload, estimate
from workbench.costmodel.kernel_findings import InspectedLaunch
from workbench.costmodel.library import LibraryCall
from workbench.costmodel.machine_code import split_loops
from workbench.evaluation.inspection_cache import InspectionCache
from workbench.hardware import roofline
from workbench.hardware.detect import describe
from workbench.hardware.gpus import GPUS
from workbench.records import Finding, KernelInfo, Work
from workbench.runs import wording

H100 = GPUS["h100"]
ATTENTION = ROOT / "kernels" / "attention"


def inspect(evaluator, source, shape=0, gpu=None, **config):
    evaluator.prepare(timed=False)
    with evaluator.context.processes(source, evaluator.timeout_s, gpu) as processes:
        return InspectionCache(processes, evaluator.context.cases).inspect(
            evaluator.context.problem.shapes[shape], config, ir="sass"
        )


def test_each_step_of_attention_shows_in_the_estimate(open_evaluator):
    evaluator = open_evaluator("attention")
    files = [ATTENTION / "start.py", *sorted(ATTENTION.glob("variants/[1-5]*.py"))]
    seen = [inspect(evaluator, file.read_text(), shape=1) for file in files]
    start, skipping, exp2, diagonal, tma, balanced = (each.estimate_us for each in seen)
    assert 1.6 < start / skipping < 2 and skipping > exp2 > diagonal and tma > balanced
    assert max(seen[0].findings, key=lambda finding: finding.share).id == "wasted_flops"
    assert (
        300
        < roofline.place(
            H100, evaluator.context.cases.outline(evaluator.context.problem.shapes[1]).work, balanced
        ).tflops
        < 650
    )
    assert "UTMALDG" in seen[4].kernels[0].instructions and all(each.kernels[0].tensor_cores for each in seen)
    renamed = changed(files[0].read_text(), "_attention_kernel", "_fast_exp2_tma_kernel")
    assert inspect(evaluator, renamed, shape=1).estimate_us == start


def test_amd_machine_code_is_costed_by_its_loop(open_evaluator):
    evaluator = open_evaluator("attention")
    seen = inspect(evaluator, (ATTENTION / "start.py").read_text(), shape=1, gpu=GPUS["mi300x"])
    assert seen.kernels[0].tensor_cores and "masking" in [finding.id for finding in seen.findings]
    assert (
        roofline.place(
            GPUS["mi300x"], evaluator.context.cases.outline(evaluator.context.problem.shapes[1]).work, seen.estimate_us
        ).share
        < 0.25
    )


def test_bytes_count_once_in_dram_and_strides_and_spills_cost(open_evaluator, tmp_path):
    (tmp_path / "problem.py").write_text(
        changed((SOFTMAX / "problem.py").read_text(), '16, "cols": 512', '8192, "cols": 8192')
    )
    evaluator = open_evaluator(tmp_path)
    plain = inspect(evaluator, FAST)
    assert plain.estimate_us == pytest.approx(LAUNCH_US + 4 * 8192**2 / 3015e3, rel=0.1)
    strided = inspect(evaluator, changed(FAST, "x_ptr + base + at", "x_ptr + tl.program_id(0) + at * cols"))
    assert strided.estimate_us > 2 * plain.estimate_us and "uncoalesced" in [each.id for each in strided.findings]
    spilled = inspect(evaluator, changed(FAST, "(cols))", "(cols), maxnreg=24)"))
    assert spilled.kernels[0].spill_bytes and spilled.estimate_us > 1.1 * plain.estimate_us


def test_one_table_shows_where_a_kernel_fits(open_evaluator, monkeypatch):
    monkeypatch.setattr("workbench.evaluation.evaluator.GPUS", {key: GPUS[key] for key in ("h100", "mi300x")})
    evaluator = open_evaluator("attention")
    evaluator.prepare(timed=False)
    source = changed((ATTENTION / "start.py").read_text(), "num_stages=2)", "num_stages=3)")
    headings, (h100, mi300x) = wording.fits_table(evaluator.fits(source))
    assert h100[:2] == ["h100", "yes"] and int(h100[headings.index("shared bytes")]) > 65536
    assert mi300x[:2] == ["mi300x", "no"] and "the GPU allows 65536" in mi300x[-1]


@pytest.mark.parametrize(("kilobytes", "limit"), [(64, "by registers:"), (160, "by both registers and shared memory:")])
def test_the_occupancy_finding_names_every_limit_that_binds(kilobytes, limit):
    kernel = KernelInfo(
        name="k", language="triton", registers=200, spill_bytes=0, shared_bytes=1024 * kilobytes, tensor_cores=False,
        warps=8, occupancy=0.125, occupancy_limit="registers", instructions={},
    )  # fmt: skip
    work = Workload(1320, 8, 1, 1e6, [Section(np.full(1320, 100), {"fma": 10}, load_bytes=64)])
    found = findings.diagnose(H100, Work(flops=0, bytes=1e6, matrix_bits=None), [InspectedLaunch(kernel, work)])
    assert limit in next(each.message for each in found if each.id == "occupancy")


def test_a_finding_that_is_worth_nothing_over_all_shapes_is_left_out():
    small, large = (Finding(id=str(share), message="", advice="", share=share) for share in (0.012, 0.3))
    assert [(each.id, each.share) for each in findings.rank([[small, large], []], [1, 2])] == [("0.3", 0.3 / 3)]


def test_programs_are_scheduled_in_launch_order():
    trips = np.tile(np.arange(1.0, 33.0), 12)
    work = Workload(len(trips), 4, 1, 0, [Section(trips, {"fma": 1000})])
    sorted_work = replace(work, sections=[Section(np.sort(trips)[::-1], {"fma": 1000})])
    assert estimate(H100, work).time_us > 1.1 * estimate(H100, sorted_work).time_us
    assert estimate(H100, work).even_us == pytest.approx(estimate(H100, sorted_work).even_us)


def test_a_return_from_code_out_of_line_is_not_a_loop():
    rows = [
        "S2R R0",
        "@P0 BRA `(.L_x_0)",
        ".L_x_1:",
        "FMUL R1",
        ".L_x_2:",
        "FADD R1",
        "@P1 BRA `(.L_x_2)",
        "EXIT",
        ".L_x_0:",
        "MOV R2",
        "BRA `(.L_x_1)",
    ]
    listing = "\n".join(row if row.endswith(":") else f"  /*00*/  {row} ;" for row in rows)
    straight, loops = split_loops(sass.parse(listing))
    assert [[each.name for each in loop] for loop in loops] == [["FADD", "BRA"]] and len(straight) == 6


def test_a_device_is_described_by_its_own_answers():
    answers = {
        "multi_processor_count": 304,
        "max_threads_per_multi_processor": 2048,
        "warp_size": 64,
        "total_memory": 192 * 2**30,
    }
    amd = describe(
        SimpleNamespace(name="AMD Instinct MI300X", gcnArchName="gfx942:sramecc+:xnack-", **answers), rocm=True
    )
    assert amd == GPUS["mi300x"]
    answers = {
        "multi_processor_count": 64,
        "max_threads_per_multi_processor": 1536,
        "warp_size": 32,
        "major": 8,
        "minor": 9,
    }
    memory = {"L2_cache_size": 2**25, "total_memory": 2**34, "memory_clock_rate": 10_000_000, "memory_bus_width": 256}
    shared = {"shared_memory_per_multiprocessor": 102400, "shared_memory_per_block_optin": 101376}
    unknown = describe(SimpleNamespace(name="NVIDIA New", **answers, **memory, **shared), rocm=False)
    assert (unknown.name, unknown.sms, unknown.bandwidth_gbps, unknown.arch) == ("NVIDIA New", 64, 640, 89)


def test_more_buffers_hide_a_fetch_and_so_does_another_program():
    loop = Section(np.full(1056, 64.0), {"matrix": 8, "barrier": 2}, matrix_flops=2e6, load_bytes=2**14)

    def time_us(resident, buffers):
        return estimate(H100, Workload(1056, 4, resident, 0, [replace(loop, prefetch_trips=buffers)])).time_us

    products_us = 1056 * 64 * 2e6 / 989e6
    assert time_us(1, 1) > 1.5 * time_us(1, 2) > 1.5 * time_us(1, 4) == pytest.approx(1.5 * time_us(1, 8), rel=0.05)
    assert time_us(1, 1) > 1.5 * time_us(4, 1) and min(time_us(4, 8), time_us(1, 8)) > products_us


def test_no_workload_is_estimated_faster_than_its_roofline():
    chance = np.random.default_rng(0)
    for gpu in [*GPUS.values()] * 20:
        programs, trips, warps, resident, buffers = map(int, chance.integers(1, [2000, 50, 9, 9, 5]))
        flops, dram_bytes, loaded = 10 ** chance.uniform([3, 3, 1], [8, 10, 5])
        loop = Section(np.full(programs, float(trips)), {"matrix": 4}, flops, load_bytes=loaded, prefetch_trips=buffers)
        floor_us = max(programs * trips * flops / gpu.half_tflops / 1e6, dram_bytes / gpu.bandwidth_gbps / 1e3)
        assert estimate(gpu, Workload(programs, warps, resident, dram_bytes, [loop])).time_us > floor_us


FIXED_ESTIMATES_US = {
    "4": {
        "workloads": [1550.99, 11.3652, 3150.52, 18.7139, 1309.26, 7.95774],
        "triton 3.8": [30.8848, 7.4186, 23.2115, 1922.7],
    }
}
"""By the cost model's version. If a change moves these, give the model a new VERSION, and record its figures here."""


def test_fixed_workloads_get_the_estimates_of_this_version_of_the_model():
    trips = np.arange(1, 513, dtype=float)
    product = Section(trips, {"fma": 300, "special": 64}, matrix_flops=4e6, load_bytes=32768, prefetch_trips=2)
    spilling = Section(np.full(512, 8.0), {"alu": 90}, spill_bytes=4096, shared_bytes=8192, store_bytes=8192)
    workloads = [Workload(512, 8, 1, 1e8, [product]), Workload(512, 4, 6, 3e7, [spilling], wasted_bytes=1e6)]
    found = [estimate(GPUS[key], each).time_us for key in ("h100", "a100", "mi300x") for each in workloads]
    assert found == pytest.approx(FIXED_ESTIMATES_US[cost_model.VERSION]["workloads"], rel=1e-4)


@pytest.mark.skipif(not triton.__version__.startswith("3.8"), reason="the estimates were fixed with Triton 3.8's code")
def test_fixed_kernels_get_the_estimates_of_this_version_of_the_model(open_evaluator, softmax):
    files = [SOFTMAX / "start.py", SOFTMAX / "fast.py", FIXTURES / "cuda" / "softmax.py"]
    found = [inspect(softmax, file.read_text()).estimate_us for file in files]
    found.append(inspect(open_evaluator("attention"), (ATTENTION / "start.py").read_text(), shape=1).estimate_us)
    assert found == pytest.approx(FIXED_ESTIMATES_US[cost_model.VERSION]["triton 3.8"], rel=1e-3)


def test_a_small_load_beside_tma_copies_does_not_pass_for_an_unrolled_loop(open_evaluator):
    plain = (ROOT / "kernels" / "matmul" / "variants" / "2_tma.py").read_text()
    scaled = changed(
        plain, "x_desc, w_desc, out_desc, m,", "x_desc, w_desc, out_desc, x_ptr, m,",
        "w_desc.load([col, start])), acc)", "w_desc.load([col, start])), acc) * tl.load(x_ptr + start)",
    )  # fmt: skip
    scaled = scaled[: scaled.index("def run")] + changed(scaled[scaled.index("def run") :], "x_ptr,", "x,")
    with open_evaluator("matmul") as evaluator:
        found = {each.id: each.message for each in inspect(evaluator, scaled, BLOCK_M=128, BLOCK_N=128).findings}
    assert int(re.search(r"(\d+) of the", found["vector_math"])[1]) >= 64  # A thread scales its 64 sums in each trip.


@pytest.mark.skipif(triton.__version__.startswith("3.6"), reason="its machine code does not name a line's callers")
def test_inlined_copies_of_one_loop_each_get_their_own_trips(open_evaluator):
    plain = (ROOT / "kernels" / "matmul" / "variants" / "2_tma.py").read_text()
    loop = plain[plain.index("    for start in range(0, k") : plain.index("    out_desc.store")]
    helper = (
        "@triton.jit\ndef _part(acc, x_desc, w_desc, row, col, low, high, STEP: tl.constexpr, ROUNDS: tl.constexpr):\n"
        + loop.replace("0, k, BLOCK_K", "low, high, STEP")
        + "        for _ in tl.static_range(ROUNDS):\n            acc = tl.exp2(acc)\n    return acc\n\n\n"
    )
    call = "    acc = _part(acc, x_desc, w_desc, row, col, {}, BLOCK_K, {})\n"

    def estimate_us(short_rounds, long_rounds):
        calls = call.format("0, m // 32", short_rounds) + call.format("m // 32, k", long_rounds)
        source = changed(plain, loop, calls, "@triton.jit\ndef _corner", helper + "@triton.jit\ndef _corner")
        return inspect(evaluator, source, BLOCK_N=128, num_stages=2).estimate_us

    evaluator = open_evaluator("matmul")
    assert estimate_us(1, 4) > 1.5 * estimate_us(4, 1)


def test_a_whole_call_is_never_under_its_roofline_and_lies_in_its_range():
    chance = np.random.default_rng(1)
    for gpu in [*GPUS.values()] * 10:
        flops, needed_bytes, counted_bytes = 10 ** chance.uniform(3, 11, 3)
        needed = Work(flops=flops, bytes=needed_bytes, matrix_bits=16)
        found = whole_call.estimate(gpu, [Workload(0, 0, 0, counted_bytes)], needed)
        assert roofline.place(gpu, needed, 1).floor_us < found.range_us[0] < found.time_us < found.range_us[1]


def test_what_does_not_fit_l2_goes_to_dram():
    def dram_us(row_bytes, stack_bytes=0):
        passes = [Traffic(line, "x", True, 2**30, line) for line in (1, 2)]
        section = Section(np.ones(1), {"fma": 1}, spill_bytes=2 * stack_bytes)
        work = Workload(2**30 // row_bytes, 4, 8, 0, [section]).moving(passes, lambda _: 2**30, stack_bytes)
        return estimate(H100, work).dram_us

    assert dram_us(2**22) == pytest.approx(2 * dram_us(2**13), rel=0.05)
    assert dram_us(2**13, stack_bytes=2**12) == dram_us(2**13) < dram_us(2**13, stack_bytes=2**18) / 10


def test_a_library_call_is_costed_by_its_shape():
    def tflops(kind, **shape):
        return 1e6 / estimate(H100, Workload(0, 0, 0, 0, library=LibraryCall(kind, 1e12, 16, **shape))).time_us

    assert 640 < tflops("product") < 680 and tflops("product", depth=64) < 400 and tflops("product", columns=32) < 340
    assert tflops("convolution", columns=64, channels=3) < tflops("convolution", columns=64, channels=64) / 4


def test_warp_specialised_kernels_win_and_their_machine_code_is_clean(open_evaluator):
    for problem, names in (
        ("attention", ("6_overlap", "gluon_4_persistent")),
        ("matmul", ("2_tma", "gluon_3_warp_specialised")),
    ):
        evaluator = open_evaluator(problem)
        plain, special = (
            inspect(evaluator, (ROOT / f"kernels/{problem}/variants/{name}.py").read_text()) for name in names
        )
        assert special.estimate_us < plain.estimate_us and not special.kernels[0].spill_bytes
        assert "serialised_wgmma" not in [each.id for each in special.findings]
