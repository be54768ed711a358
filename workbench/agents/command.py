"""Runs any program as an agent. Each round it starts in a scratch folder, and answers by editing kernel.py there."""

import os
import re
import shlex
import shutil
from pathlib import Path

from workbench.agents import conversation, retries
from workbench.agents.command_attempt import OWN_FILES, CommandAttempt
from workbench.agents.profiles import CommandProfile, Prices
from workbench.agents.protocol import Channel, Prompt, Proposal
from workbench.agents.reply import parse_note, with_notes
from workbench.agents.workspace import Workspace
from workbench.errors import AgentError, UserError
from workbench.records import Progress
from workbench.text import format_cost, one_line, publishable, shorten

MAX_NOTE_CHARACTERS = 100_000
_PASSING = re.compile(
    r"overloaded|rate.?limit|\b(429|50[0234]|529)\b|high demand|at capacity|stream disconnected", re.I
)
_LOGGED_OUT = re.compile(r"/login|not logged in", re.I)
_OWN_LIMIT = ("error_max_turns", "error_max_budget")


class CommandAgent:
    channel: Channel = "file"

    def __init__(self, profile: CommandProfile, timeout_s: float, prices: dict[str, Prices]) -> None:
        """`prices` has the prices of known models, for a client that is stopped before it states its cost."""
        self._profile, self._timeout_s, self._prices = profile, timeout_s, prices
        program, *arguments = profile.command
        found = shutil.which(os.path.expanduser(program))  # noqa: PTH111  A Path would drop a leading "./".
        if found is None:
            raise UserError(
                f"The agent's program {program!r} is not found, or is not executable. Install it, or give its path."
            )
        self._words = [str(Path(found).absolute()), *map(_from_here, arguments)]
        self._name, self._withheld = Path(program).name, [key for key in profile.fallback_keys if os.environ.get(key)]
        self.description = one_line(profile.description or f"the command `{shlex.join(map(_plain, profile.command))}`")
        self.priced = profile.output == "claude-code" or (profile.output != "text" and profile.prices is not None)
        self.has_tools = any("{mcp_" in word for word in arguments)

    def propose(self, request: Prompt, progress: Progress) -> Proposal | None:
        """Runs the program until it leaves a kernel. Whatever then goes wrong, that kernel is judged."""
        workspace, waits = request.workspace or Workspace(request.kernel), retries.Retries()
        note = ""
        while workspace.submission is None and not workspace.is_over_a_limit():
            attempt = CommandAttempt(self._profile, self._prices, workspace, progress)
            withheld = self._withheld
            printed = attempt.run(self._words, request.whole, self._timeout_s, withheld)
            note, failure = printed.note + attempt.complaint, one_line(publishable(printed.failure or ""), 400)
            if failure and (workspace.kernel or attempt.was_late or any(each in failure for each in _OWN_LIMIT)):
                workspace.announce(f"warning: {self._name} did not finish its round: {failure.rstrip('.')}.")
                note = "" if workspace.kernel else f"{self._name} did not finish: {failure}"
            elif withheld and _LOGGED_OUT.search(failure):
                workspace.announce(
                    f"{self._name} is not logged in, so it gets {' and '.join(withheld)}, and bills that."
                )
                self._withheld = []
                continue
            elif _PASSING.search(failure) and (wait_s := waits.next_wait_s()) is not None:
                progress(f"{failure}; attempt {waits.failures + 1} in {wait_s:.1f} s")
                retries.sleep(wait_s := min(wait_s, workspace.seconds_left()))
                attempt.spend(printed, wait_s)
                continue
            elif failure:
                usage = conversation.usage_of(workspace.entries)
                tokens = usage.input_tokens + usage.output_tokens
                spent = f" It used {tokens:,} tokens (cost: {format_cost(usage.cost_usd)})."
                raise AgentError(
                    f"{self._name} failed: {failure.rstrip('.')}.{spent * bool(usage.output_tokens)} "
                    "Fix that, then go on with --resume."
                )
            return _proposal(workspace, note)
        return _proposal(workspace, note) if workspace.kernel else None


def _proposal(workspace: Workspace, note: str) -> Proposal:
    note, submission = publishable(shorten(note, MAX_NOTE_CHARACTERS)), workspace.submission
    proposal = parse_note(
        publishable(with_notes(submission.idea, submission.notes)) if submission else note, workspace.kernel
    )
    fields = {
        "reply": conversation.transcript(workspace.entries, note),
        "usage": conversation.usage_of(workspace.entries),
    }
    idea = proposal.idea if workspace.kernel else f"No new kernel.py was left: {proposal.idea}"
    return proposal.model_copy(update=fields | {"idea": idea})


def _plain(word: str) -> str:
    return Path(word).name if word.startswith("/") else publishable(word)


def _from_here(word: str) -> str:
    """Makes a word that names a file an absolute path, because the program runs in another working directory."""
    looks_like_a_path = "." in word or "/" in word
    is_file = looks_like_a_path and os.path.normpath(word) not in OWN_FILES and os.path.isfile(word)  # noqa: PTH113
    return str(Path(word).absolute()) if is_file else word
