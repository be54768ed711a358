"""Finds and runs the CUDA toolkit's programs."""

import os
import shutil
from pathlib import Path

from workbench import processes
from workbench.errors import UserError


def find(program: str) -> str | None:
    """Returns the program's path from PATH, or else from the CUDA toolkit's bin folder, which is often not on PATH."""
    toolkit = Path(os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda")
    return shutil.which(program) or shutil.which(program, path=toolkit / "bin")


def export(command: list[str], limit_s: float, advice: str) -> processes.Finished:
    """Runs an Nsight tool to export a report. `advice` is added to the error if it times out."""
    name = Path(command[0]).name
    try:
        done = processes.run(command, limit_s, env=os.environ | {"LC_ALL": "C"})
    except OSError as error:
        raise UserError(f"{name} cannot be run: {error.strerror}. Install it again.") from None
    if done.status is None:
        raise UserError(f"{name} did not export the report in {limit_s} s. {advice}")
    return done
