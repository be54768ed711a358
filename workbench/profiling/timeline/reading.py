"""Detects the format of a timeline file from its content, and reads it within the size limit."""

import gzip
import io
import json
import re
import shutil
import zlib
from pathlib import Path
from typing import IO, Literal

from workbench import scratch
from workbench.errors import UserError
from workbench.profiling.timeline import chrome, nsys_database, nsys_stats, nsys_tool
from workbench.profiling.timeline.events import Timeline
from workbench.profiling.timeline.json_stream import TRUNCATED
from workbench.profiling.timeline.nsys_stats import Sums

MAX_BYTES = 8 * 2**30
"""The largest JSON or CSV file that is read, after decompression."""
Form = Literal["json", "sqlite", "report", "csv"]
_HEAD_BYTES = 2**16
_DAMAGED_GZIP = (gzip.BadGzipFile, EOFError, zlib.error)
_TOO_LARGE = f"it is past the limit of {MAX_BYTES >> 30} GiB, unpacked. Record fewer steps, or without stacks."


def form_of(path: Path) -> Form | None:
    """Returns the file's timeline format, or None for any other file, such as one of ncu's."""
    if not path.is_file():  # Peeking at a pipe would consume its data.
        return None
    try:
        with _open(path) as file:
            head = file.read(_HEAD_BYTES)
    except (OSError, *_DAMAGED_GZIP):
        return "json" if ".json" in path.suffixes else None
    if head.startswith(b"SQLite format 3"):
        return "sqlite"
    if head.startswith(b"NVIDIA Tegra") or path.suffix in (".nsys-rep", ".qdrep"):
        return "report"
    text = head.decode(json.detect_encoding(head), errors="replace")
    if re.search(r"(?m)^==PROF==", text):
        return None
    if re.match(r'\s*(\{\s*["}]|\[\s*[\[\]{])', text):
        return "json"
    return "csv" if any(nsys_stats.HEADER.match(line[:1000]) for line in text.splitlines()) else None


def files_of(path: Path) -> list[Path]:
    if path.is_dir():
        return _files_in(path)
    if not path.is_file() or not form_of(path):
        why = "is no PyTorch trace and no Nsight Systems profile" if path.exists() else "does not exist"
        raise UserError(f"{path} {why}. Give such a file, or a folder of them.")
    return [path]


def _files_in(folder: Path) -> list[Path]:
    """Returns the folder's traces, or else its nsys reports, without duplicates, hidden files or unrelated JSON."""
    forms = {file: form_of(file) for file in sorted(folder.glob("[!.]*"))}
    traces = [file for file, form in forms.items() if form == "json" and _looks_like_a_trace(file)]
    traces = [file for file in traces if not (file.suffix == ".gz" and file.with_suffix("") in traces)]
    reports = [
        file
        for file, form in forms.items()
        if form == "sqlite" or (form == "report" and file.with_suffix(".sqlite") not in forms)
    ]
    if not traces and not reports:
        raise UserError(f"{folder} holds no PyTorch trace and no Nsight Systems report. Give a file, or their folder.")
    return traces or reports


def read(path: Path) -> Timeline | Sums:
    try:
        form = form_of(path)
        if form in ("sqlite", "report"):
            return _read_database(path, form)
        tail = _tail(path)
        if form == "json" and not tail.rstrip(b"\0 \t\r\n").endswith((b"}", b"]")):
            raise UserError(TRUNCATED)
        with _open(path) as file:
            encoding = json.detect_encoding(file.read(4))
            file.seek(0)
            text = io.TextIOWrapper(file, encoding, errors="replace")
            return chrome.read(text) if form == "json" else nsys_stats.read(text)
    except _DAMAGED_GZIP:
        raise UserError(f"Cannot read {path}: it is a truncated or damaged gzip file. Copy it again.") from None
    except UserError as error:
        raise UserError(f"Cannot read {path}: {error}") from None


def _read_database(path: Path, form: Form | None) -> Timeline:
    if form == "sqlite" and not _is_packed(path):
        return nsys_database.read(path)
    with scratch.Folder() as temporary:
        database = Path(temporary, "export.sqlite")
        if form == "report":
            nsys_tool.export(path, database)
        else:
            _tail(path)
            with _open(path) as packed, database.open("wb") as plain:
                shutil.copyfileobj(packed, plain)
        return nsys_database.read(database)


def _tail(path: Path) -> bytes:
    """Returns the file's last bytes, so that a truncated or oversized file is refused before any parsing."""
    size, tail = path.stat().st_size, b""
    if size > MAX_BYTES:
        raise UserError(_TOO_LARGE)
    with _open(path) as file:
        if not _is_packed(path):
            file.seek(max(0, size - _HEAD_BYTES))
        while block := file.read(2**20):
            tail = tail[-_HEAD_BYTES:] + block
            if file.tell() > MAX_BYTES:
                raise UserError(_TOO_LARGE)
    return tail if tail.strip() else b"}"  # If the tail is all whitespace, only parsing can detect truncation.


def _looks_like_a_trace(path: Path) -> bool:
    try:
        with _open(path) as file:
            head = file.read(_HEAD_BYTES)
    except _DAMAGED_GZIP:
        return True  # Reading it then reports the damage, so that a rank is not silently dropped.
    return bool(
        re.search(r'"(traceEvents|schemaVersion|ph)"', head.decode(json.detect_encoding(head), errors="replace"))
    )


def _is_packed(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) == b"\x1f\x8b"


def _open(path: Path) -> IO[bytes]:
    return gzip.open(path) if _is_packed(path) else path.open("rb")  # type: ignore[return-value]
