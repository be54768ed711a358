"""Turns a diff into numbered, syntax-highlighted lines, for both the terminal and the report."""

import difflib
import functools
import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pygments.lexers import CudaLexer, PythonLexer
from pygments.token import Comment, Keyword, Name, Number, Operator, String

from workbench import bundle
from workbench.records import HotLine
from workbench.runs.changes import lines_of

CONTEXT = 3
Piece = tuple[str, str]
"""A token's kind (a key of `_KINDS`, or "") and its text."""
_KINDS = {
    "comment": (Comment,),
    "keyword": (Keyword, Operator.Word),
    "string": (String,),
    "number": (Number, Name.Builtin),
    "name": (Name.Function, Name.Class, Name.Decorator),
}
_CUDA_SOURCE = re.compile(r"""(\w*(?:"{3}|'{3}))(.*__(?:global|device)__.*)("{3}|'{3})""", re.DOTALL)


class Line(NamedTuple):
    sign: Literal[" ", "-", "+"]
    before: int | None
    after: int | None
    pieces: list[Piece]
    share: float = 0.0
    """The line's part of its kernel's time, if it is among the costliest."""


def shares_by_line(source: str, lines: Sequence[HotLine]) -> dict[int, float]:
    """Returns the shares by line of the whole text, in which files beside the kernel may come first."""
    main, helpers = bundle.part(source)
    starts = {Path(path).name: source.find(text) for path, text in helpers.items()} | {"": len(source) - len(main)}
    return {source.count("\n", 0, starts[e.file]) + e.line: e.share for e in lines if e.file in starts}


def hunks(
    before: str, after: str, hot_before: Sequence[HotLine] = (), hot_after: Sequence[HotLine] = ()
) -> list[list[Line]]:
    """Returns the diff's hunks. It highlights whole files, because a hunk may begin inside a string."""
    old, new = _coloured(before), _coloured(after)
    was, now = shares_by_line(before, hot_before), shares_by_line(after, hot_after)
    found = []
    for group in difflib.SequenceMatcher(None, lines_of(before), lines_of(after)).get_grouped_opcodes(CONTEXT):
        lines = []
        for tag, i1, i2, j1, j2 in group:
            if tag == "equal":
                lines += [Line(" ", i + 1, j + 1, old[i], now.get(j + 1, 0)) for j, i in enumerate(range(i1, i2), j1)]
            else:
                lines += [Line("-", i + 1, None, old[i], was.get(i + 1, 0)) for i in range(i1, i2)]
                lines += [Line("+", None, j + 1, new[j], now.get(j + 1, 0)) for j in range(j1, j2)]
        found.append(lines)
    return found


@functools.lru_cache(maxsize=8)
def _coloured(source: str) -> list[list[Piece]]:
    lines: list[list[Piece]] = [[]]
    for kind, run in groupby(_pieces(source), key=lambda piece: piece[0]):
        for place, part in enumerate("".join(text for _, text in run).split("\n")):
            lines += [[]] * bool(place)
            lines[-1] += [(kind, part)] * bool(part)
    return lines


def _pieces(source: str) -> Iterator[Piece]:
    """Lexes Python source. A string that holds a CUDA candidate's kernel is lexed as CUDA."""
    for is_string, run in groupby(_lexed(PythonLexer(), source), key=lambda piece: piece[0] == "string"):
        pieces = list(run)
        if is_string and (cuda := _CUDA_SOURCE.fullmatch("".join(text for _, text in pieces))):
            pieces = [("string", cuda[1]), *_lexed(CudaLexer(), cuda[2]), ("string", cuda[3])]
        yield from pieces


def _lexed(lexer: Any, source: str) -> Iterator[Piece]:
    return ((_kind(token), text) for _, token, text in lexer.get_tokens_unprocessed(source))


@functools.cache
def _kind(token: Any) -> str:
    return next((kind for kind, tokens in _KINDS.items() if any(token in each for each in tokens)), "")
