"""Estimates what torch.compile would run for a problem, so that a user without a GPU has something to beat."""

import contextlib
import hashlib

from workbench import caches
from workbench.evaluation.inductor_start import Inductor
from workbench.evaluation.inspection_cache import InspectionCache
from workbench.evaluation.machine import Machine
from workbench.harness.child_process import Failed
from workbench.judge import statistics
from workbench.judge.cases import Cases, Outlines
from workbench.problems.overrides import Overrides
from workbench.problems.problem import Problem
from workbench.records import EstimatedTime
from workbench.runs import environment
from workbench.runs.writer import write_file

MOST_S = 60.0
"""The time limit for Inductor, and again for its kernels. The figure is an extra, so a run does not wait long."""


def of_a_problem(machine: Machine, cases: Cases, inductor: Inductor, files: dict[str, str]) -> EstimatedTime | None:
    """Returns the weighted geometric mean over the timed shapes, or None if Inductor has no code for the problem."""
    key = repr((files, machine.target.gpu, environment.versions()))
    path = caches.root() / "estimates" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"
    with contextlib.suppress(OSError, ValueError):
        return EstimatedTime.model_validate_json(path.read_bytes())
    problem = Overrides(allow=["torch"]).apply(cases.problem)
    source, _ = inductor.write(machine, problem, cases, MOST_S)
    found = of_a_start(machine, problem, source, MOST_S) if source else None
    if found:
        with contextlib.suppress(OSError):
            path.parent.mkdir(exist_ok=True)
            write_file(path, found.model_dump_json())
    return found


def of_a_start(machine: Machine, problem: Problem, source: str, timeout_s: float) -> EstimatedTime | None:
    try:
        with machine.processes(problem, source, timeout_s, None) as processes:
            inspections = InspectionCache(processes, Outlines(problem))
            each = [inspections.inspect(shape, {}).if_split for shape in problem.shapes]
    except Failed:
        return None
    low, middle, high = (
        statistics.overall(figures, problem.weights)
        for figures in zip(*((one.range_us[0], one.time_us, one.range_us[1]) for one in each), strict=True)
    )
    return EstimatedTime(time_us=middle, range_us=(low, high))
