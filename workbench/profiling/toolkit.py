"""Finds and runs the CUDA toolkit's programs."""

import os
import shutil
from pathlib import Path

from workbench import processes
from workbench.errors import UserError


def find(program: str) -> str | None:
    """On PATH, or else in the toolkit, whose folder is often not on it."""
    toolkit = Path(os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda")
    return shutil.which(program) or shutil.which(program, path=toolkit / "bin")


def export(command: list[str], limit_s: float, advice: str) -> processes.Finished:
    """Has an Nsight tool export a report. `advice` is for when that takes too long."""
    name = Path(command[0]).name
    try:
        done = processes.run(command, limit_s, env=os.environ | {"LC_ALL": "C"})
    except OSError as error:
        raise UserError(f"{name} cannot be run: {error.strerror}. Install it again.") from None
    if done.status is None:
        raise UserError(f"{name} did not export the report in {limit_s} s. {advice}")
    return done
