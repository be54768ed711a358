"""The `new` and `tune` commands."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer
from typer import Option

from workbench.cli import completion, config, options, suite
from workbench.errors import UserError

if TYPE_CHECKING:
    from workbench.cli.screen import Screen
    from workbench.runs.reader import Run


def new(
    name: Annotated[str, typer.Argument(help="The folder to make, or a file that ends in .py.")],
    as_json: options.Json = False,
) -> None:
    """Write a short, working problem to edit."""
    from workbench.cli.screen import Screen
    from workbench.problems.template import write_new

    file, screen = write_new(name), Screen(as_json)
    screen.verbatim(f"Wrote {file}. Put your operator in `reference`, and its arguments in `inputs`.")
    screen.verbatim(f"Next:    workbench tune {shlex.quote(name)}")
    if as_json:
        screen.print_json({"file": str(file)})


def tune(
    context: typer.Context,
    problem: Annotated[
        str | None,
        typer.Argument(help=f"{options.PROBLEM_HELP} Or a folder of them.", autocompletion=completion.problems),
    ] = None,
    agent: options.Agent = None,
    language: options.Language = None,
    base_url: options.BaseUrl = None,
    start: options.Start = None,
    hint: options.Hint = None,
    effort: options.Effort = None,
    rounds: options.Rounds = None,
    turns: options.Turns = None,
    max_cost: options.MaxCost = None,
    max_minutes: options.MaxMinutes = None,
    jobs: options.Jobs = None,
    ray: options.Ray = None,
    resume: Annotated[
        str | None, Option(metavar="RUN", help="Go on with this run, or with `latest`.", autocompletion=completion.runs)
    ] = None,
    out: options.Out = Path("results"),
    shape: options.Shapes = None,
    dtype: options.Dtype = None,
    allow: options.Allow = None,
    gpu: options.Gpu = None,
    seed: options.Seed = None,
    timeout: options.Timeout = None,
    agent_timeout: options.AgentTimeout = None,
    as_json: options.Json = False,
) -> None:
    """Have an agent make a kernel faster, round by round."""
    from workbench.cli.screen import Screen
    from workbench.problems.locate import problems_in
    from workbench.runs import wording
    from workbench.tuning import api

    settings = config.settings_of(context)
    files = problems_in(problem) if problem else []
    for name in config.overruled(context, resuming=bool(resume and not files)):
        settings.pop(name, None)
    if files:
        if start or resume not in (None, "latest"):
            raise UserError(
                "A folder takes neither --start nor a run to resume. To go on, give the same command again."
            )
        raise typer.Exit(suite.tune_all(files, out, settings, ray, as_json))
    with Screen(as_json) as screen:
        run = api.tune(
            problem,
            start=start,
            out=out,
            resume=resume,
            ray=ray,
            announce=screen.say,
            progress=screen.progress,
            on_round=screen.on_round,
            **settings,
        )
    if screen.is_live:
        screen.table(wording.rounds_table(run))
    finish(screen, run, ray)


def finish(screen: "Screen", run: "Run", ray: str | None = None) -> NoReturn:
    """Prints how a run ended and what to do next, and exits with its status."""
    screen.conclusion(run)
    reason, folder = run.stopped.reason if run.stopped else None, shlex.quote(str(run.folder))
    resuming = f"workbench tune --resume {folder}" + (f" --ray {shlex.quote(ray)}" if ray else "")
    screen.say()
    if run.best:
        screen.verbatim(f"Kernel:  {run.folder / 'best.py'}")
    screen.verbatim(f"Log:     {run.folder / 'README.md'}")
    if run.best and run.best.number and run.result and run.result.verdict == "pass":
        screen.verbatim(f"Ship:    workbench export {folder} --out {shlex.quote(f'dist/{run.info.problem}')}")
    if reason in ("interrupted", "agent_error"):
        screen.verbatim(f"Next:    {resuming}")
    elif run.best and run.best is not run.first_passing:
        screen.verbatim(f"Next:    workbench diff {folder}")
    elif (run.best or run.starts_from_pytorch) and not (run.agent_rounds or run.is_driven):
        screen.verbatim(f"Next:    {resuming} --agent MODEL    (`workbench list` names them)")
    elif run.rounds:
        screen.verbatim(f"Next:    workbench show {folder} {run.agent_rounds}")
    if screen.as_json:
        screen.print_json(run.summary())
    failed = reason == "agent_error" or run.result is None or run.result.verdict != "pass"
    raise typer.Exit(130 if reason == "interrupted" else int(failed))
