"""The `report` command."""

from pathlib import Path
from typing import Annotated

import typer

from workbench.cli import options
from workbench.errors import UserError


def report(
    run: options.OptionalRun = None,
    every: Annotated[bool, typer.Option("--all", help="Every run in --out, and an index that compares them.")] = False,
    out: options.Out = Path("results"),
    as_json: options.Json = False,
) -> None:
    """Write a run's offline report.html, and its README.md."""
    from workbench.cli.screen import Screen
    from workbench.reports import book
    from workbench.reports.report import notices, write_report
    from workbench.runs.reader import Run

    screen, folders = Screen(as_json), options.chosen_runs(run, every, out)
    if every:
        book.check_index(out)
    written: dict[Run, Path] = {}
    errors: dict[str, str] = {}
    for folder in folders:
        try:
            opened = Run(folder)
            written[opened] = write_report(opened)
        except UserError as error:
            if not every:
                raise
            errors[str(folder)] = str(error)
            screen.say(f"error: {error} The index leaves that run out.", "red")
            continue
        screen.verbatim(f"Report:  {written[opened]}")
        for notice in notices(opened):
            screen.say(f"warning: {notice}", "yellow")
    index = book.write_index(out, list(written)) if every else []
    for path in index:
        screen.verbatim(f"Index:   {path}")
    if as_json:
        runs = [{"run": str(each.folder), "report": str(path)} for each, path in written.items()]
        screen.print_json({"runs": runs, "index": list(map(str, index)), "errors": errors} if every else runs[0])
    raise typer.Exit(2 if errors else 0)
