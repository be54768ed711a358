"""Caches the output of NVRTC and g++ on disk, under a hash of all their inputs."""

import hashlib
import tempfile
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from workbench.caches import root


def cached(ingredients: object, suffix: str, make: Callable[[Path], object]) -> Path:
    """Returns the cached file, calling `make` if it is missing. A lock and a rename make this safe across processes."""
    path = root() / "cuda" / (hashlib.sha256(repr(ingredients).encode()).hexdigest()[:32] + suffix)
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        with FileLock(path.with_suffix(".lock")), tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            if not path.exists():
                make(Path(scratch) / path.name)
                (Path(scratch) / path.name).replace(path)
    return path
