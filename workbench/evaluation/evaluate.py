"""`workbench.evaluate` and `workbench.inspect`, which take one candidate, outside any run."""

import re
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from workbench.errors import DeviceError, ProblemError, UserError
from workbench.evaluation.evaluator import DEFAULT_SEARCH_BUDGET, DEFAULT_TIMEOUT_S, Evaluator
from workbench.evaluation.jobs import EvalSpec
from workbench.evaluation.local_executor import LocalExecutor
from workbench.problems.locate import locate, read_candidate
from workbench.problems.overrides import Overrides
from workbench.records import Compilation, Config, Evaluation, Ir, Progress, Shape, quiet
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
    source = read_candidate(Path(candidate))
    overrides, key = Overrides.given(shapes, dtype, allow), None if gpu == "all" else gpu
    given = locate(problem) if isinstance(problem, str | Path) else problem
    with LocalExecutor.opened(key) as executor, ExitStack() as opened:
        announce(executor.info.target.announcement)
        try:
            evaluator = opened.enter_context(_evaluator(executor, given, key, overrides, seed, timeout_s, progress))
            evaluation = (evaluator.bench if timed else evaluator.check)(source, progress)
        except ProblemError as error:
            return executor.info.target.error(publishable(str(error)))
        except DeviceError as error:
            return executor.info.target.error(str(error))
        fits = evaluator.fits(source, progress) if gpu == "all" and evaluation.verdict != "error" else []
        return evaluation.model_copy(update={"reason": naming(candidate, evaluation.reason), "gpus": fits})


def inspect(
    problem: "Problem | str | Path",
    candidate: str | Path,
    *,
    ir: Ir | None = None,
    hot_only: bool = False,
    config: Config | None = None,
    shapes: list[Shape] | None = None,
    dtype: "torch.dtype | str | None" = None,
    allow: Sequence[str] = (),
    gpu: str | None = None,
    timeout_s: float = DEFAULT_TIMEOUT_S,
    progress: Progress = quiet,
) -> Compilation:
    """Compiles one candidate with its default config, and gives its costliest lines. It is not judged.

    Args:
        problem: A Problem, the name of a shipped one, or the path of a problem's file or folder.
        candidate: The path of a file that defines `run`, or a solution in its task's own form.
        ir: Also gives the code at this stage, `ttgir`, `ptx` or `sass`, with the candidate's lines beside it.
        hot_only: Whether to cut that code to the hot loop.
        config: Values for the keywords of `run`, in place of their defaults.
        shapes: Shapes to compile for in place of the problem's.
        dtype: A dtype in place of the problem's.
        allow: What the candidate may do beside what the problem allows: `library`, `torch` or `overwrite`.
        gpu: The target GPU.
        timeout_s: The most that compiling may take.
        progress: Is called with the current step.

    Raises:
        UserError: An argument or the problem is bad.
    """
    if ir not in (None, *get_args(Ir)):
        raise UserError(f"There is no stage {ir!r}. Use {', '.join(get_args(Ir))}.")
    source, overrides = read_candidate(Path(candidate)), Overrides.given(shapes, dtype, allow)
    given = locate(problem) if isinstance(problem, str | Path) else problem
    with (
        LocalExecutor.opened(gpu) as executor,
        _evaluator(executor, given, gpu, overrides, 0, timeout_s, progress) as evaluator,
    ):
        compiled = evaluator.inspect(source, progress, ir=ir, hot_only=hot_only, configs=[config] if config else [])
    return compiled.model_copy(update={"reason": naming(candidate, compiled.reason)})


def _evaluator(
    executor: LocalExecutor,
    problem: "Problem | Path",
    gpu: str | None,
    overrides: Overrides,
    seed: int,
    timeout_s: float,
    progress: Progress,
) -> AbstractContextManager[Evaluator]:
    """Returns the executor's warm Evaluator for a problem's file, or a new one for a Problem."""
    settings: dict = {"seed": seed, "timeout_s": timeout_s, "search_budget": DEFAULT_SEARCH_BUDGET}
    if not isinstance(problem, Path):
        return Evaluator(problem, gpu=gpu, server=executor.server, overrides=overrides, **settings)
    progress("loading the problem")
    return nullcontext(executor.evaluator(EvalSpec.of(problem, overrides, **settings))[0])


def naming(candidate: str | Path, reason: str) -> str:
    """Puts the file's own name in the place of the one under which it was judged."""
    return re.sub(r"(?<![\w./])kernel\.py(?=, line \d|:\d)", lambda _: Path(candidate).name, reason)
