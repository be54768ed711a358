"""Any program as an agent. Each round it runs in a scratch folder, and answers by editing kernel.py there."""

import contextlib
import ctypes
import os
import shlex
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path
from typing import IO

import psutil

from workbench.agents.clients import Printed, read_output
from workbench.agents.profiles import CommandProfile
from workbench.agents.protocol import Channel, Prompt, Proposal
from workbench.agents.reply import parse_note
from workbench.errors import AgentError, UserError
from workbench.records import Progress, Usage
from workbench.text import format_cost, one_line, publishable, read_source, shorten

MAX_OUTPUT_BYTES = 32 * 2**20
MAX_NOTE_CHARACTERS = 100_000
_OWN_FILES = ("kernel.py", "prompt.md")
_PR_SET_PDEATHSIG = 1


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
                kernel = read_source(folder / "kernel.py") if (folder / "kernel.py").is_file() else None
            except UserError as error:
                complaint = f"\n\n{error}"
        usage = self._usage(printed)
        if printed.failure is not None:
            spent = (
                f" It used {usage.input_tokens + usage.output_tokens:,} tokens (cost: {format_cost(usage.cost_usd)})."
            )
            raise AgentError(
                f"{self._name} failed: {one_line(publishable(printed.failure), 400).rstrip('.')}."
                f"{spent if usage.output_tokens else ''} Mend that, then go on with --resume."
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
        prctl = ctypes.CDLL(None).prctl
        with (
            (folder / "prompt.md").open("rb") as prompt,
            tempfile.TemporaryFile() as out,
            tempfile.TemporaryFile() as err,
        ):
            try:
                process = subprocess.Popen(
                    self._words,
                    cwd=folder,
                    env=os.environ | {"PWD": str(folder)},
                    stdin=prompt,
                    stdout=out,
                    stderr=err,
                    start_new_session=True,
                    # A client that outlived a killed workbench would go on spending.
                    preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
                )
            except OSError as error:
                return Printed(failure=f"it cannot be started ({error.strerror})")
            try:
                stopped = self._wait(process, progress, out, err)
            finally:
                _kill(process)
            printed, last_words = read_output(self._profile.output, _text(out)), _text(err).strip()[-300:]
        if stopped or process.returncode:
            said = printed.failure if printed.usage or not last_words else last_words
            cause = stopped or f"it exited with status {process.returncode}"
            said = said or last_words or printed.note.strip()[-300:]
            return printed.model_copy(update={"failure": f"{cause} ({said})" if said and not stopped else cause})
        return printed

    def _wait(self, process: subprocess.Popen, progress: Progress, *outputs: IO[bytes]) -> str | None:
        """Why the process must be stopped, if it does not end by itself."""
        began, told_s = time.monotonic(), -1
        while (seconds := time.monotonic() - began) < self._timeout_s:
            if int(seconds) > told_s:
                told_s = int(seconds)
                progress(f"running {self._name}" + f" ({told_s} s)" * bool(told_s))
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(0.1)
            if sum(os.fstat(each.fileno()).st_size for each in outputs) > MAX_OUTPUT_BYTES:
                return f"it printed over {MAX_OUTPUT_BYTES // 2**20} MiB, and was stopped"
            if process.returncode is not None:
                return None
        return f"it was still running after {self._timeout_s:g} s (--agent-timeout), and was stopped"


def _plain(word: str) -> str:
    return Path(word).name if word.startswith("/") else publishable(word)


def _from_here(word: str) -> str:
    """The program runs elsewhere, so a word that names a file in the working directory becomes its whole path."""
    looks_like_a_path = "." in word or "/" in word
    is_file = looks_like_a_path and os.path.normpath(word) not in _OWN_FILES and os.path.isfile(word)  # noqa: PTH113
    return str(Path(word).absolute()) if is_file else word


def _kill(process: subprocess.Popen) -> None:
    """With its group, and with those of its descendants that have left the group."""
    with contextlib.suppress(psutil.Error):
        for child in psutil.Process(process.pid).children(recursive=True) if process.returncode is None else []:
            with contextlib.suppress(psutil.Error):
                child.kill()
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _text(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read(MAX_OUTPUT_BYTES).decode("utf-8-sig", errors="replace")
