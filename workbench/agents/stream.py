"""A model's streamed reply in a provider-independent form, which each API module fills in as it arrives."""

from time import monotonic
from typing import Literal, Protocol

from workbench.agents.protocol import Prompt
from workbench.records import Progress, Usage

REPORT_EVERY_S = 10.0
MAX_CHARACTERS = 32_000_000


class Endless(BaseException):
    """Aborts a stream that is longer than MAX_CHARACTERS. It is not an Exception, because an SDK would catch that."""


class Stream:
    """One attempt at a reply. What has arrived stays readable when the attempt fails."""

    def __init__(self, model: str, progress: Progress) -> None:
        self.end: Literal["complete", "truncated", "refused", "too_long"] | None = None
        """Why the reply ended. It is None until the server says so, and stays None if the connection is cut."""
        self.usage: Usage | None = None
        self._model = model
        self._progress = progress
        self._pieces: list[str] = []
        self._characters: dict[str, int] = {}
        self._reported_at = monotonic()

    @property
    def text(self) -> str:
        # JSON can split a character between two events, or hold half of one, which no file would accept.
        return "".join(self._pieces).encode("utf-16", "surrogatepass").decode("utf-16", "replace")

    def think(self, text: str) -> None:
        """Counts reasoning text without keeping it, because a draft kernel in it is not the answer."""
        self._report("thinking", text)

    def write(self, text: str) -> None:
        self._pieces.append(text)
        self._report("writing", text)

    def _report(self, activity: str, text: str) -> None:
        first = activity not in self._characters
        count = self._characters[activity] = self._characters.get(activity, 0) + len(text)
        if sum(self._characters.values()) > MAX_CHARACTERS:
            raise Endless
        if first or monotonic() - self._reported_at >= REPORT_EVERY_S:
            self._reported_at = monotonic()
            self._progress(f"{self._model} is {activity}" + ("" if first else f" ({count:,} characters)"))


class Api(Protocol):
    def ask(self, request: Prompt, stream: Stream) -> None:
        """Sends the request once and feeds the reply to `stream`. Raises ApiFailure."""
