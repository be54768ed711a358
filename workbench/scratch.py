"""Temporary folders that the next run clears if a kill leaves them behind."""

import contextlib
import fcntl
import os
import shutil
import tempfile
import weakref
from pathlib import Path

_PREFIX = "workbench-tmp-"


class Folder:
    """A temporary folder. It is locked for as long as it is in use, and Linux unlocks it however its process ends."""

    def __init__(self, within: Path | None = None) -> None:
        """A folder `within` one of the user's is hidden."""
        parent, prefix = within or Path(tempfile.gettempdir()), "." * bool(within) + _PREFIX
        clear(parent)
        unlocked = Path(tempfile.mkdtemp(prefix=".", dir=parent))  # No other run takes this name for a stale folder's.
        descriptor = os.open(unlocked, os.O_RDONLY)
        with contextlib.suppress(OSError):  # NFS locks no folders, so there none is ever cleared.
            fcntl.flock(descriptor, fcntl.LOCK_SH)
        self.path = unlocked.rename(parent / f"{prefix}{unlocked.name[1:]}")
        self.close = weakref.finalize(self, _remove, self.path, descriptor, os.getpid())

    def __enter__(self) -> Path:
        return self.path

    def __exit__(self, *_: object) -> None:
        self.close()


def _remove(path: Path, descriptor: int, owner: int) -> None:
    if owner == os.getpid():  # A forked process leaves its parent's folders alone.
        shutil.rmtree(path, ignore_errors=True)
    os.close(descriptor)


def clear(parent: Path) -> None:
    """Removes the temporary folders in `parent` that no process holds."""
    for path in (*parent.glob(f"{_PREFIX}*"), *parent.glob(f".{_PREFIX}*")):
        with contextlib.suppress(OSError):
            descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(path)
            finally:
                os.close(descriptor)
