"""Reads a Chrome trace's JSON a few megabytes at a time."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from workbench.errors import UserError

CHUNK_CHARACTERS = 2**20
MAX_VALUE_CHARACTERS = 2**25
TRUNCATED = "it ends in the middle, so it is truncated. Copy it again, or let the profiler finish writing it."
_DECODER = json.JSONDecoder(strict=False)  # Kineto leaves control characters in names.
_SPACE = re.compile(r"[\s,]*")
_NEXT_EVENT = re.compile(r"\}\s*,\s*\{")
_DECIMAL_COMMA = re.compile(r'((?<!\\)"\s*:\s*-?\d+),(?=\d)')
_ESCAPE = re.compile(r'(\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4}))|\\')


class TraceStream:
    """Yields a trace's events in batches. After the last batch, `header` holds all the other top-level keys."""

    def __init__(self, file: TextIO) -> None:
        self.header: dict[str, Any] = {}
        self._file, self._text, self._at, self._lines_dropped = file, "", 0, 0

    def batches(self) -> Iterator[list[Any]]:
        try:
            yield from self._events() if self._peek() == "[" else self._object()
        except RecursionError:
            raise UserError(
                "its JSON is nested past the limit of about 1,000 levels, as no profiler's is. Export it again."
            ) from None
        if self._peek(may_end=True):
            raise self._damaged("more follows the trace's end", self._at)

    def _object(self) -> Iterator[list[Any]]:
        self._expect("{")
        while self._peek() != "}":
            key = self._value()
            self._expect(":")
            if key == "traceEvents":
                yield from self._events()
            else:
                self.header[str(key)] = self._value()
        self._expect("}")

    def _events(self) -> Iterator[list[Any]]:
        self._expect("[")
        while self._peek() != "]":
            self._read(CHUNK_CHARACTERS)
            yield self._many() or self._one_by_one()
        self._expect("]")

    def _many(self) -> list[Any]:
        """Parses the buffer in one go, up to the last apparent event boundary. Returns [] if that does not parse."""
        ends = [found.start() + 1 for found in _NEXT_EVENT.finditer(self._text, max(self._at, len(self._text) - 2**14))]
        try:
            events, length = _DECODER.raw_decode(f"[{self._text[self._at : max(ends, default=0)]}]")
        except ValueError:
            return []
        self._at += length - 2
        return events

    def _one_by_one(self) -> list[Any]:
        events, text = [], self._text
        while self._text is text and self._peek() != "]":
            events.append(self._value())
        return events

    def _value(self) -> Any:
        self._peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                cut_off = error.pos > len(self._text) - 16 or error.msg.startswith("Unterminated")
                if cut_off and not self._grow():
                    raise UserError(TRUNCATED) from None
                if not cut_off:
                    self._repair(error)
            except ValueError:
                raise self._damaged("a number is too long", self._at) from None
            else:
                # A number at the very end may go on in the next chunk.
                if end < len(self._text) - 2 or not isinstance(value, int | float) or not self._grow():
                    self._at = end
                    return value

    def _repair(self, error: json.JSONDecodeError) -> None:
        """Fixes what Kineto writes wrongly: decimal commas in some locales, and Windows paths' single backslashes."""
        if self._text[error.pos - 1 : error.pos] == "," and self._text[error.pos].isdigit():
            repaired, count = _DECIMAL_COMMA.subn(r"\1.", self._text[self._at :])
            if count:
                self._text = self._text[: self._at] + repaired
                return
        if "escape" not in error.msg:
            raise self._damaged(error.msg, error.pos) from None
        end = max(error.pos + 1, self._text.rfind('"') + 1)
        repaired = _ESCAPE.sub(lambda found: found[1] or "/", self._text[self._at : end])
        self._text = self._text[: self._at] + repaired + self._text[end:]

    def _grow(self) -> bool:
        held = len(self._text) - self._at
        if held > MAX_VALUE_CHARACTERS:
            raise UserError(f"one value in it is past the limit of {MAX_VALUE_CHARACTERS >> 20} MiB. Export it again.")
        return self._read(max(held, CHUNK_CHARACTERS))

    def _read(self, count: int) -> bool:
        if more := self._file.read(count):
            self._lines_dropped += self._text.count("\n", 0, self._at)
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _peek(self, may_end: bool = False) -> str:
        while True:
            self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text):
                return self._text[self._at]
            if not self._read(CHUNK_CHARACTERS):
                if may_end:
                    return ""
                raise UserError(TRUNCATED)

    def _expect(self, character: str) -> None:
        if self._peek() != character:
            raise self._damaged(f"expected {character}", self._at)
        self._at += 1

    def _damaged(self, why: str, at: int) -> UserError:
        line = self._lines_dropped + self._text.count("\n", 0, at) + 1
        return UserError(f"its JSON is damaged at line {line} ({why}). Export it again.")
