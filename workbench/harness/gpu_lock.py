"""Lets one Evaluator at a time use a GPU, among all the workbench processes and users of a machine."""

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
    """A reentrant file lock that the threads of one Evaluator share. Linux releases it however the process ends."""

    def __init__(self, uuid: str | None) -> None:
        """A `uuid` of None means that there is no GPU, and the lock then does nothing."""
        self.uuid = uuid
        self.progress: Progress = quiet
        self._guard, self._holds = threading.Lock(), 0
        self._descriptor: int | None = None
        self._waited: tuple[float, float | None] = 0.0, None

    def waited_s(self) -> float:
        """Returns the total seconds spent waiting for the lock, including a wait that is in progress."""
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
        # The lock file is not in TMPDIR, because cluster schedulers give each job its own.
        path = Path(os.environ.get(FOLDER_VARIABLE) or "/tmp") / f"workbench-{self.uuid}.lock"
        try:
            # Linux refuses O_CREAT on another user's file in /tmp, and NFS refuses to lock a file opened read-only.
            with contextlib.suppress(FileExistsError), path.open("x") as new:
                os.fchmod(new.fileno(), 0o666)
            return os.open(path, os.O_RDWR)
        except OSError as error:
            raise DeviceError(
                f"Cannot use the GPU's lock {path}: {error.strerror}. Set {FOLDER_VARIABLE} to a folder that all who "
                "use this GPU can write to."
            ) from None
