"""Reads, shortens, redacts and formats text that comes from users, models and compilers."""

import json
import os
import re
from pathlib import Path
from typing import IO

from workbench.errors import UserError

MAX_SOURCE_BYTES = 1_000_000
SECRET_NAME = re.compile(r"KEY|TOKEN|SECRET|PASSW|CREDENTIAL|AUTH", re.IGNORECASE)
"""The variables that are kept from other processes, where leaving out too many does no harm."""
_HOLDS_A_SECRET = re.compile(r"(KEY|TOKEN|SECRET|CREDENTIAL|AUTH(ORI[SZ]ATION)?)S?(?![A-Z])|PASS(W|PHRASE)", re.I)
_NAMES_SOMETHING = re.compile(r"_(NAME|EMAIL|USER|PATH|FILE|DIR|SOCK|TYPE|METHOD)$", re.IGNORECASE)
_ABSOLUTE_PATH = re.compile(r"(?<![\w./:)\]>-])/(?:[\w.+@~-]+/)+([\w.+@~-]*)")
_CODING = re.compile(r"\A((?:(?:#.*)?\n)?[ \t]*#.*?coding[:=][ \t]*)(?!(?i:utf-?8)\b)[-\w.]+")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def read_source(path: Path, kind: str = "Python") -> str:
    """Returns a file's text with Unix newlines, whether an editor saved it as UTF-8, UTF-16 or UTF-32."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_SOURCE_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Give the path of a {kind} file.") from None
    if len(data) > MAX_SOURCE_BYTES:
        raise UserError(f"{path} is over {MAX_SOURCE_BYTES:,} bytes. Give a {kind} source file.")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    text = re.sub(r"\r\n?", "\n", text)
    return _CODING.sub(r"\1utf-8", text)  # Copies are saved as UTF-8, so the coding declaration must say so.


def shorten(text: str, limit: int) -> str:
    """Returns the head and the tail of a long text, with a note of how much was cut between them."""
    if len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]}\n[... {len(text) - 2 * half} characters cut ...]\n{text[-half:]}"


def one_line(text: str, limit: int = 200) -> str:
    line = " ".join(printable(text).split())
    return line if len(line) <= limit else line[: limit - 3] + "..."


def last_line(log: IO[bytes]) -> str:
    """Returns the last line of a process's log, redacted and shortened for an error message."""
    size = os.fstat(log.fileno()).st_size
    tail = os.pread(log.fileno(), 4000, max(size - 4000, 0)).decode(errors="replace")
    return one_line(publishable(tail.strip().rpartition("\n")[2]), 300).rstrip(".")


def printable(text: str) -> str:
    """Removes the control characters with which a text could send escape sequences to a terminal."""
    return _CONTROL.sub("", text)


def without_secrets(text: str) -> str:
    for name, value in os.environ.items():
        if len(value) >= 12 and _HOLDS_A_SECRET.search(name) and not _NAMES_SOMETHING.search(name):
            text = text.replace(value, f"<{name}>")
    return text


def publishable(message: str, mark: str = "") -> str:
    """Redacts API keys from a message, and cuts absolute paths, which hold user names, down to the file's name."""
    for folder in (str(Path.cwd()), str(Path.home())):
        if folder != "/":  # These may hold spaces, which the pattern stops at.
            message = message.replace(folder + "/", "/_/")
    return _ABSOLUTE_PATH.sub(rf"{mark}\1", printable(without_secrets(message)))


def fenced(text: str, language: str = "") -> str:
    """Wraps the text in a Markdown code block that it cannot break out of."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall(r"`+", text))])
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"


def format_shape(shape: dict[str, int]) -> str:
    return " ".join(f"{axis}={size}" for axis, size in shape.items())


def shape_names(shapes: list[dict[str, int]]) -> list[str]:
    """Returns a short name for each shape, made of only the axes in which the shapes differ."""
    axes = [axis for axis in shapes[0] if len({shape.get(axis) for shape in shapes}) > 1] if shapes else []
    return [format_shape({axis: size for axis, size in shape.items() if axis in axes} or shape) for shape in shapes]


def format_config(config: dict) -> str:
    return format_shape(config) or "defaults"


def format_time(time_us: float) -> str:
    return f"{time_us / 1000:.3f} ms" if time_us >= 1000 else f"{time_us:.1f} us"


def format_cost(cost_usd: float | None) -> str:
    if cost_usd is None:
        return "unknown"
    return f"${cost_usd:.4f}" if 0 < cost_usd < 0.1 else f"${cost_usd:.2f}"
