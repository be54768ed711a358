"""Streams a model's reply from Anthropic's Messages API."""

import json
from typing import Any

import anthropic
from anthropic.types import MessageDeltaUsage, RawMessageStreamEvent
from anthropic.types import Usage as MessageUsage

from workbench.agents import tools
from workbench.agents.conversation import Answered, Replied, ToolCall
from workbench.agents.endpoint import Endpoint
from workbench.agents.failure import ApiFailure
from workbench.agents.profiles import DEFAULT_OUTPUT_TOKENS, ModelProfile
from workbench.agents.stream import ModelRequest, Stream, whole_characters
from workbench.records import Usage

_COUNTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens", "output_tokens")
_DELTAS = {"text_delta": "text", "thinking_delta": "thinking", "signature_delta": "signature"}
_DELTAS |= {"input_json_delta": "partial_json"}
_CACHED: Any = {"type": "ephemeral"}


class AnthropicApi:
    def __init__(self, profile: ModelProfile, endpoint: Endpoint) -> None:
        self._profile = profile
        headers: dict[str, Any] = {name: value or anthropic.omit for name, value in endpoint.headers.items()}
        self._client = anthropic.Anthropic(
            api_key=endpoint.key,
            base_url=endpoint.url,
            default_headers=headers,
            max_retries=0,  # The SDK's retries are silent and stop once a stream has begun.
            open_telemetry=False,
            http_client=anthropic.DefaultHttpxClient(trust_env=not endpoint.loopback),
        )

    def ask(self, request: ModelRequest, stream: Stream) -> None:
        options: dict[str, Any] = {}
        if effort := self._profile.reasoning_effort:
            options = {"thinking": {"type": "adaptive", "display": "summarized"}, "output_config": {"effort": effort}}
        if request.offers_tools:
            options["tools"] = [
                {"name": name, "description": about, "input_schema": schema} for name, about, schema in tools.schemas()
            ]
        counts, blocks = dict.fromkeys(_COUNTS, 0), dict[int, dict[str, Any]]()
        try:
            with (
                self._client.messages.create(
                    model=self._profile.model,
                    max_tokens=request.max_output_tokens or DEFAULT_OUTPUT_TOKENS,
                    system=[{"type": "text", "text": request.system, "cache_control": _CACHED}],
                    messages=_messages(request),
                    stream=True,
                    timeout=stream.timeout_s,
                    **options,
                ) as events,
                stream.watching(events.response),
            ):
                for event in events:
                    _read_event(event, counts, blocks, stream)
        except anthropic.APIStatusError as error:
            raise ApiFailure.from_body(error.body, error.status_code, error.response.headers) from None
        except (anthropic.APIError, json.JSONDecodeError, UnicodeDecodeError) as error:
            raise ApiFailure.from_connection(error) from None
        finally:
            _keep(list(map(whole_characters, blocks.values())), stream)


def _messages(request: ModelRequest) -> list[Any]:
    messages: list[dict[str, Any]] = [{"role": "user", "content": [{"type": "text", "text": request.prompt}]}]
    for each in request.messages:
        if isinstance(each, Replied):
            messages += [{"role": "assistant", "content": each.native}, {"role": "user", "content": []}]
        elif isinstance(each, Answered):
            result = {"tool_use_id": each.call.id, "content": each.text, "is_error": each.is_error}
            messages[-1]["content"].append({"type": "tool_result", **result})
        else:
            messages[-1]["content"].append({"type": "text", "text": each.text})
    if request.offers_tools:  # Another turn is likely, and it will read all this from the cache.
        messages[-1]["content"][-1]["cache_control"] = _CACHED
    elif not request.messages:
        messages[0]["content"] = request.prompt
    return messages


def _read_event(
    event: RawMessageStreamEvent, counts: dict[str, int], blocks: dict[int, dict[str, Any]], stream: Stream
) -> None:
    if event.type == "message_start":
        _count(event.message.usage, counts, stream)
    elif event.type == "content_block_start":
        blocks[event.index] = event.content_block.to_dict(exclude_none=True, warnings=False)
        if event.content_block.type in ("thinking", "redacted_thinking"):
            stream.think("")
    elif event.type == "content_block_delta" and (field := _DELTAS.get(event.delta.type)):
        piece, block = getattr(event.delta, field), blocks.setdefault(event.index, {"type": "text"})
        block[field] = block.pop(field, "") + piece
        {"text": stream.write, "partial_json": stream.call}.get(field, stream.think)(piece)
    elif event.type == "message_delta":
        if event.delta.stop_reason in ("max_tokens", "model_context_window_exceeded"):
            stream.end = "truncated"
        elif event.delta.stop_reason:
            stream.end = "refused" if event.delta.stop_reason == "refusal" else "complete"
        _count(event.usage, counts, stream)


def _keep(blocks: list[dict[str, Any]], stream: Stream) -> None:
    """Keeps the reply's blocks for the next turn. Thinking must go back unchanged, and an empty text must not."""
    for block in blocks:
        if block["type"] == "tool_use":
            arguments = block.pop("partial_json", "") or json.dumps(block.get("input") or {})
            stream.calls.append(ToolCall(id=block["id"], name=block["name"], arguments=arguments))
            block["input"] = tools.arguments_of(stream.calls[-1])
    stream.native = [block for block in blocks if block["type"] != "text" or block.get("text", "").strip()]


def _count(usage: MessageUsage | MessageDeltaUsage | None, counts: dict[str, int], stream: Stream) -> None:
    if usage is None:
        return
    # Counts are cumulative, and a later event may leave out those that have not changed.
    counts.update({name: count for name in _COUNTS if (count := getattr(usage, name, None))})
    uncached, read, written, output = counts.values()
    cached = {"cache_read_tokens": read, "cache_write_tokens": written}
    stream.count(Usage(input_tokens=uncached + read + written, output_tokens=output, cost_usd=None, **cached))
