"""The `profile` command."""

from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from workbench.cli import analyze, bottlenecks, options
from workbench.errors import UserError

if TYPE_CHECKING:
    from workbench.cli.screen import Screen
    from workbench.profiling.recording.launch import ProfiledScript
    from workbench.profiling.recording.plan import Plan, Recording, WrittenProblem


def profile(
    script: options.Script,
    arguments: options.ScriptArguments = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="For the traces.  [default: profiles/SCRIPT-DATE-TIME]")
    ] = None,
    problems: Annotated[
        Path | None,
        Option(metavar="DIR", help="Write the model's regions, or else the hottest operators, as problems."),
    ] = None,
    against: options.Against = None,
    html: options.Html = None,
    nsys: Annotated[bool, Option("--nsys", help="Record with Nsight Systems and NVTX ranges instead.")] = False,
    ncu: Annotated[bool, Option("--ncu", help="Then run again, to put the top three kernels on the roofline.")] = False,
    wait: Annotated[int, Option(min=0, metavar="N", help="Steps to let pass, in each round.")] = 1,
    warmup: Annotated[int, Option(min=0, metavar="N", help="Then steps in which the profiler warms up.")] = 1,
    active: Annotated[int, Option(min=1, metavar="N", help="Then steps to record.")] = 3,
    repeat: Annotated[int, Option(min=1, metavar="N", help="Rounds.")] = 2,
    stop: Annotated[bool, Option(help="End the script once there is enough, or let it finish.")] = True,
    as_json: options.Json = False,
) -> None:
    """Run a script under the profiler, and rank its bottlenecks."""
    from workbench.cli.screen import Screen
    from workbench.hardware import nvml
    from workbench.profiling.recording import launch
    from workbench.profiling.recording.plan import Plan
    from workbench.profiling.timeline import reading
    from workbench.runs.writer import check_writable
    from workbench.text import read_source

    screen = Screen(as_json)
    read_source(script)
    bottlenecks.check_page(html)
    if against:
        reading.files_of(against)
    if (nsys or ncu) and not nvml.names():
        screen.say("No NVIDIA GPU here, so --nsys and --ncu are left out, and PyTorch's profiler records.", "yellow")
        nsys = ncu = False
    out = out or Path("profiles", f"{script.stem}-{datetime.now():%Y%m%d-%H%M%S}")
    plan = Plan(
        out=out.absolute(),
        tool="nsys" if nsys else "torch",
        wait=wait,
        warmup=warmup,
        active=active,
        repeat=repeat,
        problems=problems.absolute() if problems else None,
        stop=stop,
    )
    plan.check()
    for folder in filter(None, [out, problems, html and html.parent]):
        check_writable(folder)
    program = launch.ProfiledScript(script, arguments or [], output_to_stderr=as_json)
    regions = _regions(script, arguments or [], plan.problems) if plan.problems else []
    outcome = launch.record(program, plan.model_copy(update={"problems": None}) if regions else plan)
    outcome = outcome.model_copy(update={"problems": regions or outcome.problems})

    ending = f"A step ends with {outcome.step}." if outcome.step else "No step was found, so all of it is recorded."
    screen.say(f"\n{ending}" + f" {script} was stopped after {outcome.steps_seen} steps." * outcome.stopped_early)
    result = bottlenecks.report(screen, outcome.traces, against, html)
    warnings = [*outcome.warnings, *filter(None, [outcome.failure])]
    if ncu:
        try:
            result["ncu"] = _roofline(screen, program, plan, result["kernels"])
        except UserError as error:
            warnings.append(f"No roofline: {error}")
    _conclude(screen, outcome, warnings, out, problems)
    if as_json:
        told = outcome.model_dump(mode="json", include={"traces", "problems", "step", "stopped_early"})
        screen.print_json(result | told | {"profile": str(out), "warnings": result["warnings"] + warnings})
    if outcome.failure:
        raise SystemExit(1)


def _regions(script: Path, arguments: list[str], folder: Path) -> "list[WrittenProblem]":
    """Writes the regions that `optimize` would tune. A script without any, or one rank of many, gets none."""
    import gc
    import os

    import torch

    from workbench.hardware.detect import choose_target
    from workbench.optimizing import capture, ranking
    from workbench.records import quiet

    if "RANK" in os.environ:
        return []
    try:
        return ranking.write_problems(
            ranking.rank(capture.of_a_script(script, arguments), choose_target(None), quiet), folder
        )
    except UserError:  # If the script is at fault, recording it will say so.
        return []
    finally:
        gc.collect()
        torch.cuda.empty_cache()


def _roofline(
    screen: "Screen", script: "ProfiledScript", plan: "Plan", kernels: list[dict[str, Any]]
) -> dict[str, Any]:
    import re

    from workbench.hardware.detect import choose_target
    from workbench.profiling.ncu import analysis
    from workbench.profiling.ncu import plot as roofline_plot
    from workbench.profiling.recording import launch
    from workbench.profiling.timeline.lane import COLLECTIVE

    # NCCL collectives are left out, because one that ncu replays alone hangs for ever.
    names = [each["name"] for each in kernels if not re.search(COLLECTIVE, each["name"])][: launch.KERNELS_FOR_NCU]
    if not names:
        raise UserError("the script ran no kernel on the GPU.")
    screen.say(f"\nRunning {script.file} again, under ncu.")
    report = launch.count_kernels(script, plan, names, choose_target(None).gpu.arch)
    result = analysis.analyze(report)
    if not screen.as_json:
        analyze.show_kernels(screen, result)
    roofline_plot.draw(result, report.with_suffix(".roofline.png"))
    return result.model_dump(mode="json")


def _conclude(screen: "Screen", outcome: "Recording", warnings: list[str], out: Path, problems: Path | None) -> None:
    import shlex

    if outcome.problems:
        rows = [
            [each.file.parent.name, each.summary, str(each.calls), f"{each.weight:.1%}", each.location]
            for each in outcome.problems
        ]
        screen.table((["problem", "of", "calls", "share", "from"], rows))
    for warning in warnings:
        screen.say(f"warning: {warning}", "yellow")
    screen.verbatim(f"\nProfile: {out}")
    if outcome.problems:
        screen.verbatim(f"Next:    workbench tune {shlex.quote(str(problems))}")
