"""Checks the machine before a failure is blamed on a candidate: the disks, and a known-good kernel on the GPU."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from workbench import caches
from workbench.errors import DeviceError, ProblemError
from workbench.evaluation.machine import Machine
from workbench.harness.candidate_processes import CandidateProcesses
from workbench.harness.child_process import Failed, TimeLimit
from workbench.harness.requests import Become, Call, Load
from workbench.text import one_line

TIMEOUT_S = 120
ROOM_BYTES = 2**22
KNOWN_GOOD = """
import torch
import triton
import triton.language as tl


@triton.jit
def known_good(x_ptr, y_ptr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y_ptr + at, 2 * tl.load(x_ptr + at) + 1)


def run(x):
    y = torch.empty_like(x)
    known_good[(x.numel() // 256,)](x, y, BLOCK=256)
    return y
"""


@contextlib.contextmanager
def doubting_the_device(machine: Machine) -> Iterator[None]:
    """Checks the GPU if the block raises, because a bad GPU also breaks the reference and the judge's arithmetic."""
    try:
        yield
    except (ProblemError, RuntimeError) as error:
        check_device(machine, str(error))
        if machine.target.uuid and isinstance(error, RuntimeError):
            _check_own_context()
        raise


def _check_own_context() -> None:
    try:
        torch.cuda.synchronize()
    except RuntimeError as error:
        raise ProblemError(
            f"The reference broke the judge's CUDA context: {one_line(str(error), 200)}. Look for an index that leaves "
            "its range at other sizes; with CUDA_VISIBLE_DEVICES= (empty), PyTorch names the line."
        ) from None


def check_disks() -> None:
    """Raises DeviceError on a full disk, which breaks compilers in many ways. Only a real write reveals a quota."""
    for folder in {tempfile.gettempdir(), caches.variables()["TRITON_CACHE_DIR"]}:
        try:
            Path(folder).mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=folder) as file:
                file.write(bytes(ROOM_BYTES))
        except OSError as error:
            raise DeviceError(
                f"The compilers cannot write to {folder}: {error.strerror}. Make room, or set TMPDIR and "
                "XDG_CACHE_HOME to other folders."
            ) from None


def check_device(machine: Machine, after: str) -> None:
    """Raises DeviceError if the GPU fails a known-good kernel. `after` is the failure that prompted the check."""
    if machine.target.evidence != "measured":
        return
    x = torch.arange(2.0**18)  # This gives every SM some programs, and float32 holds the values exactly.
    become, load = Become(kind="gpu", gpu=machine.target.gpu, cold=False), Load(source=KNOWN_GOOD)
    try:
        with (
            machine.lock,
            CandidateProcesses(machine.server, become, load, TimeLimit(TIMEOUT_S)) as processes,
            processes.borrow("gpu") as child,
        ):
            if torch.equal(child.ask(Call(), [x])[1][0], 2 * x + 1):
                return
        cause = "wrong values"
    except Failed as failed:
        cause = one_line(failed.failure.reason.partition("\n")[0], 300).rstrip(".")
    raise DeviceError(
        f"The GPU {machine.target.uuid} fails a known-good kernel in a fresh process ({cause}), so this is not held "
        f"against the candidate: {one_line(after, 200).rstrip('.')}. Run `workbench doctor` there, or choose another "
        "GPU with CUDA_VISIBLE_DEVICES."
    )
