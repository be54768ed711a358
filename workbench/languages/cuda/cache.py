"""Keeps what the compilers make on disk, under a hash of all that went into it."""

import contextlib
import functools
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock


def cached(ingredients: object, suffix: str, make: Callable[[Path], object]) -> Path:
    """The file that `make` writes. Workers that want the same one wait for the first, and none sees half of it."""
    path = _folder() / (hashlib.sha256(repr(ingredients).encode()).hexdigest()[:32] + suffix)
    if not path.exists():
        with FileLock(path.with_suffix(".lock")), tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            if not path.exists():
                make(Path(scratch) / path.name)
                (Path(scratch) / path.name).replace(path)
    return path


def _folder() -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "workbench" / "cuda"
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder if os.access(folder, os.W_OK) else Path(_temporary_folder().name)


@functools.cache
def _temporary_folder() -> tempfile.TemporaryDirectory:
    """For a home that is read-only, as in many containers."""
    return tempfile.TemporaryDirectory(prefix="workbench-cuda-")
