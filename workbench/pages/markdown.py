"""Markdown in which a user's or a model's words stay text."""

import re
from collections.abc import Sequence

from workbench.records import Table
from workbench.text import printable

_MARKUP = re.compile(r"[\\`*\[\]<>|&#~$!@]|(?<!\w)_|_(?!\w)|:(?=//)|(?<=www)\.")


def escaped(value: str) -> str:
    """Words from a model or a user, as one line in which Markdown finds no markup."""
    return _MARKUP.sub(r"\\\g<0>", " ".join(printable(value).split()))


def prose(paragraph: str) -> str:
    """As `escaped`, but for `code`, which Markdown shows as it is written."""
    parts = re.split(r"(?<![^\s(])(`[^`<>]+`)(?![^\s.,;:)])", " ".join(printable(paragraph).split()))
    return "".join(part if place % 2 else _MARKUP.sub(r"\\\g<0>", part) for place, part in enumerate(parts))


def markdown_table(table: Table, first_column: Sequence[str] = ()) -> str:
    """`first_column` is Markdown that takes the place of the rows' first cells."""
    headings, rows = table
    lines = [[escaped(cell) for cell in row] for row in (headings, *rows)]
    for line, cell in zip(lines[1:], first_column, strict=False):
        line[0] = cell
    return "\n".join("| " + " | ".join(line) + " |" for line in (lines[0], ["---"] * len(headings), *lines[1:]))
