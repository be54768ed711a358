"""The tidy frame that every form of report becomes: `launch`, `kernel`, `gpu`, `metric`, `unit`, `value`.

Values are in base units. A metric that a launch lacks, or has as n/a, has no row.
"""

import math
import re
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

import pandas as pd

from workbench.errors import UserError
from workbench.profiling.ncu import metrics, quantities
from workbench.text import one_line

EXPORT_AGAIN = "Give the .ncu-rep file, or export it with `LC_ALL=C ncu -i REPORT --csv --page raw --print-units base`."
_WHOLE_UNITS = {"ns", "nsecond", "byte", "byte/block", "cycle", "inst", "sector", "sectors", "request"}


class Cell(NamedTuple):
    launch: Hashable
    kernel: str
    label: str
    unit: str
    content: str | float
    """Text is read by the file's own decimal mark."""
    line: int = 0


def cut_short(line: int) -> UserError:
    return UserError(f"the table breaks off at line {line}, so the file is truncated or damaged. {EXPORT_AGAIN}")


def launch_facts(grid: str, block: str, capability: str) -> Iterator[tuple[str, float]]:
    """The metrics that a launch's heading gives, from texts such as "(256, 1, 1)" and "8.6"."""
    for name, text in ((metrics.GRID_SIZE, grid), (metrics.BLOCK_SIZE, block)):
        if sizes := re.fullmatch(r"[(\[]? *(\d+), +(\d+), +(\d+)[)\]]?", text):
            yield name, float(math.prod(map(int, sizes.groups())))
    # A spreadsheet saves 8.0 as 8.
    if version := re.fullmatch(r"(\d\d?)(?:[.,](\d)0*)?", capability):
        yield metrics.MAJOR, float(version[1])
        yield metrics.MINOR, float(version[2] or 0)


def tidy(cells: Iterable[Cell]) -> pd.DataFrame:
    """Where a launch has a metric twice, the first is kept."""
    table = pd.DataFrame(list(cells), columns=Cell._fields).astype({"content": object})
    if table.empty:
        raise UserError("it holds no kernel launch. Check that the program ran a kernel that ncu's filters match.")
    table["launch"] = pd.factorize(table["launch"])[0]
    table = table.merge(_meanings(table), on=["label", "unit"], how="left")
    names = table[table["metric"] == metrics.GPU_NAME].drop_duplicates("launch").set_index("launch")["content"]
    table["gpu"] = table["launch"].map(names).fillna("")

    printed = table[table["content"].map(lambda content: isinstance(content, str))]
    values = _numbers(printed.drop_duplicates(["content", "metric", "unit"]))
    table["value"] = table["content"].map(lambda content: values.get(content, content)).astype(float) * table["factor"]
    _check(table[table["read"] & table["value"].notna()])

    known = table.dropna(subset="value").drop_duplicates(["launch", "metric"])
    if known.empty:
        raise UserError("every metric in it is n/a. Check the names with `ncu --query-metrics`, and profile again.")
    # A launch is still a call when nothing else is known of it.
    calls = table.drop_duplicates("launch").assign(metric=metrics.CALLS, base="", value=1.0)
    whole = pd.concat([known, calls]).drop_duplicates(["launch", "metric"]).sort_values("launch", kind="stable")
    return whole.assign(unit=whole["base"])[["launch", "kernel", "gpu", "metric", "unit", "value"]].reset_index(
        drop=True
    )


def _meanings(table: pd.DataFrame) -> pd.DataFrame:
    rows = []
    for label, unit in table[["label", "unit"]].drop_duplicates().itertuples(index=False):
        base, factor = quantities.base_unit(unit)
        name = metrics.canonical(label, base)
        rows.append((label, unit, name, base, factor, metrics.is_read(name)))
    return pd.DataFrame(rows, columns=["label", "unit", "metric", "base", "factor", "read"])


def _quote(cell: pd.Series) -> str:
    return f'line {cell["line"]} gives {one_line(cell["label"], 80)} as "{one_line(str(cell["content"]), 40)}"'


def _numbers(printed: pd.DataFrame) -> dict[str, float]:
    """The value of each text, by the one decimal mark that fits the whole file."""
    texts = printed["content"].unique()
    readings = {mark: {text: quantities.number(text, mark) for text in texts} for mark in quantities.DECIMAL_MARKS}
    # A metric with no unit may be a list or a version, so it says nothing about the decimal mark.
    evidence = printed[printed["read"] | (printed["unit"] != "")]
    point, comma = (evidence["content"].map(readings[mark]).astype(float) for mark in ".,")

    no_number = evidence["read"] & point.isna() & comma.isna() & ~evidence["content"].map(quantities.means_unknown)
    if no_number.any():
        raise UserError(f"{_quote(evidence[no_number].iloc[0])}, which is not a number. {EXPORT_AGAIN}")
    only = {".": evidence[point.notna() & comma.isna()], ",": evidence[comma.notna() & point.isna()]}
    marks = [mark for mark, cells in only.items() if len(cells)]
    if len(marks) == 2:
        raise UserError(
            f"it mixes decimal marks: {_quote(only['.'].iloc[0])}, and {_quote(only[','].iloc[0])}. {EXPORT_AGAIN}"
        )
    mark = marks[0] if marks else _mark_from_counts(evidence[point.notna() & (point != comma)])
    return {text: math.nan if value is None else value for text, value in readings[mark].items()}


def _mark_from_counts(either_way: pd.DataFrame) -> str:
    """Each of these is like 1,024, which is in the thousands if it counts whole things."""
    if either_way.empty:
        return "."
    launch_sizes = either_way["metric"].isin([metrics.GRID_SIZE, metrics.BLOCK_SIZE])
    counts = either_way["unit"].isin(_WHOLE_UNITS) & ~either_way["metric"].str.contains(r"\.avg|ratio|Av|Cycles Per")
    marks = {"." if "," in text else "," for text in either_way.loc[launch_sizes | counts, "content"]}
    if len(marks) != 1:
        raise UserError(
            f"{_quote(either_way.iloc[0])}, and nothing in the file shows whether that mark is a decimal mark or "
            f"separates thousands. {EXPORT_AGAIN}"
        )
    return marks.pop()


def _check(read: pd.DataFrame) -> None:
    required = read["metric"].map(metrics.required_unit)
    unitless = read[required.notna() & (required != read["base"]) & (read["value"] != 0)]
    if len(unitless):
        cell = unitless.iloc[0]
        unit = f'in the unknown unit "{one_line(cell["unit"], 40)}"' if cell["unit"] else "with no unit"
        raise UserError(f"{_quote(cell)} {unit}. {EXPORT_AGAIN}")
    impossible = read[(read["value"] < 0) | (read["value"] > 1e30)]
    if len(impossible):
        raise UserError(f"{_quote(impossible.iloc[0])}, which it cannot be. {EXPORT_AGAIN}")
