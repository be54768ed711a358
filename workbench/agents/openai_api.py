"""Sends a request to OpenAI's Responses API (the hosted service) or Chat Completions API (local servers)."""

import hashlib
import json
import re
from typing import Any

import openai

from workbench.agents import openai_chat, openai_responses, tools
from workbench.agents.endpoint import Endpoint
from workbench.agents.failure import ApiFailure
from workbench.agents.profiles import ModelProfile
from workbench.agents.stream import ModelRequest, Stream


class OpenAiApi:
    def __init__(self, profile: ModelProfile, endpoint: Endpoint) -> None:
        self._profile = profile
        self._hosted = endpoint.hosted
        self._chat = profile.api == "chat" if profile.api else not endpoint.hosted
        # Some servers reject the request for token counts, and some accounts may not see summaries of reasoning.
        self._extras = {"stream_options"} if self._chat else {"reasoning.summary", "encrypted_content"}
        headers: dict[str, Any] = {name: value or openai.omit for name, value in endpoint.headers.items()}
        self._client = openai.OpenAI(
            api_key=endpoint.key,
            base_url=endpoint.url,
            default_headers=headers,
            max_retries=0,  # The SDK's retries stop once a stream has begun.
            http_client=openai.DefaultHttpxClient(trust_env=not endpoint.loopback),
        )

    def ask(self, request: ModelRequest, stream: Stream) -> None:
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

    def _ask_responses(self, request: ModelRequest, stream: Stream) -> None:
        system: dict[str, Any] = {"type": "input_text", "text": request.system}
        options = self._cache_key(request)
        if self._hosted and _has_cache_breakpoints(self._profile.model):
            # Without tools only the system text repeats, so only it is worth the price of a write to the cache.
            system["prompt_cache_breakpoint"] = {"mode": "explicit"}
            options["prompt_cache_options"] = {"mode": "implicit" if request.offers_tools else "explicit"}
        if effort := self._profile.reasoning_effort:
            summary = {"summary": "auto"} if "reasoning.summary" in self._extras else {}
            options["reasoning"] = {"effort": effort, **summary}
        if "encrypted_content" in self._extras:
            options["include"] = ["reasoning.encrypted_content"]
        if request.offers_tools:
            options["tools"] = [{"type": "function", "strict": False, **each} for each in _functions()]
        items: list[Any] = [{"role": "developer", "content": [system]}, {"role": "user", "content": request.prompt}]
        with (
            self._client.responses.create(
                model=self._profile.model,
                input=items + openai_responses.items(request.messages),
                max_output_tokens=request.max_output_tokens or openai.omit,
                store=False,
                stream=True,
                timeout=stream.timeout_s,
                **options,
            ) as events,
            stream.watching(events.response),
        ):
            openai_responses.read(events, stream)

    def _ask_chat(self, request: ModelRequest, stream: Stream) -> None:
        options = self._cache_key(request)
        if request.max_output_tokens:
            # Hosted reasoning models refuse `max_tokens`; `transformers serve` does not know the newer name.
            options["max_completion_tokens" if self._hosted else "max_tokens"] = request.max_output_tokens
        if "stream_options" in self._extras:
            options["stream_options"] = {"include_usage": True}
        if request.offers_tools:
            options["tools"] = [{"type": "function", "function": each} for each in _functions()]
        with (
            self._client.chat.completions.create(
                model=self._profile.model,
                messages=openai_chat.messages(request),
                reasoning_effort=self._profile.reasoning_effort or openai.omit,
                stream=True,
                timeout=stream.timeout_s,
                **options,
            ) as chunks,
            stream.watching(chunks.response),
        ):
            openai_chat.read(chunks, stream)

    def _cache_key(self, request: ModelRequest) -> dict[str, Any]:
        """Returns the option that routes a run's requests to one prompt cache. Local servers cache without it."""
        return {"prompt_cache_key": hashlib.sha256(request.system.encode()).hexdigest()[:32]} if self._hosted else {}


def _functions() -> list[dict[str, Any]]:
    return [{"name": name, "description": about, "parameters": schema} for name, about, schema in tools.schemas()]


def _has_cache_breakpoints(model: str) -> bool:
    version = re.match(r"gpt-(\d+)(?:\.(\d+))?", model)
    return version is not None and (int(version[1]), int(version[2] or 0)) >= (5, 6)
