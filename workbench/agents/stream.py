"""What a provider's module makes of its wire format: one reply, filled in as it arrives."""

from time import monotonic
from typing import Literal, Protocol

from workbench.agents.protocol import Prompt
from workbench.records import Progress, Usage

REPORT_EVERY_S = 10.0
MAX_CHARACTERS = 32_000_000


class Endless(BaseException):
    """Leaves a stream that has passed the limit. It is no Exception, which an SDK would take for its own."""


class Stream:
    """One attempt at a reply. What has arrived stays readable when the attempt fails."""

    def __init__(self, model: str, progress: Progress) -> None:
        self.end: Literal["complete", "truncated", "refused", "too_long"] | None = None
        """None until the server says why it stopped. A cut stream never does."""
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
        """Reasoning is counted and not kept: a draft in it is not the answer."""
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
