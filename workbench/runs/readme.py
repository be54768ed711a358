"""Writes a run's README.md: the result, the first and best kernels, every round, and how to reproduce it."""

from workbench.pages.markdown import escaped, markdown_table, prose
from workbench.runs import changes, wording
from workbench.runs.charts import charts
from workbench.runs.comparison import Side, compare
from workbench.runs.reader import Run
from workbench.runs.schema import Round
from workbench.text import fenced, printable, shorten

DIFF_CHARACTERS = 12_000
ROUND_FILES = (
    "kernel.py",
    "change.diff",
    "prompt.md",
    "reply.md",
    "evaluation.json",
    "machine_code.txt",
    "ncu.csv",
    "sanitizer.txt",
)


def files(run: Run) -> dict[str, str]:
    """Returns the text of the README and its charts, by their paths in the run's folder."""
    drawn = {f"charts/{name}.svg": str(chart) for name, chart in charts(run, inline=False).items()}
    info, (ending, outcome, *cost) = run.info, wording.conclusion(run)
    parts = [
        f"# {escaped(info.problem)} on the {escaped(info.gpu.name)} ({info.evidence})",
        escaped(outcome),
        escaped(
            " ".join(filter(None, [f"Proposed by {run.agent_description}.", wording.rules(info.allow), ending, *cost]))
        ),
        "\n".join(f"![Chart: {path.removeprefix('charts/').removesuffix('.svg')}]({path})" for path in drawn),
        *_pair(run),
        "## Reproduce it",
        "From this folder, with no model and no key. On a GPU, the kernels are measured there and ranked again.",
        fenced("workbench replay .", "sh"),
        "## Round by round",
        markdown_table(wording.rounds_table(run)),
        *(part for each in run.rounds for part in _round(run, each)),
        "## Environment",
        markdown_table(wording.environment_table(run)),
    ]
    return drawn | {"README.md": "\n\n".join(filter(None, parts)) + "\n"}


def _pair(run: Run) -> list[str]:
    first, best, result = run.first_passing, run.best, run.result
    if not (first and best and result and result.verdict == "pass"):
        return []
    about = [
        f"[best.py](best.py) is round {best.number}'s kernel with its winning configs. {escaped(result.reason)}",
        markdown_table(wording.shapes_table(result)),
        *(["The costliest lines:", markdown_table(wording.lines_table(result.lines))] if result.lines else []),
        *(f"Warning: {escaped(warning)}" for warning in result.warnings),
    ]
    if first is best:
        return ["## The best kernel", *about]
    comparison, start = compare(Side(run, first), Side(run, best)), f"rounds/{first.number:03d}/kernel.py"
    difference = changes.patch(run.kernel(first.number) or "", run.kernel(best.number) or "", start, "best.py")
    return [
        "## Baseline and optimised",
        f"The operator is in [problem.py](problem/problem.py). The baseline kernel is [{start}]({start}), and the "
        "optimised one is [best.py](best.py).",
        markdown_table((["", "baseline", "optimised", "change"], [each.row for each in comparison.figures])),
        "<details><summary>The change in the code</summary>",
        fenced(shorten(printable(difference), DIFF_CHARACTERS), "diff"),
        "</details>",
        *about,
    ]


def _round(run: Run, each: Round) -> list[str]:
    parts = [f"### Round {each.number}: {escaped(each.proposed.idea)}"]
    parts += [prose(paragraph) for paragraph in each.proposed.plan.split("\n\n")]
    if each.outcome != "pass" and not each.is_pytorchs and (evaluation := run.evaluation(each.number)):
        parts.append(fenced(f"{evaluation.verdict}: {printable(evaluation.reason)}", "text"))
    else:
        parts.append(f"**{escaped(wording.round_result(run, each))}**")
    names = [name for name in ROUND_FILES if run.file(each.number, name).exists()]
    return [*parts, " · ".join(f"[{name}](rounds/{each.number:03d}/{name})" for name in names)]
