"""Keeps what the compilers make on disk, under a hash of all that went into it."""

import hashlib
import tempfile
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from workbench.caches import root


def cached(ingredients: object, suffix: str, make: Callable[[Path], object]) -> Path:
    """The file that `make` writes. Workers that want the same one wait for the first, and none sees half of it."""
    path = root() / "cuda" / (hashlib.sha256(repr(ingredients).encode()).hexdigest()[:32] + suffix)
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        with FileLock(path.with_suffix(".lock")), tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            if not path.exists():
                make(Path(scratch) / path.name)
                (Path(scratch) / path.name).replace(path)
    return path
