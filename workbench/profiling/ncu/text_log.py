"""What ncu prints without `--csv`: a heading per launch, then tables of fixed width and paragraphs of advice."""

import re
from collections.abc import Iterator
from itertools import pairwise

from workbench.profiling.ncu import advice_text, metrics
from workbench.profiling.ncu.frame import Cell, cut_short, launch_facts

_AFTER_THE_NAME = re.compile(
    r"(?: \((?P<grid>[\d, ]+)\)x\((?P<block>[\d, ]+)\)|, Block Size \d+, Grid Size \d+)?(?:, \d{4}-\w+-\d+ [\d:]+)?"
    r", (?:Context \d+,.*Stream \d+|Device \d+,(?=.*nvocations))(?P<rest>.*)"
)
_BORDER = re.compile(r"\s*-+(?: +-+){2,}")
_ENDS_A_TABLE = re.compile(r"\s*(?:Section: |(?:OPT|INF|WRN|ERR|OK)  )")


def _heading(text: str) -> re.Match[str] | None:
    return _AFTER_THE_NAME.search(text) if ", Context " in text or ", Device " in text else None


def has_launch(lines: list[str]) -> bool:
    return any(map(_heading, lines))


def cells(lines: list[str]) -> Iterator[Cell]:
    headings = {start: heading for start, text in enumerate(lines) if (heading := _heading(text))}
    for start, end in pairwise([*headings, len(lines)]):
        heading = headings[start]
        kernel = lines[start][: heading.start()].strip()
        rows = list(_rows(lines, start + 1, end))
        if not rows and end == len(lines):
            raise cut_short(start + 1)
        for line, label, unit, content in rows:
            yield Cell(start, kernel, label, unit, content, line)
        capability = re.search(r"CC ([\d.]+)", heading["rest"])
        facts = [
            *launch_facts(heading["grid"] or "", heading["block"] or "", capability[1] if capability else ""),
            *advice_text.figures(" ".join(lines[start + 1 : end])),
        ]
        if calls := re.search(r"Invocations (\d+)|(\d+) invocations", heading["rest"]):
            facts.append((metrics.CALLS, float(calls[1] or calls[2])))
        for name, value in facts:
            yield Cell(start, kernel, name, "", value, start + 1)


def _rows(lines: list[str], start: int, end: int) -> Iterator[tuple[int, str, str, str]]:
    """The line number, label, unit and value of each row. A summary's last column is the mean."""
    columns: list[tuple[int, int]] = []
    last_row = last_heading = 0
    for line, text in enumerate((text.rstrip() for text in lines[start:end]), start + 1):
        if _BORDER.fullmatch(text):
            columns = [] if last_row else [dashes.span() for dashes in re.finditer("-+", text)]
            last_row = 0
        elif _ENDS_A_TABLE.match(text):
            columns, last_row, last_heading = [], 0, line * text.lstrip().startswith("Section")
        elif text.lstrip().startswith("Metric Name"):
            last_heading = line
        elif columns and text and not text.startswith("=="):
            last_row, last_heading = line, 0
            parts = _parts(text, columns)
            if len(parts) > 1:
                yield line, parts[0], parts[1] if len(parts) > 2 else "", parts[-1]
    if end == len(lines) and (last_row or (last_heading and columns)):
        raise cut_short(last_row or last_heading)


def _parts(text: str, columns: list[tuple[int, int]]) -> list[str]:
    if len(text) == columns[-1][1] and all(text[end] == " " for _, end in columns[:-1]):
        return [text[start:end].strip() for start, end in columns]
    return re.split(r"\s{2,}|\t", text.strip())  # An editor has changed the spacing.
