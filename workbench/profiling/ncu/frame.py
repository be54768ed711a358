"""Builds the DataFrame that every report format is read into: `launch`, `kernel`, `gpu`, `metric`, `unit`, `value`.

Of the thousand or more metrics in a full report, it keeps only those that the analysis reads, in base units.
A metric that a launch lacks, or has as n/a, has no row.
"""

import math
import re
from collections.abc import Hashable, Iterable, Iterator
from functools import cache
from typing import NamedTuple

import pandas as pd

from workbench.errors import UserError
from workbench.profiling import quantities
from workbench.profiling.ncu import metrics
from workbench.text import one_line

EXPORT_AGAIN = "Give the .ncu-rep file, or export it with `LC_ALL=C ncu -i REPORT --csv --page raw --print-units base`."
_WHOLE_UNITS = {"ns", "nsecond", "byte", "byte/block", "cycle", "inst", "sector", "sectors", "request"}


class Cell(NamedTuple):
    launch: Hashable
    kernel: str
    label: str
    unit: str
    content: str | float
    """The value as a number, or as text that is parsed later with the file's own decimal mark."""
    line: int = 0


def cut_short(line: int) -> UserError:
    return UserError(f"the table breaks off at line {line}, so the file is truncated or damaged. {EXPORT_AGAIN}")


def launch_facts(grid: str, block: str, capability: str) -> Iterator[tuple[str, float]]:
    """Yields grid size, block size and compute capability as metrics, from texts such as "(256, 1, 1)" and "8.6"."""
    for name, text in ((metrics.GRID_SIZE, grid), (metrics.BLOCK_SIZE, block)):
        if sizes := re.fullmatch(r"[(\[]? *(\d{1,10}), +(\d{1,10}), +(\d{1,10})[)\]]?", text):
            yield name, float(math.prod(map(int, sizes.groups())))
    if version := quantities.number(capability.replace(",", "."), "."):
        yield from zip((metrics.MAJOR, metrics.MINOR), divmod(round(10 * version, 0), 10), strict=True)


class _Meaning(NamedTuple):
    metric: str
    base: str
    factor: float
    stand_in: str
    """The metric's name in the report, if it only approximates `metric`. It is empty otherwise."""


@cache
def _meaning(label: str, unit: str) -> _Meaning | None:
    base, factor = quantities.base_unit(unit)
    name = metrics.canonical(label, base)
    stand_in = label.lower() if "_" in label and name not in label.lower() else ""
    return _Meaning(name, base, factor, stand_in) if metrics.is_read(name) else None


def tidy(cells: Iterable[Cell]) -> pd.DataFrame:
    """Builds the DataFrame. If a launch has a metric twice, the first is kept, but an exact one beats a stand-in."""
    kernels: dict[Hashable, str] = {}
    gpus: dict[Hashable, str] = {}
    rows = []
    for cell in cells:
        kernels.setdefault(cell.launch, cell.kernel)
        if cell.label.lower() == metrics.GPU_NAME:
            gpus[cell.launch] = str(cell.content)
        elif meaning := _meaning(cell.label, cell.unit):
            rows.append(cell + meaning)
    if not kernels:
        raise UserError("it holds no kernel launch: it is truncated, or ncu's filters matched none. Profile again.")
    # Every launch counts as one call by default. These rows go last, so that a summary's own call count wins.
    rows += [Cell(*each, metrics.CALLS, "", 1.0) + _Meaning(metrics.CALLS, "", 1.0, "") for each in kernels.items()]

    table = pd.DataFrame(rows, columns=Cell._fields + _Meaning._fields)
    values = _numbers(
        table[table["content"].map(lambda content: isinstance(content, str))].drop_duplicates(
            ["content", "metric", "unit"]
        )
    )
    table["value"] = table["factor"] * [values.get(content, content) for content in table["content"]]
    table = table.dropna(subset="value")
    _check(table)

    numbers = {launch: number for number, launch in enumerate(kernels)}
    table = table.assign(
        gpu=[gpus.get(launch, "") for launch in table["launch"]],
        launch=[numbers[launch] for launch in table["launch"]],
        unit=table["base"],
    )
    table = table.sort_values(["launch", "stand_in"], kind="stable").drop_duplicates(["launch", "metric"])
    return table[["launch", "kernel", "gpu", "metric", "unit", "value"]].reset_index(drop=True)


def _quote(cell: pd.Series) -> str:
    return f'line {cell["line"]} gives {one_line(cell["label"], 80)} as "{one_line(str(cell["content"]), 40)}"'


def _numbers(printed: pd.DataFrame) -> dict[str, float]:
    """Parses each printed value, using the one decimal mark that fits the whole file."""
    texts = printed["content"].unique()
    readings = {mark: {text: quantities.number(text, mark) for text in texts} for mark in quantities.DECIMAL_MARKS}
    point, comma = (printed["content"].map(readings[mark]).astype(float) for mark in ".,")

    no_number = point.isna() & comma.isna() & ~printed["content"].map(quantities.means_unknown).astype(bool)
    if no_number.any():
        raise UserError(f"{_quote(printed[no_number].iloc[0])}, which is not a number. {EXPORT_AGAIN}")
    only = {".": printed[point.notna() & comma.isna()], ",": printed[comma.notna() & point.isna()]}
    marks = [mark for mark, cells in only.items() if len(cells)]
    if len(marks) == 2:
        raise UserError(
            f"it mixes decimal marks: {_quote(only['.'].iloc[0])}, and {_quote(only[','].iloc[0])}. {EXPORT_AGAIN}"
        )
    mark = marks[0] if marks else _mark_from_counts(printed[point.notna() & (point != comma)])
    return {text: math.nan if value is None else value for text, value in readings[mark].items()}


def _mark_from_counts(either_way: pd.DataFrame) -> str:
    """Infers the decimal mark from ambiguous values like 1,024: in an integer count, the mark separates thousands."""
    if either_way.empty:
        return "."
    launch_sizes = either_way["metric"].isin([metrics.GRID_SIZE, metrics.BLOCK_SIZE])
    counts = either_way["unit"].isin(_WHOLE_UNITS) & ~either_way["metric"].str.contains(r"\.avg|\.ratio")
    marks = {"." if "," in text else "," for text in either_way.loc[launch_sizes | counts, "content"]}
    if len(marks) != 1:
        raise UserError(
            f"{_quote(either_way.iloc[0])}, and nothing in the file shows whether that mark is a decimal mark or "
            f"separates thousands. {EXPORT_AGAIN}"
        )
    return marks.pop()


def _check(table: pd.DataFrame) -> None:
    required = table["metric"].map(metrics.required_unit)
    unitless = table[required.notna() & (required != table["base"]) & (table["value"] != 0)]
    if len(unitless):
        cell = unitless.iloc[0]
        unit = f'in the unknown unit "{one_line(cell["unit"], 40)}"' if cell["unit"] else "with no unit"
        raise UserError(f"{_quote(cell)} {unit}. {EXPORT_AGAIN}")
    impossible = table[(table["value"] < 0) | (table["value"] > 1e30)]
    if len(impossible):
        raise UserError(f"{_quote(impossible.iloc[0])}, which it cannot be. {EXPORT_AGAIN}")
