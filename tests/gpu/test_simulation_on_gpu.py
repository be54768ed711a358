"""The interpreter and the emulator against the device, on every shipped kernel that it can run."""

import pytest

from workbench import catalog
from workbench.evaluation.evaluator import Evaluator
from workbench.harness.requests import Call
from workbench.judge import compare
from workbench.languages import registry


@pytest.mark.parametrize("name", catalog.problems())
def test_the_cpu_computes_what_the_device_does(name):
    with Evaluator(name) as evaluator:
        context, apart = evaluator.context, {}
        case = max(context.cases.one_per_shape, key=lambda each: context.cases.outline(each.shape).elements)
        answer, request = context.oracle.answer(case), Call(mutates=context.oracle.mutates)
        for kernel in registry.kernels_of(catalog.problems()[name]):
            if not registry.runs_on(source := kernel.read_text(), evaluator.target.gpu):
                continue
            results = []
            with context.processes(source, evaluator.timeout_s) as processes:
                for kind in ("interpreter", "gpu"):
                    with processes.borrow(kind) as child:
                        results.append([each.cpu().clone() for each in child.ask(request, answer.inputs)[1]])
            for simulated, real, expected in zip(*results, answer.expected, strict=True):
                if (
                    real.is_floating_point()
                ):  # Sums differ in their order, so the two must agree as any right answers do.
                    error = compare.measure(simulated, real.double(), expected.slack, expected.least_scale)
                    apart[kernel.name] = max(apart.get(kernel.name, 0), error.rms / expected.budget.rms)
                else:
                    apart[kernel.name] = max(apart.get(kernel.name, 0), 2 * (simulated != real).any().item())
    assert apart and max(apart.values()) <= 1, apart
