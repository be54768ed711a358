"""Asks a worker for TorchInductor's kernel. There often is none, and that is no error."""

from workbench.evaluation.session import Session
from workbench.records import Shape
from workbench.text import one_line
from workbench.workers.replies import Done, Written
from workbench.workers.worker import Clock, Failed, Worker


def inductor_start(session: Session) -> tuple[str | None, str]:
    """A candidate's source, which has not been judged, or else why there is none."""
    problem = session.problem
    become = {
        "do": "become",
        "kind": "inductor",
        "gpu": session.target.gpu.model_dump(),
        "problem_file": str(problem.file),
    }
    write = {"do": "write", "shapes": shapes_to_compare(session), "dtype": str(problem.dtype).removeprefix("torch.")}
    try:
        with Worker(session.server, Clock(session.timeout_s)) as worker:
            worker.ask(Done, become)
            return worker.ask(Written, write)[0].source, ""
    except Failed as failed:
        return None, one_line(failed.failure.reason, 300).rstrip(".")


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
