"""The `start`, `submit`, `stop`, `read` and `mcp` commands, with which a person or a coding agent drives a run."""

import dataclasses
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from workbench.cli import config, options
from workbench.cli.judging import File, exit_status
from workbench.cli.tuning import finish

if TYPE_CHECKING:
    from workbench.cli.screen import Screen
    from workbench.tuning.interactive import Turn

By = Annotated[
    str | None, Option(metavar="WHO", help="Who writes the kernels, for the log: a name, or a coding agent's.")
]


def start(
    context: typer.Context,
    problem: options.Problem,
    by: By = None,
    language: options.Language = None,
    start: options.Start = None,
    effort: options.Effort = None,
    rounds: options.Rounds = None,
    out: options.Out = Path("results"),
    shape: options.Shapes = None,
    dtype: options.Dtype = None,
    allow: options.Allow = None,
    gpu: options.Gpu = None,
    seed: options.Seed = None,
    timeout: options.Timeout = None,
    as_json: options.Json = False,
) -> None:
    """Open a run for `submit`, and judge its starting kernel."""
    from workbench.cli.screen import Screen
    from workbench.tuning import interactive

    settings = config.settings_of(context)
    with Screen(as_json) as screen:
        turn = interactive.start(
            problem, by=by, start=start, out=out, announce=screen.say, progress=screen.progress, **settings
        )
    if as_json:
        screen.print_json(turn.run.summary() | {"briefing": turn.briefing, "feedback": turn.feedback})
    else:
        screen.verbatim(f"\n{turn.briefing}")
        _show(screen, turn)
    raise typer.Exit(130 if turn.run.stopped and turn.run.stopped.reason == "interrupted" else 0)


def submit(
    run: options.Run,
    file: File,
    note: Annotated[str, Option(metavar="TEXT", help="The idea in one line, then why it should be faster.")] = "",
    remember: Annotated[
        str | None, Option(metavar="TEXT", help="Notes for your later rounds, and for other problems on this GPU.")
    ] = None,
    reopen: Annotated[bool, Option("--reopen", help="Go on with a run that has stopped.")] = False,
    by: By = None,
    rounds: options.Rounds = None,
    out: options.Out = Path("results"),
    as_json: options.Json = False,
) -> None:
    """Judge, time and log a kernel as a run's next round."""
    from workbench.cli.screen import Screen
    from workbench.evaluation.evaluate import naming
    from workbench.runs import wording
    from workbench.tuning import interactive

    with Screen(as_json) as screen:
        turn = interactive.submit(
            run, file, note=note, notes=remember, reopen=reopen, by=by, rounds=rounds, out=out, progress=screen.progress
        )
    turn = dataclasses.replace(turn, feedback=naming(file, turn.feedback))
    assert turn.round and turn.evaluation
    if as_json:
        this_round = turn.round.judged.model_dump(include={"round", "improved", "same_as"})
        screen.print_json(
            turn.run.summary()
            | turn.evaluation.model_dump(mode="json")
            | this_round
            | {"reason": naming(file, turn.evaluation.reason), "feedback": turn.feedback}
        )
    else:
        screen.table(wording.rounds_table(turn.run, [turn.round]))
        _show(screen, turn)
    raise typer.Exit(exit_status(turn.evaluation.verdict))


def stop(run: options.Run, out: options.Out = Path("results"), as_json: options.Json = False) -> None:
    """Close a run that is open for submissions."""
    from workbench.cli.screen import Screen
    from workbench.tuning import interactive

    with Screen(as_json) as screen:
        closed = interactive.stop(run, out=out, progress=screen.progress)
    finish(screen, closed)


def read(
    name: Annotated[str | None, typer.Argument(help="Such as split-k, matmul/3_persistent or tl.dot.")] = None,
    as_json: options.Json = False,
) -> None:
    """Print a recipe, a shipped kernel, or Triton's docs on a name."""
    from workbench.cli.screen import Screen
    from workbench.tuning import reading

    screen = Screen(as_json)
    listed = (f"{recipe}: {title}" for recipe, title in reading.recipe_titles().items())
    text = "\n".join(listed) if name is None else reading.read(name)
    if as_json:
        screen.print_json({"name": name, "text": text})
    else:
        screen.verbatim(text)


def mcp() -> None:
    """Serve the tools to a coding agent. It speaks MCP over standard input and output."""
    from workbench.mcp_server.tools import server

    server.run("stdio")


def _show(screen: "Screen", turn: "Turn") -> None:
    run, folder = turn.run, shlex.quote(str(turn.run.folder))
    screen.verbatim(turn.feedback)
    if run.stopped:
        screen.conclusion(run)
    if run.best:
        screen.verbatim(f"Kernel:  {run.folder / 'best.py'}")
    screen.verbatim(
        f"Next:    workbench diff {folder}" if run.stopped else f"Next:    workbench submit {folder} FILE --note TEXT"
    )
