"""Keeps the compilers' caches in the user's cache folder, and prunes them to a size limit."""

import contextlib
import functools
import os
import shutil
import time
from pathlib import Path

from workbench import scratch
from workbench.errors import UserError

LIMIT_VARIABLE = "WORKBENCH_CACHE_GB"
DEFAULT_LIMIT_GB = 2.0
RECENT_S = 600
"""Least seconds between two prunings. An entry used more recently than this may be in use, and is not deleted."""
_VARIABLES = {"TRITON_CACHE_DIR": "triton", "TORCHINDUCTOR_CACHE_DIR": "inductor", "CUPY_CACHE_DIR": "cupy"}


def root() -> Path:
    with contextlib.suppress(OSError, RuntimeError):  # RuntimeError: a user without a home.
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "workbench"
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder
    (folder := _temporary_folder().path / "workbench").mkdir(exist_ok=True)
    return folder


@functools.cache
def _temporary_folder() -> scratch.Folder:
    """Returns a temporary folder for the caches, for when the home folder is read-only, as in many containers."""
    return scratch.Folder()


def variables() -> dict[str, str]:
    """Returns the cache environment variables for a process that compiles. A folder the user set is kept, unpruned."""
    folder = root()
    named = {name: os.environ.get(name) or str(folder / part) for name, part in _VARIABLES.items()}
    return named | {"XDG_CACHE_HOME": str(folder.parent)}


def limit_bytes() -> float:
    text = os.environ.get(LIMIT_VARIABLE) or str(DEFAULT_LIMIT_GB)
    with contextlib.suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 1e9
    raise UserError(f"{LIMIT_VARIABLE} is {text!r}. Give a number of gigabytes, such as 2 or 0.5.")


def entries() -> list[tuple[float, int, Path]]:
    """Returns each cache entry's time of last use, size in bytes and path, the least recently used first."""
    found = []
    for entry in root().glob("*/*"):
        with contextlib.suppress(OSError):  # Another process may be pruning at the same time.
            stats = [path.lstat() for path in (entry, *entry.rglob("*")) if not path.is_dir()] or [entry.lstat()]
            used = max(max(each.st_atime, each.st_mtime) for each in stats)
            found.append((used, sum(each.st_size for each in stats), entry))
    return sorted(found)


def cut_back() -> None:
    limit, stamp, now = limit_bytes(), root() / "last-measured", time.time()
    with contextlib.suppress(OSError):
        if stamp.exists() and 0 <= now - stamp.stat().st_mtime < RECENT_S:
            return
        stamp.touch()
    found = entries()
    total = sum(size for _, size, _ in found)
    for used, size, entry in found:
        if total <= limit or now - used < RECENT_S:
            return
        with contextlib.suppress(OSError):
            shutil.rmtree(entry) if entry.is_dir() and not entry.is_symlink() else entry.unlink()
        total -= size
