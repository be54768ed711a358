"""The wire format of Chat Completions, with the ways in which other servers depart from OpenAI's."""

import json
import secrets
from collections.abc import Iterable
from typing import Any

from openai.types.chat import ChatCompletionChunk

from workbench.agents import tools
from workbench.agents.conversation import Answered, Replied, ToolCall
from workbench.agents.failure import ApiFailure
from workbench.agents.stream import ModelRequest, Stream, whole_characters
from workbench.records import Usage

_REASONING = ("reasoning_content", "reasoning")
"""llama.cpp and DeepSeek use the first field, and vLLM, Ollama and OpenRouter the second."""


def messages(request: ModelRequest) -> list[Any]:
    found: list[dict[str, Any]] = [{"role": "system", "content": request.system}]
    found.append({"role": "user", "content": request.prompt})
    for each in request.messages:
        if isinstance(each, Replied):
            found += each.native
        elif isinstance(each, Answered):
            found.append({"role": "tool", "tool_call_id": each.call.id, "content": each.text})
        elif found[-1]["role"] == "assistant":
            found.append({"role": "user", "content": each.text})
        else:  # Some chat templates refuse a user's message after another, or after a tool's.
            found[-1]["content"] += f"\n\n{each.text}"
    return found


def read(chunks: Iterable[ChatCompletionChunk], stream: Stream) -> None:
    reply = _ChatReply(stream)
    try:
        for chunk in chunks:
            reply.read(chunk.to_dict(exclude_none=True, warnings=False))
    finally:
        reply.keep()


def usage_of(usage: dict[str, Any], incoming: str, outgoing: str) -> Usage | None:
    input_tokens, output_tokens = usage.get(f"{incoming}_tokens"), usage.get(f"{outgoing}_tokens")
    if input_tokens is None or output_tokens is None:
        return None
    details, cost = usage.get(f"{incoming}_tokens_details") or {}, usage.get("cost")
    return Usage(
        input_tokens=input_tokens,
        cache_read_tokens=details.get("cached_tokens") or 0,
        cache_write_tokens=details.get("cache_write_tokens") or 0,
        output_tokens=max(output_tokens, (usage.get("total_tokens") or 0) - input_tokens),  # Gemini's thinking.
        cost_usd=cost if isinstance(cost, int | float) and 0 <= cost < 1e6 else None,  # OpenRouter states it.
    )


class _ChatReply:
    """Puts a reply together from its chunks. Reasoning goes back in the field that it came in."""

    def __init__(self, stream: Stream) -> None:
        self._stream, self._is_refusal = stream, False
        self._reasoning: dict[str, list[str]] = {}
        self._details: list[dict[str, Any]] = []
        self._calls: list[dict[str, Any]] = []

    def read(self, chunk: dict[str, Any]) -> None:
        for choice in chunk.get("choices", []):
            self._read_delta(choice.get("delta", {}))
            reason = choice.get("finish_reason")
            if reason in ("abort", "error"):
                raise ApiFailure("the server gave up on the reply")
            if reason == "content_filter" or (reason and self._is_refusal):
                self._stream.end = "refused"
            elif reason:
                self._stream.end = "truncated" if reason in ("length", "model_length") else "complete"
        if usage := usage_of(chunk.get("usage", {}), "prompt", "completion"):
            self._stream.count(usage)

    def _read_delta(self, delta: dict[str, Any]) -> None:
        self._is_refusal |= bool(delta.get("refusal"))
        if field := next((name for name in _REASONING if delta.get(name)), None):
            self._think(field, str(delta[field]))
        for detail in delta.get("reasoning_details", []):  # These are OpenRouter's signed pieces of reasoning.
            last = self._details[-1] if self._details else {}
            if "text" in last and all(last.get(key) == detail.get(key) for key in ("type", "index")):
                last |= detail | {"text": last["text"] + (detail.get("text") or "")}
            else:
                self._details.append(detail)
        content = delta.get("content") or delta.get("refusal") or []
        for part in content if isinstance(content, list) else [content]:  # Mistral sends a list of parts.
            if isinstance(part, dict) and part.get("type") == "thinking":
                self._think("parts", _text_of(part.get("thinking")))
            else:
                self._stream.write(_text_of(part))
        for piece in delta.get("tool_calls", []):
            self._read_call(piece)

    def _think(self, field: str, text: str) -> None:
        self._reasoning.setdefault(field, []).append(text)
        self._stream.think(text)

    def _read_call(self, piece: dict[str, Any]) -> None:
        """Gemini gives each call a new id and no index, or always 0. Others give the id only with the first piece."""
        function = piece.get("function", {})
        call = next((each for each in reversed(self._calls) if each["index"] == piece.get("index")), None)
        is_another = call and function.get("name") and call["name"] and piece.get("id") not in (call["id"], None, "")
        if call is None or is_another or (function.get("name") and call["name"] and "index" not in piece):
            # Mistral wants ids of nine letters and digits.
            call = {"index": piece.get("index"), "id": piece.get("id") or secrets.token_hex(5)[:9], "name": ""}
            self._calls.append(call := call | {"arguments": [], "extra": {}})
        arguments = function.get("arguments", "")
        call["name"] = call["name"] or function.get("name", "")
        call["arguments"].append(arguments if isinstance(arguments, str) else json.dumps(arguments))
        call["extra"] |= {key: piece[key] for key in piece.keys() & {"extra_content"}}  # Gemini's thought signature.
        self._stream.call(call["arguments"][-1])

    def keep(self) -> None:
        stream, reasoning = self._stream, {field: "".join(pieces) for field, pieces in self._reasoning.items()}
        message: dict[str, Any] = {"role": "assistant", "content": stream.text}
        if thinking := reasoning.pop("parts", None):
            message["content"] = [{"type": "thinking", "thinking": [{"type": "text", "text": thinking}]}]
            message["content"] += [{"type": "text", "text": stream.text}] * bool(stream.text)
        for each in self._calls:
            call = ToolCall(id=each["id"], name=each["name"], arguments=whole_characters("".join(each["arguments"])))
            stream.calls.append(call)
            function = {"name": call.name, "arguments": call.arguments if tools.arguments_of(call) else "{}"}
            message.setdefault("tool_calls", []).append({"id": call.id, "type": "function", "function": function})
            message["tool_calls"][-1] |= each["extra"]
        if self._calls:  # Servers want reasoning back only within a chain of tool calls.
            message |= {"reasoning_details": self._details} if self._details else reasoning
        stream.native = [whole_characters(message)]


def _text_of(part: Any) -> str:
    if isinstance(part, list):
        return "".join(map(_text_of, part))
    return str((part.get("text") if isinstance(part, dict) else part) or "")
