"""Asks a child process for TorchInductor's kernel as a starting point. There often is none, which is no error."""

from workbench.evaluation.context import ProblemContext
from workbench.evaluation.machine import Machine
from workbench.harness.child_process import Child, Failed, TimeLimit
from workbench.harness.requests import Become, WriteStart
from workbench.judge.cases import Cases
from workbench.problems.problem import Problem
from workbench.problems.time_limit import step_limit_s
from workbench.records import Shape
from workbench.text import one_line

MAX_EXTRA_OPERATORS = 50
"""A reference may call this many more operators at a large size, as a matmul does that has to copy its operands."""


class Inductor:
    """Holds the child process that runs TorchInductor. It takes seconds to warm up, so it serves every problem."""

    def __init__(self) -> None:
        self._child: Child | None = None

    def start_for(self, context: ProblemContext, timeout_s: float) -> tuple[str | None, str]:
        """Returns a candidate's source, which has not been judged, or else why there is none."""
        return self.write(context.machine, context.problem, context.cases, step_limit_s(timeout_s))

    def write(self, machine: Machine, problem: Problem, cases: Cases, limit_s: float) -> tuple[str | None, str]:
        time_limit = TimeLimit(limit_s)
        small, timed = (cases.outline(each).operators.total() for each in (cases.small[0].shape, problem.shapes[0]))
        if timed > 2 * small + MAX_EXTRA_OPERATORS and set(problem.shapes[0]) - set(problem.fixed):
            return None, "the reference loops in Python over an axis, and its code would suit only one size of that"
        request = WriteStart(
            problem_file=str(problem.file),
            shapes=shapes_to_compare(cases),
            dtype=str(problem.dtype),
            allow=list(problem.allow),
        )
        try:
            if not (self._child and self._child.alive):
                self._child = Child(machine.server, time_limit)
                self._child.ask(Become(kind="inductor", gpu=machine.target.gpu))
            self._child.time_limit = time_limit
            return self._child.ask(request)[0].source, ""
        except Failed as failed:
            if failed.failure.verdict == "timeout":
                return None, f"it had not finished after {time_limit.limit_s:g} s, which a higher --timeout would raise"
            return None, one_line(failed.failure.reason, 300).rstrip(".")

    def close(self) -> None:
        if self._child:
            self._child.close()


def shapes_to_compare(cases: Cases) -> list[Shape]:
    """Returns two shapes whose free axes all differ in size, the first near a timed one, and then the timed shapes."""
    problem = cases.problem
    listed = [*problem.shapes, *problem.check_shapes]
    timed = max(problem.shapes, key=lambda shape: min(shape[axis] for axis in shape))
    free = [axis for axis in timed if axis not in problem.fixed]
    near: Shape = {}
    for axis in free:
        unit = problem.multiple_of.get(axis, 1)
        near[axis] = max(timed[axis], 8 * unit) + unit
        while list(near.values()).count(near[axis]) > 1:
            near[axis] += 2 * unit
    other = {
        axis: (2 + place % 2) * size + (place + 1) * problem.multiple_of.get(axis, 1)
        for place, (axis, size) in enumerate(near.items())
    }
    legal = [cases.legal(timed | sizes) for sizes in (near, other)]
    shapes = [*filter(None, legal), *listed]
    # Inductor takes a size of 1 in the first shape for a constant, and sizes that are equal there for one.
    return sorted(shapes, key=lambda shape: (1 in shape.values(), -len(set(shape.values())))) if not free else shapes
