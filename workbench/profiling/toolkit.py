"""Finds the CUDA toolkit's programs."""

import os
import shutil
from pathlib import Path


def find(program: str) -> str | None:
    """On PATH, or else in the toolkit, whose folder is often not on it."""
    toolkit = Path(os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda")
    return shutil.which(program) or shutil.which(program, path=toolkit / "bin")
