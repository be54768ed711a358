"""Parses what ncu prints without `--csv`: a heading per launch, then fixed-width tables and paragraphs of advice."""

import re
from collections.abc import Iterator
from itertools import pairwise

from workbench.profiling.ncu import advice_text, metrics
from workbench.profiling.ncu.frame import Cell, cut_short, launch_facts

_AFTER_THE_NAME = re.compile(
    r"(?: \((?P<grid>[\d, ]+)\)x\((?P<block>[\d, ]+)\)|, Block Size \d+, Grid Size \d+)?(?:, \d{4}-\w+-\d+ [\d:]+)?"
    r", (?:Context \d+,.*Stream \d+|Device \d+,(?=.*nvocations)|(?=Invocations \d))(?P<rest>.*)"
)
_BORDER = re.compile(r"\s*-+(?: +-+){2,}")
_ADVICE = re.compile(r"\s*(?:OPT|INF|WRN|ERR|OK)\s")


def _heading(text: str) -> re.Match[str] | None:
    return _AFTER_THE_NAME.search(text) if ", Context " in text or "nvocations" in text else None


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
    """Yields each row's line number, label, unit and value. In a summary the value is the mean, the last column."""
    columns: list[tuple[int, int]] = []
    has_rows = in_section = in_advice = unfinished = False
    for line, text in enumerate((text.rstrip() for text in lines[start:end]), start + 1):
        if text.lstrip().startswith("Section: "):
            columns, has_rows, in_section, in_advice, unfinished = [], False, True, False, True
        elif _ADVICE.match(text):
            in_advice, unfinished = True, False
        elif in_advice or text.lstrip().startswith(("==", "Metric Name")):
            continue
        elif _BORDER.fullmatch(text):
            columns = [] if has_rows else [dashes.span() for dashes in re.finditer("-+", text)]
            has_rows, unfinished = False, unfinished and not has_rows
        elif columns and text:
            # The raw page has no sections and no closing border, so only a short last row reveals truncation.
            has_rows, unfinished = True, in_section or (line == len(lines) and len(text) < columns[-1][1])
            parts = _parts(text, columns)
            if len(parts) > 1:
                yield line, parts[0], parts[1] if len(parts) > 2 else "", parts[-1]
    if unfinished and end == len(lines) and columns:
        raise cut_short(end)


def _parts(text: str, columns: list[tuple[int, int]]) -> list[str]:
    if len(text) == columns[-1][1] and all(text[end] == " " for _, end in columns[:-1]):
        return [text[start:end].strip() for start, end in columns]
    return re.split(r"\s{2,}|\t", text.strip())  # An editor has changed the spacing.
