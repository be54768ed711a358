"""`inspect`: compiles a candidate at the timed shapes and explains its code, without judging it."""

import itertools
from collections.abc import Sequence

from workbench.evaluation import explanation
from workbench.evaluation.inspection_cache import InspectionCache
from workbench.evaluation.timer import Timer
from workbench.hardware import roofline
from workbench.harness.candidate_processes import CandidateProcesses
from workbench.harness.child_process import Failed
from workbench.judge import statistics
from workbench.judge.cases import Outlines
from workbench.records import Compilation, Config, Ir
from workbench.text import format_shape, shape_names


def compile_and_explain(
    processes: CandidateProcesses,
    outlines: Outlines,
    configs: Sequence[Config],
    ir: Ir | None,
    *,
    hot_only: bool,
    timer: Timer | None,
) -> Compilation:
    """With a `timer` that has a GPU, the lines come from ncu's samples at the shape that weighs most."""
    problem, gpu, inspections = outlines.problem, processes.become.gpu, InspectionCache(processes, outlines)
    launches = list(zip(problem.shapes, itertools.cycle(configs or [{}]), strict=False))
    works = [outlines.outline(shape).work for shape in problem.shapes]  # Only the main thread may make outlines.
    try:
        with processes.side_by_side() as start:
            tasks = [start(inspections.first_that_fits, *each, ir or "sass") for each in launches]
            inspected = [task.result() for task in tasks]
    except Failed as failed:
        return Compilation(gpu=gpu.name, verdict=failed.failure.verdict, reason=failed.failure.reason)
    faults = [
        f"At {format_shape(shape)} it would fail: {each.fault}"
        for shape, each in zip(problem.shapes, inspected, strict=True)
        if each.fault
    ]
    warnings = faults[:1] or [explanation.GUESSED] * any(each.guessed for each in inspected)
    times_us = [each.estimate_us for each in inspected]
    shares = [roofline.place(gpu, work, time_us).share for work, time_us in zip(works, times_us, strict=True)]
    share = 0.0 if faults or not all(shares) else statistics.overall(shares, problem.weights)
    fields = explanation.of_the_cost_model(inspected, [config for _, config in launches], problem, share)
    shape, config = max(zip(launches, problem.weights, strict=True), key=lambda pair: pair[1])[0]
    if timer and not faults and (profile := timer.profile(inspections, shape, config, warnings)) and profile.lines:
        fields["lines"] = profile.lines
    text = explanation.listing_of(inspected, hot_only=hot_only) if ir else None
    if text == "":
        warnings.append(f"Its kernels have no {ir} for this GPU. Ask for sass.")
    estimate_us = None if faults else statistics.overall(times_us, problem.weights)
    fields["estimates_us"] = {} if faults else dict(zip(shape_names(list(problem.shapes)), times_us, strict=True))
    return Compilation(gpu=gpu.name, estimate_us=estimate_us, ir=text, warnings=warnings, **fields)
