"""One run of an agent's program. While it runs, its tools are served, and its edits and its spending are recorded."""

import os
import re
import tempfile
import time
from pathlib import Path
from typing import IO

from workbench import bundle, processes, scratch
from workbench.agents.clients import Printed, read_output
from workbench.agents.conversation import Edited
from workbench.agents.mailbox import Mailbox
from workbench.agents.profiles import CommandProfile, Prices
from workbench.agents.workspace import Workspace
from workbench.errors import UserError
from workbench.records import Progress, Usage
from workbench.text import publishable

MAX_OUTPUT_BYTES = 32 * 2**20
OWN_FILES = ("kernel.py", "prompt.md")
SAVE_EVERY_S = 2
_GOING_ON = "\n`kernel.py` already holds your unfinished work on this round, which was interrupted.\n"


class CommandAttempt:
    def __init__(
        self, profile: CommandProfile, prices: dict[str, Prices], workspace: Workspace, progress: Progress
    ) -> None:
        self._profile, self._prices, self._workspace, self._progress = profile, prices, workspace, progress
        self._spent, self._began, self._tools_s = workspace.new_attempt(), time.monotonic(), 0.0
        self._saved_at, self._told_s, self._read_bytes = 0.0, -1, 0
        self.was_late = False
        self.complaint = ""
        """Why kernel.py could not be read when the program ended, if it could not."""

    def run(self, words: list[str], prompt: str, timeout_s: float, withheld: list[str]) -> Printed:
        workspace, limit_s = self._workspace, min(timeout_s, self._workspace.seconds_left())
        with (
            scratch.Folder() as folder,
            scratch.Folder() as private,
            tempfile.TemporaryFile() as out,
        ):
            mailbox = Mailbox(private)
            prompt += _GOING_ON * (workspace.source != workspace.parent)
            (folder / "prompt.md").write_text(prompt, encoding="utf-8", errors="replace")
            (kernel := folder / "kernel.py").write_text(workspace.source, encoding="utf-8")
            environment = {name: value for name, value in os.environ.items() if name not in withheld}
            options: dict = {"cwd": folder, "env": environment | {"PWD": str(folder)}, "stdout": out, "grace_s": 2.0}

            def keep_going(seconds: float, error_bytes: int) -> bool:
                self._attend(seconds, Path(words[0]).name, kernel, mailbox, out)
                return error_bytes + _size(out) <= MAX_OUTPUT_BYTES

            printed = Printed(failure="it was interrupted")
            try:
                with (folder / "prompt.md").open("rb") as stdin:
                    filled = self._filled(words, mailbox)
                    done = processes.run(filled, limit_s, keep_going=keep_going, stdin=stdin, **options)
                printed = self._outcome(
                    done, out, limit_s, "--agent-timeout" if limit_s == timeout_s else "--max-minutes"
                )
            except KeyboardInterrupt:
                printed = self._read(out).model_copy(update={"failure": printed.failure})
                raise
            except OSError as error:
                printed = Printed(failure=f"it cannot be started ({error.strerror})")
            finally:
                self._take_edits(kernel)
                self.spend(printed)
        return printed

    def spend(self, printed: Printed, waited_s: float = 0.0) -> None:
        usage, prices = printed.usage, self._profile.prices or self._prices.get(printed.model or "")
        if usage is None:  # A program that failed at once, and changed nothing, is taken to have cost nothing.
            usage = Usage(cost_usd=0.0 if printed.failure and not (self.was_late or self._workspace.kernel) else None)
        elif prices:
            usage = usage.model_copy(update={"cost_usd": prices.cost_usd(usage)})
        seconds = self._spent.seconds + waited_s if waited_s else time.monotonic() - self._began - self._tools_s
        fields = {"usage": usage, "seconds": seconds, "failure": publishable(printed.failure or "")}
        self._spent = self._spent.model_copy(update=fields)
        self._workspace.record(self._spent)

    def _filled(self, words: list[str], mailbox: Mailbox) -> list[str]:
        """Fills in the placeholders. Without --max-cost, `{budget_usd}` is left out, with the flag before it."""
        values, filled = mailbox.placeholders() | {"turns": str(self._workspace.turns)}, []
        if (usd := self._workspace.dollars_left()) is not None:
            values["budget_usd"] = f"{max(usd, 0.01):.2f}"
        for word in words:
            if "{budget_usd}" not in word or usd is not None:
                filled.append(re.sub(r"\{(\w+)\}", lambda name: values.get(name[1], name[0]), word))
            elif word == "{budget_usd}":
                filled.pop()
        return filled

    def _attend(self, seconds: float, name: str, kernel: Path, mailbox: Mailbox, out: IO[bytes]) -> None:
        if int(seconds) > self._told_s:
            self._told_s = int(seconds)
            self._progress(f"running {name}" + f" ({self._told_s} s)" * bool(self._told_s))
        for call in mailbox.calls():
            self._take_edits(kernel)
            answer = self._workspace.call(call)
            self._tools_s += answer.seconds
            if answer.source is not None:
                kernel.write_text(answer.source, encoding="utf-8")
            mailbox.answer(answer)
        if seconds - self._saved_at >= SAVE_EVERY_S:
            self._saved_at = seconds
            self._take_edits(kernel)
            if self._profile.output != "text" and _size(out) > self._read_bytes:
                self._read_bytes = _size(out)
                if (printed := self._read(out)).usage:
                    self.spend(printed.model_copy(update={"failure": "it was cut short"}))

    def _take_edits(self, kernel: Path) -> None:
        try:
            source, self.complaint = bundle.read(kernel) if kernel.is_file() else "", ""
        except UserError as error:
            source, self.complaint = "", f"\n\n{error}"
        if source.strip() and source != self._workspace.source and self._workspace.submission is None:
            self._workspace.record(Edited(source=source))

    def _read(self, out: IO[bytes]) -> Printed:
        text = os.pread(out.fileno(), MAX_OUTPUT_BYTES, 0).decode("utf-8-sig", errors="replace")
        return read_output(self._profile.output, text)

    def _outcome(self, done: processes.Finished, out: IO[bytes], limit_s: float, flag: str) -> Printed:
        printed, last_words = self._read(out), done.stderr.strip()[-300:]
        if done.status == 0:
            return printed
        if done.status is not None:
            said = printed.failure if printed.usage or not last_words else last_words
            said = said or last_words or printed.note.strip()[-300:]
            failure = f"it exited with status {done.status}" + f" ({said})" * bool(said)
        elif _size(out) + len(done.stderr) > MAX_OUTPUT_BYTES:
            failure = f"it printed over {MAX_OUTPUT_BYTES // 2**20} MiB, and was stopped"
        else:
            self.was_late, failure = True, f"it was still running after {limit_s:g} s ({flag}), and was stopped"
        return printed.model_copy(update={"failure": failure})


def _size(file: IO[bytes]) -> int:
    return os.fstat(file.fileno()).st_size
