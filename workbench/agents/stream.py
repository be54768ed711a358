"""A request to a model and its streamed reply in a provider-independent form, which each API module fills in."""

import contextlib
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from time import monotonic
from typing import Any, Protocol

from workbench.agents.conversation import End, Message, ToolCall
from workbench.records import Progress, Usage

REPORT_EVERY_S = 10.0
MAX_CHARACTERS = 32_000_000


class Endless(BaseException):
    """Aborts a stream that is longer than MAX_CHARACTERS. It is not an Exception, because an SDK would catch that."""


@dataclass(frozen=True)
class ModelRequest:
    system: str
    prompt: str
    messages: Sequence[Message]
    """What has been said since the prompt."""
    offers_tools: bool
    max_output_tokens: int | None


class Stream:
    """One attempt at a reply. What has arrived stays readable when the attempt fails."""

    def __init__(self, model: str, progress: Progress, timeout_s: float, on_usage: Callable[[Usage], None]) -> None:
        self.end: End | None = None
        """Why the reply ended. It is None until the server says so, and stays None if the connection is cut."""
        self.usage: Usage | None = None
        """The tokens so far. Its cost is None unless the server has stated one."""
        self.calls: list[ToolCall] = []
        self.native: list[dict[str, Any]] = []
        self.timeout_s, self._deadline = timeout_s, monotonic() + timeout_s
        self._model, self._progress, self._on_usage = model, progress, on_usage
        self._pieces: list[str] = []
        self._characters: dict[str, int] = {}
        self._reported_at = monotonic()

    @property
    def text(self) -> str:
        return whole_characters("".join(self._pieces))

    @property
    def is_late(self) -> bool:
        return monotonic() >= self._deadline

    @contextlib.contextmanager
    def watching(self, response: Any) -> Iterator[None]:
        """Shuts the connection at the deadline. An SDK hides keep-alives, and each one restarts its own timeout."""
        connection = response.extensions["network_stream"].get_extra_info("socket")

        def shut() -> None:
            with contextlib.suppress(OSError):
                socket.socket.shutdown(connection, socket.SHUT_RDWR)  # A TLS socket's own is not thread-safe.

        timer = threading.Timer(self._deadline - monotonic(), shut)
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()

    def count(self, usage: Usage) -> None:
        is_first, self.usage = self.usage is None, usage
        if is_first and not self.end:
            self._on_usage(usage)

    def think(self, text: str) -> None:
        """Counts reasoning text, which is kept out of `text` because a draft kernel in it is not the answer."""
        self._report("thinking", text)

    def write(self, text: str) -> None:
        self._pieces.append(text)
        self._report("writing", text)

    def call(self, arguments: str) -> None:
        self._report("calling a tool", arguments)

    def _report(self, activity: str, text: str) -> None:
        first = activity not in self._characters
        count = self._characters[activity] = self._characters.get(activity, 0) + len(text)
        if sum(self._characters.values()) > MAX_CHARACTERS:
            raise Endless
        if first or monotonic() - self._reported_at >= REPORT_EVERY_S:
            self._reported_at = monotonic()
            self._progress(f"{self._model} is {activity}" + ("" if first else f" ({count:,} characters)"))


def whole_characters(value: Any) -> Any:
    """Mends the strings in a value. JSON can split a character between two events, which no file would accept."""
    if isinstance(value, str):
        return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if isinstance(value, dict):
        return {key: whole_characters(each) for key, each in value.items()}
    return list(map(whole_characters, value)) if isinstance(value, list) else value


class Api(Protocol):
    def ask(self, request: ModelRequest, stream: Stream) -> None:
        """Sends the request once and feeds the reply to `stream`. Raises ApiFailure."""
