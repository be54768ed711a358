"""The fork server, which imports PyTorch once, forks a child process in milliseconds, and leaves no process behind.

It never touches CUDA and never runs a parallel PyTorch operation, because a fork survives neither.
Run with a folder, it serves the socket on its standard input. Run with `--once REQUESTS REPLIES`, it is
itself the child process, for ncu and compute-sanitizer, which must start the process that they examine.
"""

import contextlib
import ctypes
import gc
import json
import os
import shutil
import signal
import socket
import sys
import traceback
from pathlib import Path

import psutil

_SET_PDEATHSIG, _SET_CHILD_SUBREAPER = 1, 36


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def _kill_all_but(spared: set[int]) -> None:
    """Kills all other children. This process is a subreaper, so even a candidate's daemon is among them."""
    while strays := [child for child in psutil.Process().children() if child.pid not in spared]:
        for stray in strays:
            with contextlib.suppress(psutil.Error, ChildProcessError):
                stray.kill()
                os.waitpid(stray.pid, 0)


def _fork(control: socket.socket, channel: int, output: int, folder: Path) -> int:
    from workbench.harness.child.service import serve

    if pid := os.fork():
        return pid
    try:
        control.close()
        os.setsid()
        _prctl(_SET_PDEATHSIG, signal.SIGKILL)
        with contextlib.suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(output, 1)
        os.dup2(output, 2)
        with socket.socket(fileno=channel) as link:
            serve(link.makefile("rb"), link.makefile("wb"), folder)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _prepare() -> None:
    gc.disable()  # The imports make a million objects and no garbage.
    from workbench.harness.child.service import warm_up

    warm_up()
    gc.freeze()  # Otherwise a child's first garbage collection copies every page that it inherited.
    gc.enable()


def main(folder: Path) -> None:
    control = socket.socket(fileno=os.dup(0))
    _prctl(_SET_CHILD_SUBREAPER, 1)
    children: set[int] = set()
    try:
        _prepare()
        while True:
            data, descriptors, _, _ = socket.recv_fds(control, 1024, 2)
            if not data:  # The judge has closed the socket or died.
                return
            if descriptors:
                answer = _fork(control, descriptors[0], descriptors[1], folder)
                children.add(answer)
                for descriptor in descriptors:
                    os.close(descriptor)
            elif (pid := int(data)) not in children:  # It was a child of an earlier server, which has died.
                answer = -signal.SIGKILL
            else:
                os.kill(pid, signal.SIGKILL)
                answer = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
                children.remove(pid)
                _kill_all_but(children)
            control.send(json.dumps(answer).encode())
    except ConnectionError:
        pass
    finally:
        _kill_all_but(set())
        shutil.rmtree(folder, ignore_errors=True)


def once(requests: Path, replies: Path) -> None:
    from workbench.harness.child.service import serve

    _prctl(_SET_PDEATHSIG, signal.SIGKILL)
    with requests.open("rb") as source, replies.open("wb") as sink:
        if failure := serve(source, sink, requests.parent):
            sys.exit(failure.reason)


if __name__ == "__main__":
    if sys.argv[1] == "--once":
        once(Path(sys.argv[2]), Path(sys.argv[3]))
    else:
        main(Path(sys.argv[1]))
        os._exit(0)  # Tearing down PyTorch takes half a second, and nothing needs it.
