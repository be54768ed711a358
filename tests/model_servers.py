"""A scripted model on loopback, which speaks Chat Completions, Responses and Anthropic's Messages.

    with ModelServer([Status(429, retry_after=0), Cut(), "Idea: ...", Reply("...", end="truncated")]) as server:
        make_proposer("openai:m", base_url=server.url, variants=[])     # or anthropic:m; the path picks the format
    server.requests[0].system, .prompt      # also .api, .body and .headers

Each request takes the next step of the script. Past its end, the answer is an HTTP 400.

    "text"                                  a whole reply
    Reply(text, end=, thinking=, usage=)    end is "complete", "truncated" or "refused"; usage=False omits the counts
    Reply(calls=[("edit", {...}), ...])     tool calls; the arguments may be a string, to send broken JSON
    Chunks([...])                           these Chat Completions chunks, as they are
    KeepAlive()                             comments without end, and no event
    Status(code, message=, kind=, retry_after=)
    Cut(text, clean=)                       the stream stops after the text; clean=True ends the HTTP body properly
    Overload(text)                          an error event after the text
    Hang()                                  no answer until the server closes
    a function                              called with the request in the server's thread; returns a step

A reply reports INPUT_TOKENS (CACHE_READ_TOKENS and CACHE_WRITE_TOKENS among them) and OUTPUT_TOKENS.
`isolate(monkeypatch)` clears keys, base URLs and proxies from the environment; `clean_environment()` is the same
for a subprocess.
"""

import contextlib
import json
import os
import re
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

INPUT_TOKENS, CACHE_READ_TOKENS, CACHE_WRITE_TOKENS, OUTPUT_TOKENS = 1000, 600, 100, 200


@dataclass
class Reply:
    text: str = ""
    end: str = "complete"
    thinking: str = ""
    usage: bool = True
    calls: tuple = ()

    def numbered_calls(self, body):
        """Each call's id is unique within its conversation."""
        turn = len(body.get("messages") or body["input"])
        for place, (name, arguments) in enumerate(self.calls):
            yield f"call_{turn}_{place}", name, arguments if isinstance(arguments, str) else json.dumps(arguments)


def calling(*calls, **fields):
    return Reply(calls=[(each, {}) if isinstance(each, str) else each for each in calls], **fields)


@dataclass
class Chunks:
    chunks: list


class KeepAlive:
    pass


@dataclass
class Status:
    code: int
    message: str = "scripted failure"
    kind: str = "error"
    retry_after: float | str | None = None


@dataclass
class Cut:
    text: str = "Idea: half of a"
    clean: bool = False


@dataclass
class Overload:
    text: str = "Idea: half of a"


class Hang:
    pass


@dataclass
class Received:
    api: str
    system: str
    prompt: str
    body: dict
    headers: dict

    @property
    def since(self):
        """The messages after the round's prompt."""
        return (self.body.get("messages") or self.body["input"])[1 if self.api == "anthropic" else 2 :]

    @property
    def answers(self):
        """The text of each tool result and each later message of the user."""
        if self.api != "anthropic":
            return [
                each.get("output") or each["content"]
                for each in self.since
                if each.get("role") in ("tool", "user") or "output" in each
            ]
        parts = [part for each in self.since if each["role"] == "user" for part in each["content"]]
        return [part.get("text") or part["content"] for part in parts]


def clean_environment():
    return {
        name: value
        for name, value in os.environ.items()
        if not name.upper().startswith(("OPENAI_", "ANTHROPIC_", "WORKBENCH_API_KEY"))
        and not name.upper().endswith("_PROXY")
    }


def isolate(monkeypatch):
    for name in os.environ.keys() - clean_environment().keys():
        monkeypatch.delenv(name)


class ModelServer(ThreadingHTTPServer):
    def __init__(self, script):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.requests = []
        self.steps = iter(script)
        self.closing = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.closing.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *args):
        pass

    def handle(self):
        with contextlib.suppress(ConnectionError):  # Tests kill clients in mid-request.
            super().handle()

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        api = {"/v1/chat/completions": "chat", "/v1/responses": "responses", "/v1/messages": "anthropic"}.get(self.path)
        if api is None:
            return self.fail("chat", Status(404, "no such path"))
        messages = body.get("messages") or body["input"]
        system = body["system"] if api == "anthropic" else messages[0]["content"]
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Received(
            api, _text(system), _text(messages[0 if api == "anthropic" else 1]["content"]), body, headers
        )
        self.server.requests.append(request)

        step = next(self.server.steps, Status(400, "the script has no more steps"))
        if complaint := _complaint(request):
            step = Status(400, complaint)
        if callable(step):
            step = step(request)
        if isinstance(step, Hang):
            self.close_connection = True
            self.server.closing.wait()
        elif isinstance(step, Status):
            self.fail(api, step)
        else:
            self.stream(request, Reply(step) if isinstance(step, str) else step)

    def begin(self, code, headers):
        self.send_response(code)
        for name, value in {**headers, "Connection": "close"}.items():
            if value is not None:
                self.send_header(name, str(value))
        self.end_headers()

    def fail(self, api, step):
        error = {"type": step.kind, "message": step.message}
        body = {"type": "error", "error": error} if api == "anthropic" else {"error": {**error, "code": step.kind}}
        data = json.dumps(body).encode()
        headers = {"Content-Type": "application/json", "Content-Length": len(data), "Retry-After": step.retry_after}
        self.begin(step.code, headers)
        self.wfile.write(data)

    def stream(self, request, step):
        self.begin(200, {"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked"})
        while isinstance(step, KeepAlive) and not self.server.closing.wait(0.05):
            self.wfile.write(b"8\r\n: ping\n\n\r\n")
        if isinstance(step, KeepAlive):
            return
        events = {"chat": _chat, "responses": _responses, "anthropic": _anthropic}[request.api]
        for event in events(step, request.body):
            name = "" if request.api == "chat" else f"event: {event['type']}\n"
            data = f"{name}data: {event if isinstance(event, str) else json.dumps(event)}\n\n".encode()
            self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))
        if getattr(step, "clean", True):
            self.wfile.write(b"0\r\n\r\n")


def _complaint(request):
    """What a provider would refuse: a tool call with no result, or signed thinking that has not come back whole."""
    said = json.dumps(request.since)
    for name in set(re.findall(r"call_\d+_\d+", said)):
        if said.count(f'"{name}"') != 2:
            return f"{name} needs exactly one result"
    blocks = [part for each in request.since if isinstance(each.get("content"), list) for part in each["content"]]
    if request.api == "anthropic" and any(
        part["type"] == "thinking" and part["signature"] != signed(part["thinking"]) for part in blocks
    ):
        return "invalid signature in a thinking block"
    return None


def signed(thinking):
    return f"signature of {len(thinking)} characters"


def _text(content):
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def _pieces(text):
    size = max(7, len(text) // 20)
    return [text[start : start + size] for start in range(0, len(text), size)]


def _chat(step, body):
    head = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 0, "model": body["model"]}

    def chunk(delta, finish_reason=None):
        return {**head, "choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}

    if isinstance(step, Chunks):
        yield from (head | each for each in step.chunks)
        return
    yield chunk({"role": "assistant", "content": ""})
    yield from (chunk({"reasoning_content": piece}) for piece in _pieces(getattr(step, "thinking", "")))
    field = "refusal" if getattr(step, "end", None) == "refused" else "content"
    yield from (chunk({field: piece}) for piece in _pieces(step.text))
    if isinstance(step, Overload):
        yield {"error": {"type": "server_error", "message": "Overloaded"}}
    if isinstance(step, Reply):
        for index, (name, tool, arguments) in enumerate(step.numbered_calls(body)):
            yield chunk({"tool_calls": [{"index": index, "id": name, "type": "function", "function": {"name": tool}}]})
            yield from (
                chunk({"tool_calls": [{"index": index, "function": {"arguments": e}}]}) for e in _pieces(arguments)
            )
        yield chunk({}, "length" if step.end == "truncated" else "tool_calls" if step.calls else "stop")
        if step.usage and body.get("stream_options", {}).get("include_usage"):
            yield {**head, "choices": [], "usage": _openai_usage("prompt", "completion")}
        yield "[DONE]"


def _responses(step, body):
    def response(kind, status, **fields):
        head = {"id": "resp_1", "object": "response", "model": body["model"], "status": status, "output": []}
        return {"type": f"response.{kind}", "response": head | fields}

    yield response("created", "in_progress")
    if thinking := getattr(step, "thinking", ""):
        yield {"type": "response.output_item.added", "item": {"type": "reasoning", "id": "rs_1", "summary": []}}
        yield from ({"type": "response.reasoning_summary_text.delta", "delta": piece} for piece in _pieces(thinking))
    message = {"type": "message", "id": "msg_1", "role": "assistant", "content": []}
    yield {"type": "response.output_item.added", "item": message}
    kind, field = ("refusal", "refusal") if getattr(step, "end", None) == "refused" else ("output_text", "text")
    yield from ({"type": f"response.{kind}.delta", "delta": piece} for piece in _pieces(step.text))
    if isinstance(step, Overload):
        yield response("failed", "failed", error={"code": "server_error", "message": "Overloaded"})
    if isinstance(step, Reply):
        reasoning = {"type": "reasoning", "id": "rs_1", "summary": []}
        reasoning |= {"encrypted_content": signed(thinking)} if "include" in body else {}
        output = [reasoning] * bool(thinking) + [message | {"content": [{"type": kind, field: step.text}]}] * bool(
            step.text
        )
        for name, tool, arguments in step.numbered_calls(body):
            output.append(
                {"type": "function_call", "id": "fc_1", "call_id": name, "name": tool, "arguments": arguments}
            )
            yield from ({"type": "response.function_call_arguments.delta", "delta": e} for e in _pieces(arguments))
        fields = {
            "output": output,
            "usage": _openai_usage("input", "output") if step.usage else None,
        }
        if step.end == "truncated":
            yield response("incomplete", "incomplete", incomplete_details={"reason": "max_output_tokens"}, **fields)
        else:
            yield response("completed", "completed", **fields)


def _openai_usage(incoming, outgoing):
    return {
        f"{incoming}_tokens": INPUT_TOKENS,
        f"{incoming}_tokens_details": {"cached_tokens": CACHE_READ_TOKENS, "cache_write_tokens": CACHE_WRITE_TOKENS},
        f"{outgoing}_tokens": OUTPUT_TOKENS,
        "total_tokens": INPUT_TOKENS + OUTPUT_TOKENS,
    }


def _anthropic(step, body):
    counted = getattr(step, "usage", True)
    usage = {
        "input_tokens": INPUT_TOKENS - CACHE_READ_TOKENS - CACHE_WRITE_TOKENS,
        "cache_read_input_tokens": CACHE_READ_TOKENS,
        "cache_creation_input_tokens": CACHE_WRITE_TOKENS,
        "output_tokens": 1,
    }
    message = {"id": "msg_1", "type": "message", "role": "assistant", "model": body["model"], "content": []}
    yield {"type": "message_start", "message": message | ({"usage": usage} if counted else {})}
    yield {"type": "ping"}
    blocks = [(kind, text) for kind in ("thinking", "text") if (text := getattr(step, kind, ""))]
    for index, (kind, text) in enumerate(blocks):
        yield {"type": "content_block_start", "index": index, "content_block": {"type": kind, kind: ""}}
        for piece in _pieces(text):
            yield {"type": "content_block_delta", "index": index, "delta": {"type": f"{kind}_delta", kind: piece}}
        if isinstance(step, Reply):
            if kind == "thinking":
                delta = {"type": "signature_delta", "signature": signed(text)}
                yield {"type": "content_block_delta", "index": index, "delta": delta}
            yield {"type": "content_block_stop", "index": index}
    for index, (name, tool, arguments) in enumerate(
        step.numbered_calls(body) if isinstance(step, Reply) else [], len(blocks)
    ):
        block = {"type": "tool_use", "id": name, "name": tool, "input": {}}
        yield {"type": "content_block_start", "index": index, "content_block": block}
        for piece in _pieces(arguments):
            yield {
                "type": "content_block_delta",
                "index": index,
                "delta": {"type": "input_json_delta", "partial_json": piece},
            }
        yield {"type": "content_block_stop", "index": index}
    if isinstance(step, Overload):
        yield {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}
    if isinstance(step, Reply):
        reason = {
            "complete": "tool_use" if step.calls else "end_turn",
            "truncated": "max_tokens",
            "refused": "refusal",
        }[step.end]
        counts = {"usage": {"output_tokens": OUTPUT_TOKENS}} if counted else {}
        yield {"type": "message_delta", "delta": {"stop_reason": reason}, **counts}
        yield {"type": "message_stop"}
