"""A run's unfinished/ folder, which holds each conversation with an agent until it has become a round."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

from workbench.agents.conversation import ENTRY, Entry, Opened
from workbench.errors import UserError
from workbench.text import without_secrets

FOLDER = "unfinished"


def opening(entries: Sequence[Entry]) -> Opened:
    return next(each for each in reversed(entries) if isinstance(each, Opened))


def read(run: Path) -> dict[str, list[Entry]]:
    found = {}
    for path in sorted((run / FOLDER).glob("[!.]*.jsonl")):
        with contextlib.suppress(FileNotFoundError):  # A running `tune` has just finished it.
            if entries := _entries(path):
                found[path.stem] = entries
    return found


def _entries(path: Path) -> list[Entry]:
    *lines, _ = path.read_bytes().removeprefix(b"\xef\xbb\xbf").split(b"\n")  # A kill may have cut the last one short.
    try:
        entries = [ENTRY.validate_json(line) for line in lines if line.strip()]
    except ValueError:
        entries = None
    if entries is None or (entries and not isinstance(entries[0], Opened)):
        raise UserError(f"{path} is damaged. Restore it, or delete it to give up that round and its accounts.")
    return entries


def append(run: Path, name: str, entries: Sequence[Entry]) -> None:
    """Appends entries with one write, in place of a last line that a kill cut short."""
    (run / FOLDER).mkdir(exist_ok=True)
    with (run / FOLDER / f"{name}.jsonl").open("a+b") as file:
        if (size := file.tell()) and os.pread(file.fileno(), 1, size - 1) != b"\n":
            file.truncate(os.pread(file.fileno(), size, 0).rfind(b"\n") + 1)
        file.write("".join(without_secrets(each.model_dump_json()) + "\n" for each in entries).encode())
        file.flush()
        os.fsync(file.fileno())


def remove_all_but(run: Path, names: Sequence[str]) -> None:
    for path in (run / FOLDER).glob("*.jsonl"):
        if path.stem not in names:
            path.unlink()
    with contextlib.suppress(OSError):
        (run / FOLDER).rmdir()
