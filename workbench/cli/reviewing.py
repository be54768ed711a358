"""The `list`, `runs` and `show` commands. None of them imports PyTorch, unless `show --sass` has to compile."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from workbench.cli import options
from workbench.errors import UserError
from workbench.languages import registry


def list_content(as_json: options.Json = False) -> None:
    """List the problems, agents and GPUs that can be named."""
    from workbench import catalog
    from workbench.agents.profiles import load_profiles
    from workbench.cli.screen import Screen
    from workbench.hardware.gpus import GPUS
    from workbench.problems import locate

    screen = Screen(as_json)
    problems = {
        name: (len(registry.variants_of(file)), locate.summary_of(file)) for name, file in catalog.problems().items()
    }
    agents = {"builtin": "no key; not a language model"} | {name: each.about for name, each in load_profiles().items()}
    if as_json:
        listed = [{"name": name, "variants": variants, "about": about} for name, (variants, about) in problems.items()]
        screen.print_json({"problems": listed, "agents": list(agents), "gpus": list(GPUS)})
        return
    screen.table(
        (["problem", "variants", "about"], [[name, str(count), about] for name, (count, about) in problems.items()])
    )
    screen.table((["agent", "model"], [list(pair) for pair in agents.items()]))
    screen.say(f"GPUs: {', '.join(GPUS)}")


def runs(out: options.Out = Path("results"), as_json: options.Json = False) -> None:
    """List the runs, oldest first."""
    from workbench.cli.screen import Screen
    from workbench.runs import wording
    from workbench.runs.reader import Run, run_folders

    screen, summaries, rows = Screen(as_json), [], []
    for folder in run_folders(out):
        try:
            summary = (run := Run(folder)).summary()
        except UserError as error:
            screen.say(f"warning: {error}", "yellow")
            continue
        best, over = summary["best"], wording.yardstick(run).removeprefix("the ")
        result = f"{best['speedup']:.2f}x {over}, {summary['evidence']}" if best and best["speedup"] else "no kernel"
        rows.append([folder.name, summary["agent"], str(summary["rounds"]), result, wording.state(run)])
        summaries.append(summary)
    if as_json:
        screen.print_json({"runs": summaries})
    elif rows:
        screen.table((["run", "agent", "rounds", "result", "stopped"], rows))
    else:
        screen.say(f"No runs in {out}/. Make one with: workbench tune attention")


def show(
    run: options.Run,
    number: Annotated[int | None, Argument(metavar="[ROUND]", help="Show this round in full.")] = None,
    sass: Annotated[bool, Option("--sass", help="Print the machine code of the round, or of the best.")] = False,
    out: options.Out = Path("results"),
    as_json: options.Json = False,
) -> None:
    """Show a run's rounds and result, or one round in full."""
    from workbench.cli.screen import Screen
    from workbench.runs import wording
    from workbench.runs.reader import open_run

    screen, opened = Screen(as_json), open_run(run, out)
    if sass:
        number, mixes, listing = opened.machine_code(number)
        if not listing:
            from workbench.replay.replayer import compile_again

            with screen:
                screen.progress(f"compiling round {number} again, since only the start and the best keep their code")
                listing = compile_again(opened, number)
        if as_json:
            screen.print_json(
                {"round": number, "kernels": [kernel.model_dump() for kernel in mixes], "machine_code": listing}
            )
            return
        screen.verbatim(listing)
        for kernel in mixes:
            screen.say(f"Round {number}, {kernel.name}: instructions in the code, each counted once", "bold")
            screen.table(
                (["instruction", "count"], [[name, str(count)] for name, count in kernel.instructions.items()])
            )
    elif number is not None:
        each, evaluation = opened.round(number), opened.evaluation(number)
        if as_json:
            screen.print_json(each.model_dump() | {"evaluation": evaluation and evaluation.model_dump()})
            return
        screen.say(f"Round {number}: {each.proposed.idea}", "bold")
        screen.say(f"{each.proposed.plan}\n".lstrip())
        if evaluation:
            screen.evaluation(evaluation)
        else:
            screen.say(f"{each.outcome}: the reply held no kernel.", "red")
        screen.verbatim(f"\nFiles: {opened.file(number, '')}")
    elif as_json:
        screen.print_json(opened.summary() | {"history": [each.model_dump() for each in opened.rounds]})
    else:
        screen.say(f"{opened.folder}: {opened.info.problem}, by {opened.agent_description}")
        screen.table(wording.rounds_table(opened))
        if (result := opened.result) and result.shapes:
            screen.table(wording.shapes_table(result))
        screen.conclusion(opened)
