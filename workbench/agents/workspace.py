"""What an agent works with in one round: the working file, the tools, the conversation so far, and its limits."""

import math
import time
from collections.abc import Sequence
from typing import Any

from workbench.agents import conversation, tools
from workbench.agents.conversation import Answered, Edited, Entry, Opened, Spent, ToolCall
from workbench.agents.tools import EditTool, SubmitTool, Tool, WriteTool
from workbench.errors import DeviceError, UserError
from workbench.text import MAX_SOURCE_BYTES


class Workspace:
    """This one has a single turn, no judge and no limits, and is not saved. The tuning loop gives a fuller one."""

    turns = 1
    """The most requests in the round."""

    def __init__(self, parent: str, entries: Sequence[Entry] = ()) -> None:
        self.parent, self.entries = parent, list(entries)

    @property
    def current(self) -> list[Entry]:
        """The entries since the conversation last began."""
        begun = max((place for place, each in enumerate(self.entries) if isinstance(each, Opened)), default=0)
        return self.entries[begun:]

    @property
    def source(self) -> str:
        sources = (each.source for each in reversed(self.current) if isinstance(each, Answered | Edited))
        return next((source for source in sources if source is not None), self.parent)

    @property
    def submission(self) -> SubmitTool | None:
        calls = (each.call for each in self.current if isinstance(each, Answered) and not each.is_error)
        return next((tool for tool in map(tools.parse, calls) if isinstance(tool, SubmitTool)), None)

    @property
    def kernel(self) -> str | None:
        """The round's kernel if it ended now, or None if there is no new one.

        Without a `submit`, the fastest version that `bench` passed is preferred to later edits that it has not.
        """
        source, speeds = self.parent, {}
        for each in self.current if self.submission is None else []:
            source = each.source if isinstance(each, Answered | Edited) and each.source is not None else source
            if isinstance(each, Answered) and each.speed and self._is_new(source):
                speeds[source] = each.speed
        is_handed_in = any(isinstance(each, Edited) and each.source == self.source for each in self.current)
        chosen = (
            self.source
            if is_handed_in and self.source not in speeds
            else max(speeds, key=speeds.__getitem__, default=self.source)
        )
        return chosen if self._is_new(chosen) else None

    def record(self, *entries: Entry) -> None:
        self.entries += entries

    def new_attempt(self) -> Spent:
        return Spent(attempt=len(conversation.spending(self.entries)))

    def call(self, call: ToolCall, *, refusal: str = "", postscript: str = "") -> Answered:
        """Runs a tool and records its answer. A mistake in the call is an answer too, and so is a `refusal`."""
        began = time.monotonic()
        try:
            fields = {"text": refusal, "is_error": True} if refusal else self._run(tools.parse(call))
        except DeviceError:
            raise
        except UserError as error:
            fields = {"text": str(error), "is_error": True}
        fields["text"] = f"{fields['text']}\n\n{postscript}".strip()
        self.record(answer := Answered(call=call, seconds=round(time.monotonic() - began, 2), **fields))
        return answer

    def _run(self, tool: Tool) -> dict[str, Any]:
        if self.submission:
            raise UserError("The round is over: its kernel has been submitted.")
        match tool:
            case WriteTool():
                return _changed(tool.source)
            case EditTool():
                if (count := self.source.count(tool.old)) != 1:
                    step = "Give more of the lines around it" if count else "`read` kernel.py to see the file as it is"
                    raise UserError(f"`old` occurs {count} times in the working file, so nothing was changed. {step}.")
                return _changed(self.source.replace(tool.old, tool.new))
            case SubmitTool():
                if not self._is_new(self.source):
                    raise UserError("The working file is still the parent. Change it with `edit` or `write` first.")
                return {"text": "Submitted. The round is over."}
        return self.consult(tool)

    def _is_new(self, source: str) -> bool:
        return source.strip() not in ("", self.parent.strip())

    def consult(self, tool: Tool) -> dict[str, Any]:
        """Runs `inspect`, `check`, `bench` or `read`, and returns the fields of its answer."""
        raise UserError("That tool works only within a run.")

    def tell_fault(self, source: str) -> bool:
        """Judges a kernel. If the model can repair its failure, records a message about that and returns True."""
        return False

    def is_over_a_limit(self) -> bool:
        """Whether the run has reached its limit in dollars or minutes, so that nothing more may be asked."""
        return False

    def seconds_left(self) -> float:
        return math.inf

    def dollars_left(self) -> float | None:
        """This request's part of what may still be spent, or None if there is no limit."""
        return None

    def announce(self, news: str) -> None:
        """Tells the user something that should stay on the screen."""


def _changed(source: str) -> dict[str, Any]:
    if len(source.encode(errors="replace")) > MAX_SOURCE_BYTES:
        raise UserError(f"A kernel may have {MAX_SOURCE_BYTES:,} bytes at most, so nothing was changed.")
    return {"text": f"The working file has {len(source.splitlines())} lines.", "source": source}
