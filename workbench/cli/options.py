"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from workbench.cli import completion
from workbench.errors import UserError
from workbench.languages.registry import languages

PROBLEM_HELP = "A shipped problem, a problem's file or folder, or a KernelBench, GPU MODE or FlashInfer-Bench task."
Problem = Annotated[str, Argument(help=PROBLEM_HELP, autocompletion=completion.problems)]
Run = Annotated[str, Argument(help="A run's folder, its name, or `latest`.", autocompletion=completion.runs)]
Json = Annotated[bool, Option("--json", help="Print one JSON object; progress goes to standard error.")]
Out = Annotated[Path, Option(metavar="DIR", help="The folder that holds the runs.")]
Gpu = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="The target GPU. One that is not here gives estimates. `check` also takes `all`.",
        autocompletion=completion.gpus,
    ),
]
Shapes = Annotated[
    list[str] | None,
    Option(
        "--shape", metavar="AXIS=N,...", help="Time this shape instead of the problem's. May be given several times."
    ),
]
Dtype = Annotated[str | None, Option(metavar="NAME", help="Instead of the problem's: float32, float16, bfloat16, ...")]
Allow = Annotated[
    list[str] | None,
    Option(
        metavar="NAME",
        help="Widen the rules: library (cuBLAS, cuDNN), torch or overwrite. May be given several times.",
        autocompletion=lambda: ["library", "torch", "overwrite"],
    ),
]
Seed = Annotated[int | None, Option(metavar="N", help="For the judge's cases and the search.  [default: 0]")]
Timeout = Annotated[float | None, Option(min=0.001, metavar="SECONDS", help="For each candidate.  [default: 300]")]
Language = Annotated[
    str | None,
    Option(
        metavar="L", help=f"{' or '.join(languages())}.  [default: the start's]", autocompletion=lambda: [*languages()]
    ),
]
Start = Annotated[Path | None, Option(metavar="FILE", help="Begin from this kernel instead of start.py.")]
Effort = Annotated[
    str | None,
    Option(
        metavar="LEVEL",
        help="quick, normal or thorough.  [default: normal]",
        autocompletion=lambda: ["quick", "normal", "thorough"],
    ),
]
Rounds = Annotated[int | None, Option(min=0, metavar="N", help="The most rounds, in all.")]
Agent = Annotated[
    str | None,
    Option(
        metavar="A",
        help="A profile, openai:MODEL, anthropic:MODEL or command:WORDS.  [default: builtin]",
        autocompletion=completion.agents,
    ),
]
BaseUrl = Annotated[str | None, Option(metavar="URL", help="Another server for the agent's API.")]
Hint = Annotated[str | None, Option(metavar="TEXT", help="Words for the model, in every prompt.")]
Turns = Annotated[
    int | None, Option(min=1, metavar="N", help="A model's most replies in one round.  [default: by --effort]")
]
MaxCost = Annotated[float | None, Option(min=0, metavar="USD", help="Ask nothing more once this is spent.")]
MaxMinutes = Annotated[float | None, Option(min=0, metavar="N", help="Ask nothing more after this long.")]
Jobs = Annotated[
    int | None, Option(min=1, max=64, metavar="N", help="Candidates at once, on this machine's GPUs.  [default: 1]")
]
Ray = Annotated[str | None, Option(metavar="ADDRESS", help="Evaluate on this Ray cluster. `local` starts one.")]
AgentTimeout = Annotated[
    float | None,
    Option(min=0.001, metavar="SECONDS", help="For a reply, or a command's round.  [default: 4 times --timeout]"),
]
Script = Annotated[Path, Argument(help="A Python script that trains or runs a PyTorch model. It is not changed.")]
ScriptArguments = Annotated[list[str] | None, Argument(metavar="[-- ARGS]", help="For the script.")]
Against = Annotated[Path | None, Option(metavar="BEFORE", help="An earlier profile, to show what has changed since.")]
Html = Annotated[Path | None, Option(metavar="FILE", help="Write a page with the timeline, its gaps and the ranking.")]
OptionalRun = Annotated[
    str | None, Argument(help="A run's folder, its name, or `latest`. Or give --all.", autocompletion=completion.runs)
]


def chosen_runs(run: str | None, every: bool, out: Path) -> list[Path]:
    from workbench.runs.reader import open_run, run_folders

    if (run is not None) == every:
        raise UserError("Name one run, such as `latest`, or give --all, but not both.")
    if run is not None:
        return [open_run(run, out).folder]
    if not (folders := run_folders(out)):
        raise UserError(f"No runs in {out}/. For another folder, add --out DIR.")
    return folders
