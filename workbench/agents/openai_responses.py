"""The wire format of OpenAI's Responses API."""

from collections.abc import Iterable, Sequence
from typing import Any

from openai.types.responses import Response, ResponseStreamEvent

from workbench.agents.conversation import Answered, Message, Replied, ToolCall
from workbench.agents.failure import ApiFailure
from workbench.agents.openai_chat import usage_of
from workbench.agents.stream import Stream, whole_characters


def items(messages: Sequence[Message]) -> list[dict[str, Any]]:
    found = []
    for each in messages:
        if isinstance(each, Replied):
            found += each.native
        elif isinstance(each, Answered):
            found.append({"type": "function_call_output", "call_id": each.call.id, "output": each.text})
        else:
            found.append({"role": "user", "content": each.text})
    return found


def read(events: Iterable[ResponseStreamEvent], stream: Stream) -> None:
    finished = []
    for event in events:
        if event.type == "response.output_text.delta" or event.type == "response.refusal.delta":
            stream.write(event.delta)
        elif event.type == "response.reasoning_summary_text.delta" or event.type == "response.reasoning_text.delta":
            stream.think(event.delta)
        elif event.type == "response.function_call_arguments.delta":
            stream.call(event.delta)
        elif event.type == "response.output_item.added" and event.item.type == "reasoning":
            stream.think("")
        elif event.type == "response.output_item.done":
            finished.append(event.item)
        elif (
            event.type == "response.completed" or event.type == "response.incomplete" or event.type == "response.failed"
        ):
            _read_end(event.response, event.type, event.response.output or finished, stream)
        elif event.type == "error":
            raise ApiFailure.from_body(event.to_dict(warnings=False))


def _read_end(response: Response, kind: str, output: list[Any], stream: Stream) -> None:
    if usage := response.usage and usage_of(response.usage.to_dict(warnings=False), "input", "output"):
        stream.usage = usage
    if kind == "response.failed":
        raise ApiFailure.from_body(response.error and response.error.to_dict(warnings=False))
    native = [whole_characters(item.to_dict(exclude_none=True, warnings=False)) for item in output]
    stream.calls = [
        ToolCall(id=item["call_id"], name=item["name"], arguments=item.get("arguments", ""))
        for item in native
        if item["type"] == "function_call"
    ]
    # Nothing is stored at the server, so reasoning can go back only with its content. The ids would then dangle.
    if any(
        item["type"] == "reasoning" and not (item.get("encrypted_content") or item.get("content")) for item in native
    ):
        native = [{key: item[key] for key in item if key != "id"} for item in native if item["type"] != "reasoning"]
    stream.native = native
    parts = [part for item in native if item["type"] == "message" for part in item.get("content", [])]
    filtered = response.incomplete_details and response.incomplete_details.reason == "content_filter"
    if filtered or any(part["type"] == "refusal" for part in parts):
        stream.end = "refused"
    else:
        stream.end = "truncated" if kind == "response.incomplete" else "complete"
