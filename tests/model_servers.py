"""A scripted model on loopback, which speaks Chat Completions, Responses and Anthropic's Messages.

    with ModelServer([Status(429, retry_after=0), Cut(), "Idea: ...", Reply("...", end="truncated")]) as server:
        make_proposer("openai:m", base_url=server.url, variants=[])     # or anthropic:m; the path picks the format
    server.requests[0].system, .prompt      # also .api, .body and .headers

Each request takes the next step of the script. Past its end, the answer is an HTTP 400.

    "text"                                  a whole reply
    Reply(text, end=, thinking=, usage=)    end is "complete", "truncated" or "refused"; usage=False omits the counts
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
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

INPUT_TOKENS, CACHE_READ_TOKENS, CACHE_WRITE_TOKENS, OUTPUT_TOKENS = 1000, 600, 100, 200


@dataclass
class Reply:
    text: str
    end: str = "complete"
    thinking: str = ""
    usage: bool = True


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
        request = Received(api, _text(system), _text(messages[-1]["content"]), body, headers)
        self.server.requests.append(request)

        step = next(self.server.steps, Status(400, "the script has no more steps"))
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
        events = {"chat": _chat, "responses": _responses, "anthropic": _anthropic}[request.api]
        for event in events(step, request.body):
            name = "" if request.api == "chat" else f"event: {event['type']}\n"
            data = f"{name}data: {event if isinstance(event, str) else json.dumps(event)}\n\n".encode()
            self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))
        if getattr(step, "clean", True):
            self.wfile.write(b"0\r\n\r\n")


def _text(content):
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def _pieces(text):
    size = max(7, len(text) // 20)
    return [text[start : start + size] for start in range(0, len(text), size)]


def _chat(step, body):
    head = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 0, "model": body["model"]}

    def chunk(delta, finish_reason=None):
        return {**head, "choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}

    yield chunk({"role": "assistant", "content": ""})
    yield from (chunk({"reasoning_content": piece}) for piece in _pieces(getattr(step, "thinking", "")))
    field = "refusal" if getattr(step, "end", None) == "refused" else "content"
    yield from (chunk({field: piece}) for piece in _pieces(step.text))
    if isinstance(step, Overload):
        yield {"error": {"type": "server_error", "message": "Overloaded"}}
    if isinstance(step, Reply):
        yield chunk({}, "length" if step.end == "truncated" else "stop")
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
        fields = {
            "output": [message | {"content": [{"type": kind, field: step.text}]}],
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
            yield {"type": "content_block_stop", "index": index}
    if isinstance(step, Overload):
        yield {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}
    if isinstance(step, Reply):
        reason = {"complete": "end_turn", "truncated": "max_tokens", "refused": "refusal"}[step.end]
        counts = {"usage": {"output_tokens": OUTPUT_TOKENS}} if counted else {}
        yield {"type": "message_delta", "delta": {"stop_reason": reason}, **counts}
        yield {"type": "message_stop"}
