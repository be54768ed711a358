"""Reads the CSV of `nsys stats`: totals by kernel, or the GPU trace. One file may hold several reports."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from workbench.errors import UserError
from workbench.profiling import quantities
from workbench.profiling.timeline import events
from workbench.profiling.timeline.events import Collector, Timeline

HEADER = re.compile(
    r"(?im)^(?=.*(?:name|operation|range))(?=.*total[ _]?time|(?=.*\bstart\b).*\bduration\b)"
    r"(?=.*(?:instances|calls|count|operations|corr[ _]?id|strm))(?!.*(?:kernel name|metric name)).*[,;\t|]"
)
_HEADING = re.compile(r"(.*?)\s*(?:[(\[](.*)[)\]]|_(ns|us|ms))?")
_TRANSFER = re.compile(r"\[CUDA mem(cpy|set) ?(.*)\]")
_DIRECTIONS = {"Host-to-Device": "HtoD", "Device-to-Host": "DtoH", "Device-to-Device": "DtoD"}
_AGAIN = "Run `nsys stats --report cuda_gpu_kern_sum --format csv` again, or give the .sqlite file."


@dataclass
class Sums:
    """The number of calls and their total nanoseconds by name, from a report that has no timeline."""

    kernels: dict[str, tuple[int, int]] = field(default_factory=dict)
    copies: dict[str, tuple[int, int]] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


@dataclass
class _Table:
    delimiter: str
    units: dict[str, str]
    """Each column's unit, in column order, by its heading in lower case and without spaces."""
    rows: list[tuple[int, list[str]]] = field(default_factory=list)

    def texts(self, *headings: str) -> list[str]:
        place = next((place for place, heading in enumerate(self.units) if heading in headings), None)
        return ["" if place is None else cells[place].strip() for _, cells in self.rows]

    def numbers(self, *headings: str) -> list[float]:
        """Returns a column's values in base units. An empty bytes cell reads as 0, since kernel rows have none."""
        unit, texts = next((self.units[each] for each in headings if each in self.units), ""), self.texts(*headings)
        base, factor = quantities.base_unit(unit)
        if base not in ("ns", "byte", ""):
            raise UserError(f"its column {headings[0]} has the unknown unit {unit[:20]!r}. {_AGAIN}")
        empty = "0" if "bytes" in headings or not self.has(*headings) else ""
        readings = [[quantities.number(text or empty, mark) for text in texts] for mark in quantities.DECIMAL_MARKS]
        whole = factor == 1  # Counts and nanoseconds are integers, so the mark in 1.234 or 1,234 groups digits.
        fitting = [each for each in readings if all(n is not None and n >= 0 and not (whole and n % 1) for n in each)]
        fitting = fitting or [each for each in readings if all(n is not None and n >= 0 for n in each)]
        if not fitting:
            at = next(at for at, n in enumerate(readings[0]) if n is None or n < 0)
            raise UserError(f"line {self.rows[at][0]} has {texts[at][:40]!r} where a number belongs. {_AGAIN}")
        return [(n or 0) * factor for n in fitting[-1 if self.delimiter == ";" else 0]]

    def has(self, *headings: str) -> bool:
        return any(each in self.units for each in headings)


def read(lines: Iterable[str]) -> Timeline | Sums:
    tables = [table for table in _tables(lines) if table.rows]
    if traces := [table for table in tables if table.has("strm", "stream") and table.has("start")]:
        return _timeline(traces[0])
    sums = Sums()
    for table in tables:
        if table.has("totaltime") and not table.has("numcalls", "calls", "range", "nvtxrange", "style"):
            _add(table, sums)
    if not sums.kernels and not sums.copies:
        raise UserError(f"it is output of Nsight Systems that lists no work on the GPU. {_AGAIN}")
    return sums


def _tables(lines: Iterable[str]) -> Iterator[_Table]:
    table = None
    for number, line in enumerate(lines, 1):
        if len(line) < 1000 and not line[:1].isdigit() and HEADER.match(line):
            yield from filter(None, [table])
            delimiter = max(",;\t|", key=line.count)
            parts = [_HEADING.fullmatch(cell.strip()) for cell in next(csv.reader([line], delimiter=delimiter))]
            named = [(re.sub(r"[\W_]", "", each[1]).lower(), each[2] or each[3] or "") for each in parts if each]
            table = _Table(delimiter, {name or str(place): unit for place, (name, unit) in enumerate(named)})
        elif table and table.delimiter in line and re.search(r"\d", line):
            try:
                cells = next(csv.reader([line.strip("\r\n")], delimiter=table.delimiter, skipinitialspace=True))
            except csv.Error:
                cells = []
            is_whole = len(cells) >= len(table.units) and not line.count('"') % 2
            if is_whole and not any(cell.strip() for cell in cells[len(table.units) :]):
                table.rows.append((number, cells))
            elif re.match(r'[\s"]*\d', line):
                raise UserError(f"line {number} does not fit the header, so it is truncated or edited. {_AGAIN}")
    yield from filter(None, [table])


def _classified(name: str) -> tuple[int, str]:
    if not (found := _TRANSFER.fullmatch(name)):
        return events.KERNEL, name
    direction = found[2].removeprefix("Unified ")
    return (events.COPY if found[1] == "cpy" else events.FILL), f"Mem{found[1]} {_DIRECTIONS.get(direction, direction)}"


def _add(table: _Table, sums: Sums) -> None:
    here: dict[int, dict[str, tuple[int, int]]] = {events.KERNEL: {}, events.COPY: {}, events.FILL: {}}
    calls, times = table.numbers("instances", "count", "operations"), table.numbers("totaltime")
    for text, category, count, time_ns in zip(
        table.texts("name", "operation"), table.texts("category"), calls, times, strict=True
    ):
        if text and not category.endswith("API"):
            kind, name = _classified(text)
            before = here[kind].get(name, (0, 0))
            here[kind][name] = (before[0] + round(count), before[1] + round(time_ns))
    # Two reports of one run list the same kernels, so a later table replaces an earlier one's rows.
    sums.kernels |= here[events.KERNEL]
    sums.copies |= here[events.COPY]
    shares = [quantities.number(text, ".") or quantities.number(text, ",") or 0 for text in table.texts("time")]
    if 1.5 < sum(shares) < 99 - 0.05 * len(shares):
        sums.warnings.append(f"The rows add up to {sum(shares):.0f}% of the time: the file may be truncated.")


def _timeline(table: _Table) -> Timeline:
    rows, names = Collector(unit_ns=1), {}
    columns: list[Callable[..., list]] = [table.numbers] * 3 + [table.texts] * 5
    headings = ("start", "duration", "bytes", "name", "device", "strm", "srcmemkd", "dstmemkd")
    for start, duration, size, text, gpu, stream, source, target in zip(
        *(column(heading) for column, heading in zip(columns, headings, strict=True)), strict=True
    ):
        if not text:
            raise UserError(f"one of its rows has no name. {_AGAIN}")
        kind, name = _classified(text)
        name += f" ({source} -> {target})" if kind == events.COPY and source else ""
        numbered = re.fullmatch(r"(.*) \((\d+)\)", gpu)
        device = int(numbered[2]) if numbered else 0
        names[device] = numbered[1] if numbered else gpu
        rows.gpu.fromlist([start, duration, rows.texts[name], kind, 0, -1, device, rows.places[gpu, stream], size])
    timeline = rows.timeline("nsys")
    timeline.gpu_names = names
    return timeline
