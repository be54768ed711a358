"""Turns a diff into numbered, syntax-highlighted lines, for both the terminal and the report."""

import difflib
import functools
import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any, Literal, NamedTuple

from pygments.lexers import CudaLexer, PythonLexer
from pygments.token import Comment, Keyword, Name, Number, Operator, String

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


def hunks(before: str, after: str) -> list[list[Line]]:
    """Returns the diff's hunks. It highlights whole files, because a hunk may begin inside a string."""
    old, new = _coloured(before), _coloured(after)
    found = []
    for group in difflib.SequenceMatcher(None, lines_of(before), lines_of(after)).get_grouped_opcodes(CONTEXT):
        lines = []
        for tag, i1, i2, j1, j2 in group:
            if tag == "equal":
                lines += [Line(" ", i + 1, j1 + i - i1 + 1, old[i]) for i in range(i1, i2)]
            else:
                lines += [Line("-", i + 1, None, old[i]) for i in range(i1, i2)]
                lines += [Line("+", None, j + 1, new[j]) for j in range(j1, j2)]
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
