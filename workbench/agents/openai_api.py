"""Streams a reply from OpenAI's Responses API (the hosted service) or Chat Completions API (local servers)."""

import hashlib
import json
import re
from typing import Any

import openai
from openai.types.chat import ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent

from workbench.agents.endpoint import Endpoint
from workbench.agents.failure import ApiFailure
from workbench.agents.profiles import DEFAULT_OUTPUT_TOKENS, ModelProfile
from workbench.agents.protocol import Prompt
from workbench.agents.stream import Stream
from workbench.records import Usage


class OpenAiApi:
    def __init__(self, profile: ModelProfile, endpoint: Endpoint) -> None:
        self._profile = profile
        self._hosted = endpoint.hosted
        self._chat = profile.api == "chat" if profile.api else not endpoint.hosted
        # Any other server knows its own context length, and may reject a token limit that exceeds it.
        self._limit = profile.max_output_tokens or (DEFAULT_OUTPUT_TOKENS if endpoint.hosted else None)
        # Some servers reject the request for token counts, and some accounts may not see summaries of reasoning.
        self._extras = {"stream_options"} if self._chat else {"reasoning.summary"}
        headers: dict[str, Any] = {name: value or openai.omit for name, value in endpoint.headers.items()}
        self._client = openai.OpenAI(
            api_key=endpoint.key,
            base_url=endpoint.url,
            default_headers=headers,
            max_retries=0,  # The SDK's retries stop once a stream has begun.
            http_client=openai.DefaultHttpxClient(trust_env=not endpoint.loopback),
        )

    def ask(self, request: Prompt, stream: Stream) -> None:
        try:
            (self._ask_chat if self._chat else self._ask_responses)(request, stream)
        except openai.APIStatusError as error:
            failure = ApiFailure.from_body(error.body, error.status_code, error.response.headers)
            rejected = set(filter(failure.rejects, self._extras))
            if not rejected:
                raise failure from None
            self._extras -= rejected
            self.ask(request, stream)
        except (openai.APIConnectionError, json.JSONDecodeError, UnicodeDecodeError) as error:
            raise ApiFailure.from_connection(error) from None
        except openai.APIError as error:
            raise ApiFailure.from_body(error.body) from None

    def _ask_responses(self, request: Prompt, stream: Stream) -> None:
        system: dict[str, Any] = {"type": "input_text", "text": request.system}
        options = self._cache_key(request)
        if self._hosted and _has_cache_breakpoints(self._profile.model):
            # Only the system text repeats, so only it is worth the price of a write to the cache.
            system["prompt_cache_breakpoint"] = {"mode": "explicit"}
            options["prompt_cache_options"] = {"mode": "explicit"}
        if effort := self._profile.reasoning_effort:
            summary = {"summary": "auto"} if "reasoning.summary" in self._extras else {}
            options["reasoning"] = {"effort": effort, **summary}
        messages: list[Any] = [{"role": "developer", "content": [system]}, {"role": "user", "content": request.prompt}]
        with self._client.responses.create(
            model=self._profile.model,
            input=messages,
            max_output_tokens=self._limit or openai.omit,
            store=False,
            stream=True,
            **options,
        ) as events:
            for event in events:
                _read_event(event, stream)

    def _ask_chat(self, request: Prompt, stream: Stream) -> None:
        options = self._cache_key(request)
        if self._limit:
            # Hosted reasoning models refuse `max_tokens`; `transformers serve` does not know the newer name.
            options["max_completion_tokens" if self._hosted else "max_tokens"] = self._limit
        if "stream_options" in self._extras:
            options["stream_options"] = {"include_usage": True}
        with self._client.chat.completions.create(
            model=self._profile.model,
            messages=[{"role": "system", "content": request.system}, {"role": "user", "content": request.prompt}],
            reasoning_effort=self._profile.reasoning_effort or openai.omit,
            stream=True,
            **options,
        ) as chunks:
            refused = False
            for chunk in chunks:
                refused |= any(choice.delta and choice.delta.refusal for choice in chunk.choices or [])
                _read_chunk(chunk, refused, stream)

    def _cache_key(self, request: Prompt) -> dict[str, Any]:
        """Returns the option that routes a run's requests to one prompt cache. Local servers cache without it."""
        return {"prompt_cache_key": hashlib.sha256(request.system.encode()).hexdigest()[:32]} if self._hosted else {}


def _has_cache_breakpoints(model: str) -> bool:
    version = re.match(r"gpt-(\d+)(?:\.(\d+))?", model)
    return version is not None and (int(version[1]), int(version[2] or 0)) >= (5, 6)


def _read_event(event: ResponseStreamEvent, stream: Stream) -> None:
    if event.type == "response.output_text.delta" or event.type == "response.refusal.delta":
        stream.write(event.delta)
    elif event.type == "response.reasoning_summary_text.delta" or event.type == "response.reasoning_text.delta":
        stream.think(event.delta)
    elif event.type == "response.output_item.added" and event.item.type == "reasoning":
        stream.think("")
    elif event.type == "response.completed" or event.type == "response.incomplete" or event.type == "response.failed":
        _read_end(event.response, event.type, stream)
    elif event.type == "error":
        raise ApiFailure.from_body(event.to_dict(warnings=False))


def _read_end(response: Response, kind: str, stream: Stream) -> None:
    if usage := response.usage:
        stream.usage = _usage(usage.input_tokens, usage.input_tokens_details, usage.output_tokens)
    if kind == "response.failed":
        raise ApiFailure.from_body(response.error and response.error.to_dict(warnings=False))
    parts = [part for item in response.output or [] if item.type == "message" for part in item.content or []]
    filtered = response.incomplete_details and response.incomplete_details.reason == "content_filter"
    if filtered or any(part.type == "refusal" for part in parts):
        stream.end = "refused"
    else:
        stream.end = "truncated" if kind == "response.incomplete" else "complete"


def _read_chunk(chunk: ChatCompletionChunk, refused: bool, stream: Stream) -> None:
    if usage := chunk.usage:
        stream.usage = _usage(usage.prompt_tokens, usage.prompt_tokens_details, usage.completion_tokens)
    for choice in chunk.choices or []:
        if delta := choice.delta:
            # Neither field is OpenAI's: llama.cpp uses the first, vLLM and Ollama the second.
            if reasoning := getattr(delta, "reasoning_content", None) or getattr(delta, "reasoning", None):
                stream.think(str(reasoning))
            if text := delta.content or delta.refusal:
                stream.write(text)
        reason: str | None = choice.finish_reason
        if reason in ("abort", "error"):
            raise ApiFailure("the server gave up on the reply")
        if reason == "content_filter" or (reason and refused):
            stream.end = "refused"
        elif reason:
            stream.end = "truncated" if reason == "length" else "complete"


def _usage(input_tokens: int | None, details: object, output_tokens: int | None) -> Usage | None:
    if input_tokens is None or output_tokens is None:
        return None
    return Usage(
        input_tokens=input_tokens,
        cache_read_tokens=getattr(details, "cached_tokens", None) or 0,
        cache_write_tokens=getattr(details, "cache_write_tokens", None) or 0,
        output_tokens=output_tokens,
    )
