"""Lets one session at a time use a GPU, among all the workbench processes and users of a machine."""

import contextlib
import fcntl
import os
import threading
import time
from pathlib import Path

from workbench.errors import DeviceError
from workbench.records import Progress, quiet

FOLDER_VARIABLE = "WORKBENCH_LOCK_DIR"


class GpuLock:
    """The threads of one session share it, and may nest it. The kernel frees it however the process ends."""

    def __init__(self, uuid: str | None) -> None:
        """Without a UUID there is no GPU, and nothing to wait for."""
        self.uuid = uuid
        self.progress: Progress = quiet
        self._guard, self._holds = threading.Lock(), 0
        self._descriptor: int | None = None
        self._waited: tuple[float, float | None] = 0.0, None

    def waited_s(self) -> float:
        """In all, with the wait that is going on."""
        before_s, since = self._waited
        return before_s if since is None else before_s + time.monotonic() - since

    def __enter__(self) -> None:
        with self._guard:
            if self.uuid and not self._holds:
                self._acquire()
            self._holds += 1

    def __exit__(self, *_: object) -> None:
        with self._guard:
            self._holds -= 1
            if not self._holds and self._descriptor is not None:
                os.close(self._descriptor)
                self._descriptor = None

    def _acquire(self) -> None:
        descriptor = self._open()
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                self._waited = self.waited_s(), time.monotonic()
                self.progress("waiting for the GPU, which another job has")
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        except BaseException:
            os.close(descriptor)
            raise
        finally:
            self._waited = self.waited_s(), None
        self._descriptor = descriptor

    def _open(self) -> int:
        # Not in TMPDIR, which schedulers give each job for itself.
        path = Path(os.environ.get(FOLDER_VARIABLE) or "/tmp") / f"workbench-{self.uuid}.lock"
        try:
            # Linux refuses O_CREAT on another user's file in /tmp, and NFS a lock on a file that is only read.
            with contextlib.suppress(FileExistsError), path.open("x") as new:
                os.fchmod(new.fileno(), 0o666)
            return os.open(path, os.O_RDWR)
        except OSError as error:
            raise DeviceError(
                f"Cannot use the GPU's lock {path}: {error.strerror}. Set {FOLDER_VARIABLE} to a folder that all who "
                "use this GPU can write to."
            ) from None
