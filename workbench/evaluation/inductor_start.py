"""Asks a worker for TorchInductor's kernel. There often is none, and that is no error."""

from workbench.evaluation.session import Session
from workbench.harness.child_process import Child, Failed, TimeLimit
from workbench.harness.replies import Done, Written
from workbench.records import Shape
from workbench.text import one_line


class Inductor:
    """Its worker takes seconds to warm up, so it serves every session of one fork server until it is closed."""

    def __init__(self) -> None:
        self._worker: Child | None = None

    def start_for(self, session: Session) -> tuple[str | None, str]:
        """A candidate's source, which has not been judged, or else why there is none."""
        problem, time_limit = session.problem, TimeLimit(session.timeout_s)
        request = {"problem_file": str(problem.file), "shapes": shapes_to_compare(session), "dtype": str(problem.dtype)}
        try:
            if not (self._worker and self._worker.alive):
                self._worker = Child(session.server, time_limit)
                self._worker.ask(Done, {"do": "become", "kind": "inductor", "gpu": session.target.gpu.model_dump()})
            self._worker.time_limit = time_limit
            return self._worker.ask(Written, {"do": "write", **request})[0].source, ""
        except Failed as failed:
            return None, one_line(failed.failure.reason, 300).rstrip(".")

    def close(self) -> None:
        if self._worker:
            self._worker.close()


def shapes_to_compare(session: Session) -> list[Shape]:
    """Two shapes in which every free axis has a size of its own, the first near a timed one; then the timed ones."""
    problem = session.problem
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
    legal = [session.cases.legal(timed | sizes) for sizes in (near, other)]
    return [*filter(None, legal), *problem.shapes]
