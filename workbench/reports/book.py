"""Writes the index of a folder of runs. Comparable runs share a table, with the built-in agent as the control."""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from workbench.errors import UserError
from workbench.pages.frame import render
from workbench.pages.markdown import escaped, markdown_table
from workbench.records import Evaluation
from workbench.reports.report import TEMPLATES
from workbench.runs import wording
from workbench.runs.comparison import conditions, speedup_between
from workbench.runs.environment import COST_MODEL
from workbench.runs.reader import Run
from workbench.runs.writer import write_file
from workbench.text import format_cost

MARK = "<!-- Written by `workbench report --all`, which overwrites it. -->"
INTRODUCTION = (
    "Each run is a baseline kernel, an optimised one, and the rounds between them. Runs share a table only if they "
    "share the problem, the GPU and the kind of evidence, and estimates also the cost model. The control is the "
    "built-in agent's best run in the same language: it only picks among ready-made variants, so an agent's merit "
    "is what it gains over that. One run is one draw of an agent, and not its average."
)


class IndexSection(NamedTuple):
    title: str
    about: str
    table: wording.Table
    """The table of runs, whose first column holds the names of their folders."""


def check_index(out: Path) -> None:
    for path in (out / "README.md", out / "index.html"):
        if path.exists() and MARK.encode() not in path.read_bytes():
            raise UserError(f"The index would overwrite {path}, which `report` did not write. Move that file away.")


def write_index(out: Path, runs: list[Run]) -> list[Path]:
    groups: dict[tuple[str, ...], list[Run]] = defaultdict(list)
    for run in runs:
        groups[tuple(conditions(run).values())].append(run)
    sections = sorted(map(_section, groups.values()), key=lambda section: section.title)
    parts = [MARK, "# Results", INTRODUCTION]
    for title, about, table in sections:
        links = [f"[{escaped(row[0])}]({quote(row[0])}/README.md)" for row in table[1]]
        parts += [f"## {escaped(title)}", escaped(about), markdown_table(table, first_column=links)]
    parts.append("To judge and time them all again: `workbench replay --all`, with `--out` naming this folder.")
    page = render(TEMPLATES / "index.html.j2", introduction=INTRODUCTION, sections=sections)
    write_file(out / "README.md", "\n\n".join(parts) + "\n")
    write_file(out / "index.html", f"{page}{MARK}\n")
    return [out / "README.md", out / "index.html"]


def _section(runs: list[Run]) -> IndexSection:
    info = runs[0].info
    results = {run: result for run in runs if (result := run.result) and result.verdict == "pass"}
    ranked = sorted(results, key=lambda run: -speedup_between(next(iter(results.values())), results[run])[0])
    controls = {run.settings.language: run for run in reversed(ranked) if _is_builtin(run)}
    rows = []
    for run in ranked + [run for run in runs if run not in results]:
        control, usage = controls.get(run.settings.language), run.usage
        languages = {each.language for each in results[run].kernels} if run in results else set()
        rows.append(
            [
                run.folder.name,
                " then ".join(run.agents),
                ", ".join(sorted(languages)) or run.settings.language,
                *_figures(run, results.get(run)),
                "control" if run is control else _against(results[control] if control else None, results.get(run)),
                f"{sum(each.outcome == 'pass' for each in run.rounds if each.number)} of {run.agent_rounds}",
                f"{tokens:,}" if (tokens := usage.input_tokens + usage.output_tokens) else "",
                format_cost(run.cost_usd),
                wording.state(run),
            ]
        )
    figures = wording.round_headings(info.evidence)[3:6]
    headings = ["run", "agent", "language", *figures, "vs control", "rounds passed", "tokens", "cost", "stopped"]
    about = f"Problem {info.problem_sha256[:10]}. " + (
        f"Estimated by cost model {info.versions.get(COST_MODEL, '(not recorded)')}, not measured."
        if info.evidence == "estimated"
        else "Measured, each run beside the fastest PyTorch baseline."
    )
    return IndexSection(f"{info.problem} on the {info.gpu.name} ({info.evidence})", about, (headings, rows))


def _is_builtin(run: Run) -> bool:
    return run.agents == ["builtin"]


def _figures(run: Run, result: Evaluation | None) -> list[str]:
    if result is None:
        return ["no kernel", "", ""]
    time = wording.time_with_interval(result.time_us, result.interval_us)
    over = f" {over}" if (over := wording.yardstick(run)).startswith("round") else ""
    return [time, f"{result.speedup:.2f}x{over}", f"{result.roofline_share:.0%}"]


def _against(control: Evaluation | None, result: Evaluation | None) -> str:
    if not (control and result):
        return "no control" if result else ""
    ratio, is_noise = speedup_between(control, result)
    return f"{ratio:.2f}x{' (noise)' * is_noise}"
