"""Parses ncu's CSV amid other output: the raw page (a row per launch) and the details page (a row per metric)."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass

from workbench.errors import UserError
from workbench.profiling.ncu import advice_text, metrics
from workbench.profiling.ncu.frame import EXPORT_AGAIN, Cell, cut_short, launch_facts

_KERNEL_HEADING = re.compile(r"(?:kernel|demangled|function)[\s_]*name", re.IGNORECASE)
_KERNEL_COLUMNS = ("kernelname", "demangledname", "functionname")
_IDENTITY_COLUMNS = ("id", "processid", "device", "blocksize", "gridsize")
_UNIT_IN_HEADING = re.compile(r"(.+?) *[\[(]([\w/%]+)[\])]")


@dataclass(frozen=True)
class Header:
    delimiter: str
    headings: list[str]
    places: dict[str, int]
    """Column index of each heading, which is lowercased and stripped of spaces and underscores."""
    kernel: int

    @property
    def is_details(self) -> bool:
        return "metricname" in self.places

    @property
    def value_column(self) -> str:
        return "average" if "average" in self.places else "metricvalue"

    @property
    def least_cells(self) -> int:
        """The fewest cells that a complete row has. ncu omits the advice columns from rows without advice."""
        if self.is_details:
            return max(self.kernel, self.places["metricname"], self.places[self.value_column]) + 1
        return max(place for place, heading in enumerate(self.headings) if heading) + 1

    def get(self, row: list[str], column: str) -> str:
        place = self.places.get(column, len(row))
        return row[place] if place < len(row) else ""


@dataclass(frozen=True)
class Row:
    line: int
    header: Header
    cells: list[str]
    is_first: bool
    """Whether this is the first row of its table. Files are often concatenated, so there may be several tables."""


def _split(text: str, delimiter: str, line: int) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])]
    except csv.Error:
        raise cut_short(line) from None


def _header(text: str, line: int) -> Header | None:
    if not _KERNEL_HEADING.search(text):
        return None
    # The header may start mid-line, if the profiled program's output did not end in a newline.
    text = text[max(text.find('"ID","Process ID"'), 0) :]
    for delimiter in ",;\t|":
        headings = _split(text, delimiter, line)
        places = {
            re.sub(r"[\s_]", "", heading).lower(): place for place, heading in reversed(list(enumerate(headings)))
        }
        kernel = next((places[column] for column in _KERNEL_COLUMNS if column in places), None)
        if kernel is None or not ("metricname" in places or any(map(metrics.is_name, headings))):
            continue
        header = Header(delimiter, headings, places, kernel)
        if header.is_details and header.value_column not in places:
            raise UserError(f"the header on line {line} has no Metric Value column. {EXPORT_AGAIN}")
        if header.is_details and not {"id", "invocations"} & places.keys():
            raise UserError(f"the header on line {line} has no ID column to tell launches apart. {EXPORT_AGAIN}")
        return header
    return None


def has_table(lines: list[str]) -> bool:
    return any(_header(text, line) for line, text in enumerate(lines, 1))


def rows(lines: list[str]) -> Iterator[Row]:
    """Yields the table rows. It parses line by line, as a stray quote in program output would derail csv.reader."""
    header, is_first = None, False
    numbered = enumerate(lines, 1)
    for line, text in numbered:
        if another := _header(text, line):
            header, is_first = another, True
            continue
        if header is None or text.startswith(("==", "#")):
            continue
        starts_as_row = re.match(rf'"\d*("|$)|\d+(?:{re.escape(header.delimiter)}\d+)?[,;\t|]"', text)
        while starts_as_row and text.count('"') % 2:
            _, more = next(numbered, (0, None))
            if more is None or re.match(r'"\d+"[,;\t|]', more):
                raise cut_short(line)
            text += " " + more
        cells = _split(text, header.delimiter, line)
        if len(cells) >= header.least_cells:
            if any(cells):
                yield Row(line, header, cells, is_first)
                is_first = False
        elif starts_as_row or (len(cells) > max(header.kernel, 1) and _is_launch(header, cells)):
            raise cut_short(line)


def _is_launch(header: Header, cells: list[str]) -> bool:
    numbered = "id" not in header.places or header.get(cells, "id")[:1].isdigit()
    return numbered and any(map(str.isalpha, cells[header.kernel]))


def cells(lines: list[str]) -> Iterator[Cell]:
    """Yields the cells of all tables. A launch's metrics come before the values derived from headings and advice."""
    found = list(rows(lines))
    if not found:
        raise UserError(f"its table has a header and no rows, so it is truncated or nothing ran. {EXPORT_AGAIN}")
    yield from _raw([row for row in found if not row.header.is_details])
    yield from _details([row for row in found if row.header.is_details])


def _misaligned(row: Row) -> UserError:
    return UserError(f"line {row.line} does not match the header: a value has lost its quotes. {EXPORT_AGAIN}")


def _heading_cells(row: Row, launch: object, kernel: str) -> Iterator[Cell]:
    grid, block, capability, calls = (
        row.header.get(row.cells, column) for column in ("gridsize", "blocksize", "cc", "invocations")
    )
    for name, value in launch_facts(grid, block, capability):
        yield Cell(launch, kernel, name, "", value, row.line)
    if calls:
        yield Cell(launch, kernel, metrics.CALLS, "", calls, row.line)


def _raw(table: list[Row]) -> Iterator[Cell]:
    columns: list[tuple[int, str, str]] = []
    seen: set[tuple[str, ...]] = set()
    for row in table:
        header = row.header
        if row.is_first:
            columns, seen = list(_raw_columns(row)), set()
        if not _is_launch(header, row.cells):
            if header.get(row.cells, "id").isdigit() or (row.cells[header.kernel] and not header.get(row.cells, "id")):
                raise UserError(f"line {row.line} lacks its ID or its kernel's name. {EXPORT_AGAIN}")
            continue
        if any(row.cells[len(header.headings) :]):
            raise _misaligned(row)
        if "id" in header.places and tuple(row.cells) in seen:
            raise UserError(f"line {row.line} repeats an earlier launch, ID and all. Delete one of the two.")
        seen.add(tuple(row.cells))
        kernel = row.cells[header.kernel]
        for place, label, unit in columns:
            yield Cell(row.line, kernel, label, unit, row.cells[place], row.line)
        yield from _heading_cells(row, row.line, kernel)


def _raw_columns(first: Row) -> Iterator[tuple[int, str, str]]:
    """Yields each metric's column, label and unit. Units are in the first row, or in a GUI export in the headings."""
    has_units = not first.cells[first.header.kernel]
    for place, heading in enumerate(first.header.headings):
        if metrics.is_name(heading):
            both = _UNIT_IN_HEADING.fullmatch(heading)
            yield (place, both[1], both[2]) if both else (place, heading, first.cells[place] if has_units else "")


def _details(table: list[Row]) -> Iterator[Cell]:
    firsts: dict[tuple[int, tuple[str, ...]], Row] = {}
    advice: dict[tuple, list[str]] = {}
    seen: set[tuple] = set()
    identity: tuple[str, ...] = ("",)
    part = 0
    for row in table:
        header = row.header
        label, unit, content, section = (
            header.get(row.cells, column) for column in ("metricname", "metricunit", header.value_column, "sectionname")
        )
        if _is_launch(header, row.cells):
            identity = (row.cells[header.kernel], *(header.get(row.cells, column) for column in _IDENTITY_COLUMNS))
        elif header.get(row.cells, "id") or not identity[0]:
            continue  # Not a table row. A row with no ID does count: a spreadsheet merged it with the one above.
        if label and (any(row.cells[len(header.headings) :]) or header.get(row.cells, "rulename")[:1].isdigit()):
            raise _misaligned(row)
        if row.is_first and (part, identity, section, label) in seen:
            part += 1
        seen.add((part, identity, section, label))
        launch = (part, identity)
        firsts.setdefault(launch, row)
        advice.setdefault(launch, []).append(header.get(row.cells, "ruledescription"))
        if label:
            yield Cell(launch, identity[0], label, unit, content, row.line)
    for launch, row in firsts.items():
        yield from _heading_cells(row, launch, launch[1][0])
        for name, value in advice_text.figures(" ".join(advice[launch])):
            yield Cell(launch, launch[1][0], name, "", value, row.line)
