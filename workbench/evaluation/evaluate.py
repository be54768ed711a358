"""`workbench.evaluate`: one candidate, in a session of its own."""

from pathlib import Path
from typing import TYPE_CHECKING

from workbench.errors import DeviceError
from workbench.evaluation.session import DEFAULT_TIMEOUT_S, Session
from workbench.problems.overrides import Overrides
from workbench.records import Evaluation, Progress, Shape, quiet
from workbench.text import read_source

if TYPE_CHECKING:
    import torch

    from workbench.problems.problem import Problem


def evaluate(
    problem: "Problem | str | Path",
    candidate: str | Path,
    *,
    timed: bool = True,
    shapes: list[Shape] | None = None,
    dtype: "torch.dtype | str | None" = None,
    gpu: str | None = None,
    seed: int = 0,
    timeout_s: float = DEFAULT_TIMEOUT_S,
    announce: Progress = quiet,
    progress: Progress = quiet,
) -> Evaluation:
    """Compiles and judges the file `candidate`; with `timed`, also searches its SPACE, times and profiles it.

    `shapes` and `dtype` take the place of the problem's.
    The GPU `all` judges it for the usual target, and adds where else it compiles and fits.
    A failed candidate gives an Evaluation with its verdict. Bad arguments raise UserError.
    """
    source, overrides = read_source(Path(candidate)), Overrides.given(shapes, dtype)
    with Session(
        problem, gpu=None if gpu == "all" else gpu, seed=seed, timeout_s=timeout_s, overrides=overrides
    ) as session:
        from workbench.evaluation.pipeline import evaluate_source  # See Session for why PyTorch is imported late.
        from workbench.evaluation.portability import survey

        announce(session.target.announcement)
        try:
            evaluation = evaluate_source(session, source, timed=timed, progress=progress)
        except DeviceError as error:
            return Evaluation(
                verdict="error", reason=str(error), evidence=session.target.evidence, gpu=session.target.gpu.name
            )
        reason = evaluation.reason.replace("\nkernel.py, line ", f"\n{Path(candidate).name}, line ")
        evaluation = evaluation.model_copy(update={"reason": reason})
        if gpu == "all" and evaluation.verdict != "error":
            return evaluation.model_copy(update={"gpus": survey(session, source, progress)})
        return evaluation
