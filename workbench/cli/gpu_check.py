"""The `gpu-check` command, which tests everything that needs a GPU and writes the results to one folder."""

import time
from pathlib import Path
from typing import Annotated

import typer

from workbench.errors import UserError

STEPS_HELP = (
    "Run these steps, even if they have passed: timer, a problem's name, cuda, tune, variants, replay, profile, tests "
    "or all.  [default: those that are left]"
)


def gpu_check(
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where to write, and to go on from.")] = Path("gpu-check"),
    minutes: Annotated[int, typer.Option(metavar="N", min=1, help="The most that this call may take.")] = 8,
    steps: Annotated[list[str] | None, typer.Option(metavar="NAME,...", help=STEPS_HELP)] = None,
) -> None:
    """Try everything that needs a GPU, most valuable first.

    It tests the timer, times the shipped kernels, tunes attention, and runs the GPU tests. Each result is written as it
    arrives, and a second call goes on where the first stopped.
    """
    began = time.monotonic()
    from workbench.cli.screen import Screen
    from workbench.diagnostics import plan, tables
    from workbench.diagnostics.gpu_check import GpuCheck
    from workbench.hardware.detect import choose_target
    from workbench.runs.writer import check_writable

    wanted = plan.named([name for each in steps for name in each.replace(",", " ").split()]) if steps else []
    target = choose_target(None)
    if target.evidence != "measured":
        raise UserError("gpu-check needs an NVIDIA GPU, and there is none here. `make rehearse` runs it without one.")
    check_writable(out)
    check = GpuCheck(out, target.gpu.name, plan.steps())
    print(target.announcement, flush=True)
    if not (due := wanted or check.due()):
        print("Every step has already passed with this software. To run them again, add --steps all.")
    tables.write(out)
    done = []
    with Screen(False) as screen:
        for step in check.run(due, 60 * minutes - (time.monotonic() - began), screen.progress):
            screen.verbatim(check.line(step))
            tables.write(out)
            done.append(step)
    for name in tables.HEADINGS:
        if (out / name).exists():
            print(f"\n{(out / name).read_text('utf-8')}", end="")

    failed = [step.name for step in done if check.results[step.name].state == "failed"]
    left = [step.name for step in due if step not in done or check.results[step.name].state == "unfinished"]
    print(f"\n{check.tally} Everything is in {out}/" + f"\nFailed: {', '.join(failed)}" * bool(failed))
    if left:
        print(f"The time is up. Without --steps, the same command goes on with {left[0]}.")
    raise typer.Exit(1 if failed else 3 if left else 0)
