"""Reads the final message, the token counts and the cost from the output of a coding agent such as Claude Code."""

import contextlib
import json
from collections.abc import Callable, Iterator
from typing import Any, Literal

from workbench.records import Record, Usage

Output = Literal["text", "claude-code", "codex"]


class Printed(Record):
    note: str = ""
    usage: Usage | None = None
    model: str | None = None
    """The model whose prices give the cost, if the client has not stated one."""
    failure: str | None = None


def read_output(kind: Output, text: str) -> Printed:
    try:
        return _READERS[kind](text)
    except (ValueError, TypeError, AttributeError, KeyError):
        return Printed(failure=f"its output is not in the form that {kind} documents")


def _events(text: str) -> Iterator[dict[str, Any]]:
    """Yields the JSON objects in `text`, which is one JSON value or JSON Lines mixed with warnings."""
    for piece in [text, *text.splitlines()]:
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(piece)
            yield from (each for each in (value if isinstance(value, list) else [value]) if isinstance(each, dict))
            if piece is text:
                return


def _claude_code(text: str) -> Printed:
    """Reads Claude Code's result. If it was stopped before that, its messages so far still give their tokens."""
    events = list(_events(text))
    results = [event for event in events if event.get("type") == "result"]
    messages = {event["message"]["id"]: event["message"] for event in events if event.get("type") == "assistant"}
    if messages and not results:
        usage = Usage.total([_claude_usage(each.get("usage"), None) for each in messages.values()])
        return Printed(usage=usage, model=[*messages.values()][-1].get("model"), failure="it gave no result")
    *_, result = results
    note, failed = result.get("result") or "", result.get("is_error") or result["subtype"] != "success"
    usage = _claude_usage(result.get("usage"), result.get("total_cost_usd"))
    return Printed(note=note, usage=usage, failure=(note or result["subtype"]) if failed else None)


def _claude_usage(counts: Any, cost_usd: float | None) -> Usage:
    counts = counts or {}
    read, written = (counts.get(f"cache_{name}_input_tokens") or 0 for name in ("read", "creation"))
    return Usage(
        input_tokens=(counts.get("input_tokens") or 0) + read + written,
        cache_read_tokens=read,
        cache_write_tokens=written,
        output_tokens=counts.get("output_tokens") or 0,
        cost_usd=cost_usd,
    )


def _codex(text: str) -> Printed:
    """Reads Codex's JSON events. An `error` event alone is no failure, because Codex reports retries that way too."""
    note, usage = "", None
    failure: str | None = "it completed no turn"
    for event in _events(text):
        match event:
            case {"type": "item.completed", "item": {"type": "agent_message", "text": str(message)}}:
                note = message
            case {"type": "turn.completed", "usage": dict(counts)}:
                usage = Usage(
                    input_tokens=counts.get("input_tokens") or 0,
                    cache_read_tokens=counts.get("cached_input_tokens") or 0,
                    cache_write_tokens=counts.get("cache_write_input_tokens") or 0,
                    output_tokens=counts.get("output_tokens") or 0,
                    cost_usd=None,
                )
                failure = None
            case {"type": "turn.failed", "error": {"message": str(message)}}:
                failure = message
            case {"type": "error", "message": str(message)} if failure:
                failure = message
    return Printed(note=note, usage=usage, failure=failure)


_READERS: dict[Output, Callable[[str], Printed]] = {
    "text": lambda text: Printed(note=text),
    "claude-code": _claude_code,
    "codex": _codex,
}
