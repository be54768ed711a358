"""Streams a model's reply from Anthropic's Messages API."""

import json
from typing import Any

import anthropic
from anthropic.types import MessageDeltaUsage, RawMessageStreamEvent
from anthropic.types import Usage as MessageUsage

from workbench.agents.endpoint import Endpoint
from workbench.agents.failure import ApiFailure
from workbench.agents.profiles import DEFAULT_OUTPUT_TOKENS, ModelProfile
from workbench.agents.protocol import Prompt
from workbench.agents.stream import Stream
from workbench.records import Usage

_COUNTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens", "output_tokens")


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

    def ask(self, request: Prompt, stream: Stream) -> None:
        options: dict[str, Any] = {}
        if effort := self._profile.reasoning_effort:
            options = {"thinking": {"type": "adaptive", "display": "summarized"}, "output_config": {"effort": effort}}
        counts = dict.fromkeys(_COUNTS, 0)
        try:
            with self._client.messages.create(
                model=self._profile.model,
                max_tokens=self._profile.max_output_tokens or DEFAULT_OUTPUT_TOKENS,
                system=[{"type": "text", "text": request.system, "cache_control": {"type": "ephemeral"}}],
                messages=[{"role": "user", "content": request.prompt}],
                stream=True,
                **options,
            ) as events:
                for event in events:
                    _read_event(event, counts, stream)
        except anthropic.APIStatusError as error:
            raise ApiFailure.from_body(error.body, error.status_code, error.response.headers) from None
        except (anthropic.APIError, json.JSONDecodeError, UnicodeDecodeError) as error:
            raise ApiFailure.from_connection(error) from None


def _read_event(event: RawMessageStreamEvent, counts: dict[str, int], stream: Stream) -> None:
    if event.type == "message_start":
        _count(event.message.usage, counts, stream)
    elif event.type == "content_block_start" and event.content_block.type in ("thinking", "redacted_thinking"):
        stream.think("")
    elif event.type == "content_block_delta":
        if event.delta.type == "thinking_delta":
            stream.think(event.delta.thinking)
        elif event.delta.type == "text_delta":
            stream.write(event.delta.text)
    elif event.type == "message_delta":
        _count(event.usage, counts, stream)
        if event.delta.stop_reason in ("max_tokens", "model_context_window_exceeded"):
            stream.end = "truncated"
        elif event.delta.stop_reason:
            stream.end = "refused" if event.delta.stop_reason == "refusal" else "complete"


def _count(usage: MessageUsage | MessageDeltaUsage | None, counts: dict[str, int], stream: Stream) -> None:
    if usage is None:
        return
    # Counts are cumulative, and a later event may leave out those that have not changed.
    counts.update({name: count for name in _COUNTS if (count := getattr(usage, name, None))})
    uncached, read, written, output = counts.values()
    stream.usage = Usage(
        input_tokens=uncached + read + written, cache_read_tokens=read, cache_write_tokens=written, output_tokens=output
    )
