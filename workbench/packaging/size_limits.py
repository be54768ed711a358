"""Finds how each tensor that a kernel is given grows with the axes, outputs and scratch tensors included.

An export admits no call in which one reaches 2^31 elements, unless the judge followed its addresses at such a size.
"""

import contextlib
import math
from collections.abc import Callable
from typing import Any

from workbench.errors import ProblemError, UserError
from workbench.harness.candidate_processes import CandidateProcesses
from workbench.harness.child_process import Failed, TimeLimit
from workbench.harness.fork_server import ForkServer
from workbench.harness.requests import Become, Compile, Load
from workbench.judge.cases import Cases
from workbench.packaging.runtime.coverage import INT32_ELEMENTS
from workbench.packaging.winner import Winner
from workbench.records import Shape
from workbench.runs import best_file
from workbench.text import one_line

TIMEOUT_S = 300
LONG_AXIS = 4096
"""An axis is grown to at least this size, which is past the padding of any tile."""
Tensors = list[tuple[str, int]]


def limits_of(winner: Winner, cases: Cases, server: ForkServer) -> list[dict[str, Any]]:
    """Returns the limits that coverage.py applies. Each bounds a tensor's elements by `factor` times powers of axes."""
    problem = cases.problem
    if all(axis in problem.fixed for axis in problem.shapes[0]):
        return []
    source = best_file.without_table(winner.source)  # Other sizes than the timed ones get the default config.
    become = Become(kind="inspector", gpu=winner.run.info.gpu, front_end_only=True)
    with (
        CandidateProcesses(server, become, Load.of(source, problem), TimeLimit(TIMEOUT_S)) as processes,
    ):

        def tensors(shape: Shape) -> Tensors:
            with processes.borrow("inspector") as child:
                return child.ask(Compile(config={}), cases.outline(shape).inputs)[0].tensors

        base = max(problem.shapes, key=lambda shape: cases.outline(shape).elements)
        try:
            at_base = tensors(base)
        except Failed as failed:
            raise UserError(f"The kernel no longer runs here: {one_line(failed.failure.reason, 300)}") from None
        growth = {axis: _growth(cases, base, axis, at_base, tensors) for axis in base if axis not in problem.fixed}
    found: dict[str, dict[str, Any]] = {}
    for place, (name, elements) in enumerate(at_base):
        powers = {axis: each[place] for axis, each in growth.items() if each[place][0]}
        factor = elements / math.prod(base[axis] ** power for axis, (power, _) in powers.items())
        if powers and elements < INT32_ELEMENTS and factor > found.get(repr(powers), {"factor": 0})["factor"]:
            found[repr(powers)] = {"tensor": name, "factor": factor, "powers": powers}
    return [each for each in found.values() if not any(_implies(other, each) for other in found.values())]


def _implies(limit: dict[str, Any], other: dict[str, Any]) -> bool:
    has_more_axes = limit["powers"].items() > other["powers"].items()
    return has_more_axes and limit["factor"] >= other["factor"]


def _growth(
    cases: Cases, base: Shape, axis: str, at_base: Tensors, tensors: Callable[[Shape], Tensors]
) -> list[tuple[int, int]]:
    """Returns for each tensor the power of the axis that it grows by, and the size below which it may not shrink."""
    for size in (max(8 * base[axis], LONG_AXIS), 2 * base[axis]):
        if (shape := cases.legal(base | {axis: size})) is None or shape[axis] <= base[axis]:
            continue
        with contextlib.suppress(Failed, ProblemError):
            grown = tensors(shape)
            if [name for name, _ in grown] == [name for name, _ in at_base]:
                ratios = [
                    max(after, 1) / max(before, 1) for (_, after), (_, before) in zip(grown, at_base, strict=True)
                ]
                powers = [math.log(ratio, shape[axis] / base[axis]) for ratio in ratios]
                # A padded tensor grows by less than a whole power, and would shrink by less too.
                return [
                    (max(0, math.ceil(each - 0.01)), base[axis] if abs(each - round(each)) > 0.01 else 1)
                    for each in powers
                ]
    return [(1, base[axis])] * len(at_base)  # The kernel takes another path there, so any tensor may grow.


def in_words(limit: dict[str, Any]) -> str:
    """Returns a limit such as `m * n < 268,435,456`."""
    terms = [
        (axis if least == 1 else f"max({axis}, {least})") + f"^{power}" * (power > 1)
        for axis, (power, least) in limit["powers"].items()
    ]
    return f"{' * '.join(terms)} < {int(INT32_ELEMENTS / limit['factor']):,}"
