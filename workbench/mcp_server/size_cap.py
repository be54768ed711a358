"""Cuts a tool's result down to what a client takes. Claude Code swaps one of over 25,000 tokens for a file."""

import json
from collections.abc import Iterator
from typing import Any

from workbench.text import shorten

MAX_CHARACTERS = 40_000
"""Machine code and figures take about two characters a token."""
_CUT = "Its middle was cut to fit. The `workbench` command of the same name prints all of it."


def fitted(result: dict[str, Any]) -> dict[str, Any]:
    """Shortens the longest texts and lists until the result fits, and names each under `cut`."""
    while (excess := _size(result) - MAX_CHARACTERS) > 0:
        holder, key = max(_places(result), key=lambda place: _size(place[0][place[1]]))
        value = holder[key]
        kept = max(0.5, 1 - 1.1 * excess / _size(value))
        if isinstance(value, str):
            holder[key] = shorten(value, int(len(value) * kept) - 50)
        else:
            half = int(len(value) * kept) // 2
            holder[key] = value[:half] + value[len(value) - half :]
        result["cut"] = result.get("cut", {}) | {key: _CUT}
    return result


def _size(value: Any) -> int:
    return len(json.dumps(value, indent=2))


def _places(holder: dict[str, Any]) -> Iterator[tuple[dict[str, Any], str]]:
    """Yields what can be shortened. A list is left whole if one of its items holds most of it."""
    for key, value in holder.items():
        if isinstance(value, dict):
            yield from _places(value)
        elif isinstance(value, list) and (
            large := [e for e in value if isinstance(e, dict) and _size(e) > MAX_CHARACTERS / 2]
        ):
            yield from (place for each in large for place in _places(each))
        elif isinstance(value, str | list):
            yield holder, key
