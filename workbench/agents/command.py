"""Runs any program as an agent. Each round it starts in a scratch folder, and answers by editing kernel.py there."""

import os
import shlex
import shutil
import tempfile
from pathlib import Path

from workbench import bundle, processes
from workbench.agents.clients import Printed, read_output
from workbench.agents.profiles import CommandProfile
from workbench.agents.protocol import Channel, Prompt, Proposal
from workbench.agents.reply import parse_note
from workbench.errors import AgentError, UserError
from workbench.records import Progress, Usage
from workbench.text import format_cost, one_line, publishable, shorten

MAX_OUTPUT_BYTES = 32 * 2**20
MAX_NOTE_CHARACTERS = 100_000
_OWN_FILES = ("kernel.py", "prompt.md")


class CommandAgent:
    channel: Channel = "file"

    def __init__(self, profile: CommandProfile, timeout_s: float) -> None:
        self._profile, self._timeout_s = profile, timeout_s
        program, *arguments = profile.command
        found = shutil.which(os.path.expanduser(program))  # noqa: PTH111  A Path would drop a leading "./".
        if found is None:
            raise UserError(
                f"The agent's program {program!r} is not found, or is not executable. Install it, or give its path."
            )
        self._words = [str(Path(found).absolute()), *map(_from_here, arguments)]
        self._name = Path(program).name
        self.description = one_line(profile.description or f"the command `{shlex.join(map(_plain, profile.command))}`")
        self.priced = profile.output == "claude-code" or (profile.output != "text" and profile.prices is not None)

    def propose(self, request: Prompt, progress: Progress) -> Proposal:
        with tempfile.TemporaryDirectory(prefix="workbench-agent-", ignore_cleanup_errors=True) as scratch:
            folder = Path(scratch)
            (folder / "prompt.md").write_text(request.whole, encoding="utf-8", errors="replace")
            (folder / "kernel.py").write_text(request.kernel, encoding="utf-8")
            printed = self._run(folder, progress)
            kernel, complaint = None, ""
            try:
                kernel = bundle.read(folder / "kernel.py") if (folder / "kernel.py").is_file() else None
            except UserError as error:
                complaint = f"\n\n{error}"
        usage = self._usage(printed)
        if printed.failure is not None:
            spent = (
                f" It used {usage.input_tokens + usage.output_tokens:,} tokens (cost: {format_cost(usage.cost_usd)})."
            )
            raise AgentError(
                f"{self._name} failed: {one_line(publishable(printed.failure), 400).rstrip('.')}."
                f"{spent if usage.output_tokens else ''} Fix that, then go on with --resume."
            )
        note = publishable(shorten(printed.note, MAX_NOTE_CHARACTERS) + complaint)
        is_new = kernel is not None and kernel.strip() not in ("", request.kernel.strip())
        proposal = parse_note(note, kernel if is_new else None)
        idea = proposal.idea if is_new else f"No new kernel.py was left: {proposal.idea}"
        return proposal.model_copy(update={"usage": usage, "idea": idea})

    def _usage(self, printed: Printed) -> Usage:
        usage, prices = printed.usage, self._profile.prices
        if usage is None:
            return Usage(cost_usd=None)
        return usage.model_copy(update={"cost_usd": prices.cost_usd(usage)}) if prices else usage

    def _run(self, folder: Path, progress: Progress) -> Printed:
        told_s, stopped = -1, f"it was still running after {self._timeout_s:g} s (--agent-timeout), and was stopped"

        def keep_going(seconds: float, printed_bytes: int) -> bool:
            nonlocal told_s, stopped
            if int(seconds) > told_s:
                told_s = int(seconds)
                progress(f"running {self._name}" + f" ({told_s} s)" * bool(told_s))
            if printed_bytes > MAX_OUTPUT_BYTES:
                stopped = f"it printed over {MAX_OUTPUT_BYTES // 2**20} MiB, and was stopped"
            return printed_bytes <= MAX_OUTPUT_BYTES

        with (folder / "prompt.md").open("rb") as prompt:
            options: dict = {"cwd": folder, "env": os.environ | {"PWD": str(folder)}, "stdin": prompt}
            try:
                done = processes.run(self._words, self._timeout_s, keep_going=keep_going, **options)
            except OSError as error:
                return Printed(failure=f"it cannot be started ({error.strerror})")
        printed = read_output(self._profile.output, done.stdout[:MAX_OUTPUT_BYTES])
        if done.status == 0:
            return printed
        last_words = done.stderr.strip()[-300:]
        said = printed.failure if printed.usage or not last_words else last_words
        said = said or last_words or printed.note.strip()[-300:]
        exited = f"it exited with status {done.status}" + f" ({said})" * bool(said)
        return printed.model_copy(update={"failure": stopped if done.status is None else exited})


def _plain(word: str) -> str:
    return Path(word).name if word.startswith("/") else publishable(word)


def _from_here(word: str) -> str:
    """Makes a word that names a file an absolute path, because the program runs in another working directory."""
    looks_like_a_path = "." in word or "/" in word
    is_file = looks_like_a_path and os.path.normpath(word) not in _OWN_FILES and os.path.isfile(word)  # noqa: PTH113
    return str(Path(word).absolute()) if is_file else word
