"""A run's README.md: the result, the rounds, and how to check it again."""

import re

from workbench.runs import wording
from workbench.runs.reader import Run
from workbench.text import fenced, printable


def escaped(value: str) -> str:
    """Words from a model or a user, as one line in which Markdown finds no markup."""
    return re.sub(
        r"[\\`*\[\]<>|&#~$!@]|(?<!\w)_|_(?!\w)|:(?=//)|(?<=www)\.", r"\\\g<0>", " ".join(printable(value).split())
    )


def markdown_table(table: wording.Table) -> str:
    headings, rows = table
    lines = [[escaped(cell) for cell in row] for row in (headings, *rows)]
    return "\n".join("| " + " | ".join(line) + " |" for line in (lines[0], ["---"] * len(headings), *lines[1:]))


def render(run: Run) -> str:
    info, result = run.info, run.result
    parts = [
        f"# {escaped(info.problem)} on the {escaped(info.gpu.name)} ({info.evidence})",
        *map(escaped, wording.conclusion(run)),
        f"Proposed by {escaped(run.agent_description)}.",
    ]
    if result and result.verdict == "pass":
        parts += [
            "## The best kernel",
            f"[best.py](best.py). {escaped(result.reason)}",
            markdown_table(wording.shapes_table(result)),
        ]
        parts += [f"Warning: {escaped(warning)}" for warning in result.warnings]
        check = (
            f"workbench bench problem best.py --gpu {info.gpu.key}"
            if info.evidence == "estimated"
            else "workbench bench problem best.py"
        )
        parts += ["To judge and time it again, from this folder:", fenced(check, "sh")]
    parts += ["## Rounds", markdown_table(wording.rounds_table(run))]
    for each in run.rounds:
        files = [
            name
            for name in (
                "kernel.py",
                "change.diff",
                "prompt.md",
                "reply.md",
                "evaluation.json",
                "machine_code.txt",
                "ncu.csv",
            )
            if run.file(each.number, name).exists()
        ]
        parts.append(f"### Round {each.number}: {escaped(each.proposed.idea)}")
        parts += [escaped(paragraph) for paragraph in each.proposed.plan.split("\n\n") if paragraph.strip()]
        if each.outcome != "pass" and (evaluation := run.evaluation(each.number)):
            parts.append(fenced(f"{evaluation.verdict}: {evaluation.reason}", "text"))
        parts.append(" · ".join(f"[{name}](rounds/{each.number:03d}/{name})" for name in files))
    versions = ", ".join(f"{name} {version}" for name, version in info.versions.items())
    parts += ["## Environment", escaped(f"{versions}. Seed {info.settings.seed}. Started {info.started[:10]}.")]
    return "\n\n".join(parts) + "\n"
