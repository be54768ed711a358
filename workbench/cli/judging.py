"""The `check` and `bench` commands."""

from pathlib import Path
from typing import Annotated, Any

import typer

from workbench.cli import options

File = Annotated[Path, typer.Argument(help="A Python file that defines `run`, or a solution in its task's own form.")]


def exit_status(verdict: str) -> int:
    return {"pass": 0, "error": 2, "unverified": 3}.get(verdict, 1)


def check(
    problem: options.Problem,
    file: File,
    shape: options.Shapes = None,
    dtype: options.Dtype = None,
    allow: options.Allow = None,
    gpu: options.Gpu = None,
    seed: options.Seed = None,
    timeout: options.Timeout = None,
    as_json: options.Json = False,
) -> None:
    """Compile and judge one candidate."""
    _evaluate(
        problem, file, shape, as_json, timed=False, dtype=dtype, allow=allow, gpu=gpu, seed=seed, timeout_s=timeout
    )


def bench(
    problem: options.Problem,
    file: File,
    shape: options.Shapes = None,
    dtype: options.Dtype = None,
    allow: options.Allow = None,
    gpu: options.Gpu = None,
    seed: options.Seed = None,
    timeout: options.Timeout = None,
    as_json: options.Json = False,
) -> None:
    """Judge one candidate, then search, time and profile it."""
    _evaluate(
        problem, file, shape, as_json, timed=True, dtype=dtype, allow=allow, gpu=gpu, seed=seed, timeout_s=timeout
    )


def _evaluate(problem: str, file: Path, shapes: list[str] | None, as_json: bool, **settings: Any) -> None:
    from workbench.cli.screen import Screen
    from workbench.evaluation.evaluate import evaluate
    from workbench.problems.overrides import parse_shape

    settings["shapes"] = shapes and [parse_shape(each) for each in shapes]
    given = {name: value for name, value in settings.items() if value is not None}
    with Screen(as_json) as screen:
        evaluation = evaluate(problem, file, announce=screen.say, progress=screen.progress, **given)
    if as_json:
        screen.print_json(evaluation.model_dump(mode="json"))
    else:
        screen.evaluation(evaluation)
    raise typer.Exit(exit_status(evaluation.verdict))
