"""The record of one round's conversation with an agent. It is saved entry by entry, so that a kill loses nothing."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter

from workbench.records import Record, Usage
from workbench.text import fenced, format_cost

End = Literal["complete", "truncated", "refused", "too_long", "only_thinking"]


class ToolCall(Record):
    id: str
    name: str
    arguments: str
    """The arguments as the model wrote them, which should be a JSON object."""


class Opened(Record):
    """Begins a conversation, or begins it again. What was spent before it still counts."""

    entry: Literal["opened"] = "opened"
    agent: str
    hint: str | None
    batch: int
    parent: int | None
    redesign: bool
    system: str
    prompt: str
    source: str


class Spent(Record):
    """What one attempt has cost so far, whether or not it succeeds. A later entry for it replaces this one."""

    entry: Literal["spent"] = "spent"
    attempt: int
    usage: Usage = Usage()
    seconds: float = 0.0
    failure: str = ""


class Replied(Record):
    entry: Literal["replied"] = "replied"
    attempt: int
    text: str
    end: End
    calls: list[ToolCall] = []
    native: list[dict[str, Any]] = []
    """The reply as its API wants it back, with its signed or encrypted thinking. It is never published."""


class Answered(Record):
    entry: Literal["answered"] = "answered"
    call: ToolCall
    text: str
    is_error: bool = False
    seconds: float = 0.0
    source: str | None = None
    """The working file, if the call changed it."""
    speed: float | None = None
    """How fast `bench` found the working file. Higher is faster."""


class Told(Record):
    """A message to the model that answers no tool call."""

    entry: Literal["told"] = "told"
    text: str
    seconds: float = 0.0


class Edited(Record):
    """A change to the working file that came as a fenced block, or by a coding agent's own editor."""

    entry: Literal["edited"] = "edited"
    source: str


Message = Replied | Answered | Told
Entry = Opened | Spent | Replied | Answered | Told | Edited
ENTRY: TypeAdapter[Entry] = TypeAdapter(Annotated[Entry, Field(discriminator="entry")])


def spending(entries: Sequence[Entry]) -> dict[int, Spent]:
    return {each.attempt: each for each in entries if isinstance(each, Spent)}


def usage_of(entries: Sequence[Entry]) -> Usage:
    return Usage.total([each.usage for each in spending(entries).values()])


def seconds_of(entries: Sequence[Entry]) -> float:
    tools = (each for each in entries if isinstance(each, Answered | Told))
    return sum(each.seconds for each in spending(entries).values()) + sum(each.seconds for each in tools)


def transcript(entries: Sequence[Entry], last_words: str = "") -> str:
    """Returns the conversation as Markdown, for reply.md. A single reply stands as it was written."""
    spent, messages = spending(entries), [each for each in entries if isinstance(each, Message)]
    if len(spent) <= 1 and all(isinstance(each, Replied) and not each.calls for each in messages):
        return "".join(each.text for each in messages) + last_words
    parts, turn = [], 0
    for each in entries:
        match each:
            case Spent() if each is spent[each.attempt] and each.failure:
                parts += [f"## A failed attempt ({_cost(each.usage)})", fenced(each.failure, "text")]
            case Replied():
                turn += 1
                ending = "" if each.end == "complete" else f", {each.end}"
                parts += [f"## Turn {turn} ({_cost(spent[each.attempt].usage)}{ending})", each.text.strip()]
            case Answered():
                parts += [fenced(f"{each.call.name} {each.call.arguments}", "text"), fenced(each.text, "text")]
            case Told():
                parts += ["The workbench answered:", fenced(each.text, "text")]
    return "\n\n".join(filter(None, [*parts, last_words])) + "\n"


def _cost(usage: Usage) -> str:
    return f"{usage.input_tokens:,} tokens in, {usage.output_tokens:,} out, cost {format_cost(usage.cost_usd)}"
