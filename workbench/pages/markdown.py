"""Writes Markdown, escaping text from a user or a model so that it is not read as markup."""

import re
from collections.abc import Sequence

from workbench.records import Table
from workbench.text import printable

_MARKUP = re.compile(r"[\\`*\[\]<>|&#~$!@]|(?<!\w)_|_(?!\w)|:(?=//)|(?<=www)\.")


def escaped(value: str) -> str:
    """Returns text from a model or a user as one line, with all Markdown markup escaped."""
    return _MARKUP.sub(r"\\\g<0>", " ".join(printable(value).split()))


def prose(paragraph: str) -> str:
    """Escapes like `escaped`, but leaves inline code spans alone, since Markdown shows them verbatim."""
    parts = re.split(r"(?<![^\s(])(`[^`<>]+`)(?![^\s.,;:)])", " ".join(printable(paragraph).split()))
    return "".join(part if place % 2 else _MARKUP.sub(r"\\\g<0>", part) for place, part in enumerate(parts))


def markdown_table(table: Table, first_column: Sequence[str] = ()) -> str:
    """Returns a Markdown table of escaped cells. `first_column` is raw Markdown that replaces each row's first cell."""
    headings, rows = table
    lines = [[escaped(cell) for cell in row] for row in (headings, *rows)]
    for line, cell in zip(lines[1:], first_column, strict=False):
        line[0] = cell
    return "\n".join("| " + " | ".join(line) + " |" for line in (lines[0], ["---"] * len(headings), *lines[1:]))
