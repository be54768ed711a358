"""The `diff` command."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from workbench.cli import options
from workbench.errors import UserError

if TYPE_CHECKING:
    from workbench.runs.comparison import Side
    from workbench.runs.reader import Run


def diff(
    run: options.Run,
    a: Annotated[
        str | None,
        Argument(help="A round, another run (its best) or RUN:ROUND. A round alone is compared with its parent."),
    ] = None,
    b: Annotated[str | None, Argument(help="What to compare A with, in the same forms.")] = None,
    patch: Annotated[bool, Option("--patch", help="Print only a patch, for `git apply`.")] = False,
    file: Annotated[str, Option(metavar="PATH", help="The file that the patch changes.")] = "kernel.py",
    out: options.Out = Path("results"),
    as_json: options.Json = False,
) -> None:
    """Show what changed, and why. It compares the start with the best kernel, two rounds, or two runs."""
    from workbench.cli.diff_view import show_diff
    from workbench.cli.screen import Screen
    from workbench.runs import changes, edits
    from workbench.runs.comparison import compare, lineage
    from workbench.runs.reader import open_run
    from workbench.text import printable

    screen = Screen(as_json)
    before, after = _sides(open_run(run, out), a, b, out)
    old, new = (changes.kernel_of(side.run, side.round.number) for side in (before, after))
    text = changes.patch(old, new, f"a/{Path(file).as_posix()}", f"b/{Path(file).as_posix()}")
    for notice in dict.fromkeys(edits.notices(before.run, [before.round]) + edits.notices(after.run, [after.round])):
        print(f"warning: {printable(notice)}", file=sys.stderr)
    if as_json:
        runs = {"run": str(before.run.folder), "run_b": str(after.run.folder)}
        rounds = {"a": before.round.number, "b": after.round.number, "diff": text}
        reasons = [each.proposed.model_dump(include={"round", "idea", "plan"}) for each in lineage(before, after)]
        screen.print_json(runs | rounds | {"reasons": reasons} | compare(before, after).model_dump())
    elif not patch:
        show_diff(screen, before, after, old, new)
    elif text:
        sys.stdout.buffer.write((printable(text) if sys.stdout.isatty() else text).encode())
    else:
        print("The two kernels are the same, so there is no patch.", file=sys.stderr)


def _sides(run: "Run", a: str | None, b: str | None, out: Path) -> tuple["Side", "Side"]:
    from workbench.runs.comparison import Side

    if a is None:
        best = _best(run)
        return Side(run, run.first_passing or best.round), best
    first = _named(run, a, out)
    if b is not None:
        return first, _named(run, b, out)
    if first.run is not run:
        return _best(run), first
    if (parent := first.round.proposed.parent) is None:
        raise UserError(f"No kernel came before round {first.round.number}. Name two rounds to compare.")
    return Side(run, run.round(parent)), first


def _named(run: "Run", name: str, out: Path) -> "Side":
    from workbench.runs.comparison import Side
    from workbench.runs.reader import open_run

    other, _, number = name.rpartition(":")
    if not number.isdecimal():
        return _best(open_run(name, out))
    run = open_run(other, out) if other else run
    return Side(run, run.round(int(number)))


def _best(run: "Run") -> "Side":
    from workbench.runs.comparison import Side

    if run.best is None:
        raise UserError(f"No kernel has passed in {run.folder}. Name two rounds to compare.")
    return Side(run, run.best)
