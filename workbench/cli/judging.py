"""The `inspect`, `check` and `bench` commands."""

import ast
import re
from pathlib import Path
from typing import Annotated, Any

import typer

from workbench.cli import options
from workbench.errors import UserError

File = Annotated[Path, typer.Argument(help="A Python file that defines `run`, or a solution in its task's own form.")]


def exit_status(verdict: str) -> int:
    return {"pass": 0, "error": 2, "unverified": 3}.get(verdict, 1)


def inspect(
    problem: options.Problem,
    file: File,
    ir: Annotated[
        str | None,
        typer.Option(
            metavar="STAGE",
            help="Print ttgir, ptx or sass, with your lines beside it.",
            autocompletion=lambda: ["ttgir", "ptx", "sass"],
        ),
    ] = None,
    hot: Annotated[bool, typer.Option("--hot", help="Cut that code to the hot loop.")] = False,
    config: Annotated[str | None, typer.Option(metavar="KEY=VALUE,...", help="Instead of the defaults.")] = None,
    shape: options.Shapes = None,
    dtype: options.Dtype = None,
    allow: options.Allow = None,
    gpu: options.Gpu = None,
    timeout: options.Timeout = None,
    as_json: options.Json = False,
) -> None:
    """Compile one candidate, and show its costliest lines. It is not judged."""
    from workbench.cli.screen import Screen
    from workbench.evaluation import evaluate

    given = _given(shape, ir=ir, hot_only=hot, dtype=dtype, allow=allow, gpu=gpu, timeout_s=timeout)
    given |= {"config": _parse_config(config)} if config else {}
    with Screen(as_json) as screen:
        compiled = evaluate.inspect(problem, file, progress=screen.progress, **given)
    if as_json:
        screen.print_json(compiled.model_dump(mode="json", exclude=None if ir else {"ir"}))
    else:
        screen.compilation(compiled)
    raise typer.Exit(exit_status(compiled.verdict or "pass"))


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


def _parse_config(text: str) -> dict[str, Any]:
    """Reads a config as the tables print it, or with commas."""
    pairs = [each.partition("=") for each in re.split(r"[,\s]+", text.strip(", "))]
    if not all(key.isidentifier() and value for key, _, value in pairs):
        raise UserError(f"Cannot read the config {text!r}. Give it as in --config BLOCK=128,num_warps=8.")
    is_literal = re.compile(r"-?(0|[1-9]\d{0,17})(\.\d+)?|True|False|None").fullmatch
    return {key: ast.literal_eval(value) if is_literal(value) else value for key, _, value in pairs}


def _given(shapes: list[str] | None, **settings: Any) -> dict[str, Any]:
    from workbench.problems.overrides import parse_shape

    settings["shapes"] = shapes and [parse_shape(each) for each in shapes]
    return {name: value for name, value in settings.items() if value is not None}


def _evaluate(problem: str, file: Path, shapes: list[str] | None, as_json: bool, **settings: Any) -> None:
    from workbench.cli.screen import Screen
    from workbench.evaluation.evaluate import evaluate

    given = _given(shapes, **settings)
    with Screen(as_json) as screen:
        evaluation = evaluate(problem, file, announce=screen.say, progress=screen.progress, **given)
    if as_json:
        screen.print_json(evaluation.model_dump(mode="json"))
    else:
        screen.evaluation(evaluation)
    raise typer.Exit(exit_status(evaluation.verdict))
