"""`workbench.evaluate`: judges one candidate, outside any run."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from workbench.errors import DeviceError, ProblemError
from workbench.evaluation.evaluator import DEFAULT_SEARCH_BUDGET, DEFAULT_TIMEOUT_S, Evaluator
from workbench.evaluation.jobs import EvalSpec
from workbench.evaluation.local_executor import LocalExecutor
from workbench.problems.locate import locate, read_candidate
from workbench.problems.overrides import Overrides
from workbench.records import Evaluation, Progress, Shape, quiet
from workbench.text import publishable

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
    allow: Sequence[str] = (),
    gpu: str | None = None,
    seed: int = 0,
    timeout_s: float = DEFAULT_TIMEOUT_S,
    announce: Progress = quiet,
    progress: Progress = quiet,
) -> Evaluation:
    """Compiles and judges one candidate. A failed one gives an Evaluation with its verdict.

    Args:
        problem: A Problem, the name of a shipped one, or the path of a problem's file or folder.
        candidate: The path of a file that defines `run`, or a solution in its task's own form.
        timed: Whether to go on and search its configs, time it and profile it.
        shapes: Shapes to time in place of the problem's.
        dtype: A dtype in place of the problem's.
        allow: What the candidate may do beside what the problem allows: `library`, `torch` or `overwrite`.
        gpu: The target GPU. `all` judges for the usual one, and adds where else the candidate compiles and fits.
        seed: Seeds the judge's cases and the search.
        timeout_s: The most that the candidate's evaluation may take.
        announce: Is called with each line of news.
        progress: Is called with the current step.

    Raises:
        UserError: An argument is bad.
    """
    source, overrides = read_candidate(Path(candidate)), Overrides.given(shapes, dtype, allow)
    given, key = locate(problem) if isinstance(problem, str | Path) else problem, None if gpu == "all" else gpu
    settings: dict = {"seed": seed, "timeout_s": timeout_s, "search_budget": DEFAULT_SEARCH_BUDGET}
    with LocalExecutor.opened(key) as executor, ExitStack() as opened:
        announce(executor.info.target.announcement)
        try:
            if isinstance(given, Path):
                progress("loading the problem")
                evaluator = executor.evaluator(EvalSpec.of(given, overrides, **settings))[0]
            else:
                made = Evaluator(given, gpu=key, server=executor.server, overrides=overrides, **settings)
                evaluator = opened.enter_context(made)
            evaluation = (evaluator.bench if timed else evaluator.check)(source, progress)
        except ProblemError as error:
            return executor.info.target.error(publishable(str(error)))
        except DeviceError as error:
            return executor.info.target.error(str(error))
        reason = evaluation.reason.replace("\nkernel.py, line ", f"\n{Path(candidate).name}, line ")
        fits = evaluator.fits(source, progress) if gpu == "all" and evaluation.verdict != "error" else []
        return evaluation.model_copy(update={"reason": reason, "gpus": fits})
