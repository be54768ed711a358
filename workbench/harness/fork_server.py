"""Starts the fork server and asks it for processes. This module loads without PyTorch, so both can import at once."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from workbench import caches, scratch
from workbench.errors import DeviceError
from workbench.text import SECRET_NAME, last_line

_KEPT = (
    *("PATH", "HOME", "LANG", "LC_", "TMPDIR", "LD_", "LIBRARY_PATH", "CPATH", "CC", "CXX"),
    *("PYTHON", "CUDA", "NVIDIA_", "CUBLAS", "CUDNN", "TORCH", "PYTORCH_", "TRITON_", "CUPY_", "OPENBLAS_", "USER"),
    *("HIP_", "ROCR_", "ROCM", "HSA_", "WORKBENCH_LOCK_DIR", caches.LIMIT_VARIABLE),
)
_SET = {
    # Child processes run in parallel, one to a core.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    # Keeps the interpreter's arrays out of mmap, whose page faults cost more than its arithmetic.
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**28),
    "TRITON_INTERPRET": "0",
    "TRITON_DISABLE_LINE_INFO": "0",
    "PYTHONUNBUFFERED": "1",
}


def child_environment() -> dict[str, str]:
    """Returns only the variables that compilers and drivers need. An allowlist cannot leak an oddly named API key."""
    kept = {
        name: value for name, value in os.environ.items() if name.startswith(_KEPT) and not SECRET_NAME.search(name)
    }
    package_root = str(Path(__file__).resolve().parents[2])
    search_path = [str(Path(part).resolve()) for part in kept.get("PYTHONPATH", "").split(os.pathsep) if part]
    if not package_root.endswith(("site-packages", "dist-packages")):
        search_path.append(package_root)
    return {**kept, **_SET, **caches.variables(), "PYTHONPATH": os.pathsep.join(search_path)}


SERVER_COMMAND = [sys.executable, "-P", "-m", "workbench.harness.fork_server_main"]


class ForkServer:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._start()

    def _start(self) -> None:
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._folder = scratch.Folder()
        with theirs:
            self._process = subprocess.Popen(
                [*SERVER_COMMAND, str(self._folder.path)],
                stdin=theirs.fileno(),
                stdout=self._log,
                stderr=self._log,
                env=child_environment(),
                start_new_session=True,
            )

    def _ask(self, data: bytes, descriptors: list[int]) -> int | None:
        try:
            socket.send_fds(self._control, [data], descriptors)
            return json.loads(self._control.recv(64))
        except (OSError, ValueError):
            return None
        except BaseException:  # An interrupt leaves a reply unread, which the next request would get.
            self.close()
            raise

    def fork(self, channel: int, output: int) -> int:
        with self._lock:
            pid = self._ask(b"fork", [channel, output])
            if pid is None:  # A candidate, or Linux's out-of-memory killer, ended the server.
                self.close()
                self._start()
                pid = self._ask(b"fork", [channel, output])
            if pid is None:
                raise DeviceError(f"Child processes do not start: {last_line(self._log)}. Run `workbench doctor`.")
            return pid

    def kill(self, pid: int) -> int | None:
        """Kills a child and its descendants. Returns its exit status, or the negated number of the fatal signal."""
        with self._lock:
            return self._ask(str(pid).encode(), [])

    def close(self) -> None:
        self._control.close()
        self._process.wait()
        self._log.close()
        self._folder.close()
