"""Writes a run's folder so that it survives a kill at any moment: files by atomic rename, the log by synced appends."""

import contextlib
import fcntl
import hashlib
import os
import secrets
import tempfile
import threading
import time
from collections.abc import Sequence
from datetime import date
from pathlib import Path

from workbench import bundle, catalog, scratch
from workbench.agents.conversation import Entry
from workbench.errors import UserError
from workbench.runs import best_file, edits, readme, unfinished
from workbench.runs.reader import Run
from workbench.runs.schema import Event, RunInfo
from workbench.text import read_source, without_secrets


def _judged_files(folder: Path) -> list[str]:
    names = catalog.python_files(folder / "problem")
    return [name for name in names if name != "start.py" and not name.startswith("variants/")]


def problem_hash(folder: Path) -> str:
    """Returns the SHA-256 of a run's problem.py and the modules that it imports."""
    texts = (read_source(folder / "problem" / name) for name in _judged_files(folder))
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()


def files_of_the_problem(run: Run) -> list[str]:
    """Returns the names of the problem's files. Others that have been put beside them do not count."""
    return list(run.info.problem_files) or _judged_files(run.folder)


def edited_problem(run: Run) -> str:
    """Returns the files of the problem that have been edited or removed since the run began, or an empty string."""
    paths = {name: run.folder / "problem" / name for name in files_of_the_problem(run)}
    if known := run.info.problem_files:
        texts = {name: edits.text_of(path, alone=True) or "" for name, path in paths.items()}
        return " and ".join(str(paths[name]) for name, text in texts.items() if edits.digest(text) != known[name])
    # An older run has one hash for all its files, so which of them it was is unknown.
    is_whole = problem_hash(run.folder) == run.info.problem_sha256
    return "" if is_whole else " or ".join(map(str, paths.values() or [run.folder / "problem" / "problem.py"]))


def check_writable(folder: Path) -> None:
    """Raises UserError if the folder cannot be written, so that no work is wasted. The folder need not exist yet."""
    nearest = next(each for each in (folder, *folder.absolute().parents) if os.path.lexists(each))
    try:
        with tempfile.TemporaryFile(dir=nearest, buffering=0) as file:
            file.write(b"?")
    except OSError as error:
        other = "copy the run elsewhere" if (folder / "run.json").exists() else "name another folder, as with --out DIR"
        raise UserError(f"Cannot write to {folder}: {error.strerror}. Fix that, or {other}.") from None


def write_file(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")  # `report` may write beside a running `tune`.
    try:
        with partial.open("w", encoding="utf-8", errors="replace", newline="") as file:
            file.write(without_secrets(text))
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def _write_kernel(path: Path, source: str) -> None:
    for name, text in bundle.files(path.name, source).items():
        write_file(path.parent / name, text)


def write_readme(run: Run) -> None:
    for name, text in readme.files(run).items():
        write_file(run.folder / name, text)


def create(out: Path, info: RunInfo, problem_files: dict[str, str]) -> Path:
    name = "".join(letter if letter.isalnum() or letter == "_" else "-" for letter in info.problem)
    folder = out / f"{date.today()}-{name}-{secrets.token_hex(3)}"
    out.mkdir(parents=True, exist_ok=True)
    with scratch.Folder(out) as temporary:
        partial = temporary / folder.name
        for relative, source in problem_files.items():
            write_file(partial / "problem" / relative, source)
        digests = {name: edits.digest(read_source(partial / "problem" / name)) for name in _judged_files(partial)}
        info = info.model_copy(update={"problem_sha256": problem_hash(partial), "problem_files": digests})
        write_file(partial / "run.json", info.model_dump_json(indent=2) + "\n")
        write_file(partial / "log.jsonl", "")
        return partial.rename(folder)


class Writer:
    """Writes to a run under a lock that keeps other processes out. `run` always reflects what has been written."""

    def __init__(self, folder: Path) -> None:
        if not (folder / "log.jsonl").exists():
            Run(folder)  # This refuses a run that has lost its log, before an empty one is made.
        self._log = (folder / "log.jsonl").open("a+b", buffering=0)
        try:
            fcntl.flock(self._log, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self.run = Run(folder)
            edits.check_best(self.run)
        except BaseException as error:
            self._log.close()
            if isinstance(error, BlockingIOError):
                raise UserError(f"Another workbench process is writing to {folder}. Wait for it, or stop it.") from None
            raise
        self._readme_due, self._writing = 0.0, threading.Lock()
        self._end_on_a_line()

    def _end_on_a_line(self) -> None:
        """Makes the log end in a whole line: a crash may have cut the last one, or an editor removed its newline."""
        size = self._log.truncate(self.run.whole_bytes)
        if size and os.pread(self._log.fileno(), 1, size - 1) != b"\n":
            self._log.write(b"\n")

    def __enter__(self) -> "Writer":
        return self

    def __exit__(self, *_: object) -> None:
        self._log.close()

    def append(self, event: Event) -> None:
        line = without_secrets(event.model_dump_json()).encode() + b"\n"
        while line:
            line = line[self._log.write(line) :]
        with self._writing:
            self.run.apply(event)
            os.fsync(self._log.fileno())
            unfinished.remove_all_but(self.run.folder, list(self.run.unfinished))

    def record(self, conversation: str, entries: Sequence[Entry]) -> None:
        """Adds to a conversation. Parallel requests call this from their own threads."""
        with self._writing:
            unfinished.append(self.run.folder, conversation, entries)
            so_far = self.run.unfinished.get(conversation, [])
            self.run.unfinished = self.run.unfinished | {conversation: [*so_far, *entries]}  # Readers take no lock.

    def reload(self) -> None:
        """Reads the log again after an interrupt, which may have come between writing an event and applying it."""
        with self._writing:
            self.run = Run(self.run.folder)
        self._end_on_a_line()

    def write(self, number: int, name: str, text: str | None) -> None:
        """Writes one of a round's files. None removes the file, which an interrupted attempt may have left."""
        if text is None:
            self.run.file(number, name).unlink(missing_ok=True)
        elif name == "kernel.py":
            _write_kernel(self.run.file(number, name), text)
        else:
            write_file(self.run.file(number, name), text)

    def publish(self, *, if_cheap: bool = False) -> None:
        """Writes best.py and the README. `if_cheap` limits the README, which grows with the run, to 2% of the time."""
        run = self.run
        if run.best and (result := run.evaluation(run.best.number)):
            _write_kernel(run.folder / "best.py", best_file.compose(run.kernel(run.best.number) or "", result.shapes))
        if not if_cheap or time.monotonic() >= self._readme_due:
            began = time.monotonic()
            write_readme(run)
            self._readme_due = began + 50 * (time.monotonic() - began)
