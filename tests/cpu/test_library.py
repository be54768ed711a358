"""A light pass over kernels/. benchmarks/library.py judges every kernel in full, and tunes every problem."""

import ast

import pytest
from support import ROOT

from workbench.diagnostics import targets
from workbench.evaluation.evaluator import Evaluator
from workbench.evaluation.inspection_cache import InspectionCache
from workbench.hardware import roofline
from workbench.hardware.gpus import GPUS
from workbench.judge import compare
from workbench.judge.case_runner import CaseRunner
from workbench.languages import registry
from workbench.problems import locate
from workbench.problems.load import load_file
from workbench.records import ShapeResult, Timing, Work

NAMES = sorted(path.parent.name for path in ROOT.glob("kernels/*/problem.py"))


@pytest.fixture(scope="module", params=NAMES)
def evaluator(request, softmax):
    evaluator = Evaluator(request.param, server=softmax.server)
    evaluator.prepare(timed=False)
    return evaluator


def test_every_kernel_is_right_on_a_ragged_shape(evaluator):
    assert evaluator.context.warnings == []
    case = max(
        evaluator.context.cases.one_per_shape, key=lambda case: sum(size for size in case.shape.values() if size % 64)
    )
    outcomes = {}
    for kernel in [
        registry.start_of(evaluator.context.problem.file),
        *registry.variants_of(evaluator.context.problem.file, "triton"),
    ]:
        with evaluator.context.processes(kernel.read_text(), evaluator.timeout_s) as processes:
            (outcomes[kernel.name],) = CaseRunner(processes, evaluator.context.oracle, "interpreter", {}).run([case])
    assert {name: each.failure for name, each in outcomes.items() if each.failure} == {}


def test_the_last_variant_compiles_as_it_was_meant_to(evaluator):
    shape, file = evaluator.context.problem.shapes[0], evaluator.context.problem.file
    with evaluator.context.processes(
        [registry.start_of(file), *registry.variants_of(file, "triton")][-1].read_text(), evaluator.timeout_s
    ) as processes:
        inspected = InspectionCache(processes, evaluator.context.cases).inspect(shape, {})
    work = evaluator.context.cases.outline(shape).work
    assert [kernel.name for kernel in inspected.kernels if kernel.spill_bytes] == []
    multiplies = bool(work.matrix_bits) and not evaluator.context.problem.allow
    assert any(kernel.tensor_cores for kernel in inspected.kernels) == multiplies
    assert roofline.place(evaluator.target.gpu, work, inspected.estimate_us).share < 1


@pytest.mark.parametrize("name", NAMES)
def test_each_variant_builds_on_one_that_exists(name):
    variants = registry.variants_of(locate.locate(name))
    for variant in variants:
        tree = ast.parse(variant.read_text())
        settings = {ast.unparse(node.targets[0]): node.value for node in tree.body if isinstance(node, ast.Assign)}
        assert ast.get_docstring(tree) and ast.literal_eval(settings["ADDRESSES"])
        if "BUILDS_ON" in settings:
            assert variant.with_name(ast.literal_eval(settings["BUILDS_ON"])) in variants[: variants.index(variant)]


@pytest.mark.parametrize(
    ("name", "baselines"),
    [("matmul", ["cublas", "cublaslt"]), ("matmul_fp8", ["scaled_mm"]), ("rmsnorm", ["fused"])],
)
def test_baselines_that_need_no_gpu_agree_with_the_reference(name, baselines, open_evaluator):
    evaluator = open_evaluator(name)
    evaluator.prepare(timed=False)
    answer = evaluator.context.oracle.answer(evaluator.context.cases.small[0])
    for baseline in baselines:
        try:
            result = evaluator.context.problem.baselines[baseline](*answer.inputs)
        except RuntimeError as error:
            if "only supports per-tensor scaling for CPU" not in str(error):
                raise
            pytest.skip("this PyTorch scales by rows only on a GPU")
        assert compare.excess(result, answer.expected[0]) <= 1


def measured(time_us, work, copy_gbps=None, **baselines):
    place = roofline.place(GPUS["h100"], work, time_us).model_copy(update={"measured_ceiling": copy_gbps})
    timings = {name: Timing(time_us=us, interval_us=(us, us), samples_us=[]) for name, us in baselines.items()}
    times = {"time_us": time_us, "estimate_us": 1.0, "roofline": place, "baselines": timings}
    result = ShapeResult(shape={}, sizes=[], config={}, evidence="measured", **times)
    return [tuple(row.values()) for row in targets.judge(result)]


def test_a_target_is_met_or_missed_by_the_measurement():
    product, copy = Work(flops=1e11, bytes=1e6, matrix_bits=16), Work(flops=0, bytes=2.7e8, matrix_bits=None)
    assert measured(200, product, eager=1, sdpa_cudnn=199.99, cublas=192) == [
        ("100% of sdpa_cudnn", "99.9%", "MISSED"),
        ("95% of cublas", "96.0%", "met"),
    ]
    assert measured(100, copy, 2700 / 0.9375) == [("90% of copy bandwidth", "93.7%", "met")]
    assert measured(120, copy, 3000) == [("90% of copy bandwidth", "75.0%", "MISSED")]
    assert measured(100, copy) == [("90% of copy bandwidth", "not measured")]


def test_each_target_names_a_baseline_that_is_shipped():
    shipped = {baseline for name in NAMES for baseline in load_file(locate.locate(name)).baselines}
    assert set(targets.OF_A_BASELINE) - shipped == {"torch.compile"}
