"""Computes the unified diff between two kernels."""

import difflib
import re

from workbench.errors import UserError
from workbench.runs.reader import Run


def lines_of(source: str) -> list[str]:
    """Splits the source into lines as git does. `str.splitlines` would also split at form feeds."""
    return re.findall(r"[^\n]*\n|[^\n]+", source)


def patch(before: str, after: str, name_before: str, name_after: str) -> str:
    lines = difflib.unified_diff(lines_of(before), lines_of(after), name_before, name_after)
    return "".join(line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in lines)


def kernel_of(run: Run, number: int) -> str:
    if (source := run.kernel(number)) is None:
        raise UserError(f"Round {number} has no kernel. `workbench show {run.folder}` lists the rounds.")
    return source


def unified(run: Run, before: int, after: int) -> str:
    names = (f"rounds/{number:03d}/kernel.py" for number in (before, after))
    return patch(kernel_of(run, before), kernel_of(run, after), *names)
