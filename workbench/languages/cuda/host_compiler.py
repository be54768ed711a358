"""Builds the emulator's runtime, and each translated kernel, with g++."""

import ctypes
import functools
import platform
import shutil
import subprocess
from pathlib import Path

import torch

from workbench.languages.cuda.cache import cached
from workbench.languages.cuda.nvrtc import NATIVE
from workbench.languages.faults import Unsupported

_FLAGS = (
    *("-std=c++17", "-shared", "-fPIC", "-fno-plt", "-fno-semantic-interposition", "-w"),
    *("-fwrapv", "-fno-strict-aliasing", "-ffp-contract=off", "-fno-math-errno"),
    # The emulator's fibers leave their stacks without returning, which these features do not expect.
    *("-fno-exceptions", "-fno-stack-protector", "-fcf-protection=none"),
)


def load(kernel_text: str) -> ctypes.CDLL:
    """Builds and loads a shared library that exports the function `kernel`, and the runtime's function `run`."""
    return ctypes.CDLL(str(_build(kernel_text, "-O1", str(_runtime()))))


@functools.cache
def _runtime() -> Path:
    return _build(
        "".join(f'#include "{path.name}"\n' for path in sorted(NATIVE.glob("*.cpp"))), "-O2", "-Wl,-Bsymbolic-functions"
    )


def _build(text: str, *options: str) -> Path:
    has_fma = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    flags = [*_FLAGS, *(("-mavx2", "-mfma") if has_fma else ()), *options]

    def make(path: Path) -> None:
        if not shutil.which("g++"):
            raise Unsupported("running CUDA without a GPU needs g++, which is not on PATH. Install it: apt install g++")
        path.with_suffix(".cpp").write_text(text)
        command = ["g++", f"-I{NATIVE}", str(path.with_suffix(".cpp")), *flags, "-o", str(path)]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        if done.returncode:
            first = next((line for line in done.stderr.splitlines() if "error" in line), done.stderr[-300:])
            raise Unsupported(f"g++ (11 or later) could not build the kernel for the CPU: {first.split('error: ')[-1]}")

    sources = [path.read_text() for path in sorted(NATIVE.iterdir())]
    return cached((text, flags, sources, platform.machine()), ".so", make)
