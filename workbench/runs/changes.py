"""The difference between two rounds' kernels."""

import difflib

from workbench.errors import UserError
from workbench.runs.reader import Run


def unified(run: Run, before: int, after: int) -> str:
    sides = []
    for number in (before, after):
        if (source := run.kernel(number)) is None:
            raise UserError(f"Round {number} has no kernel. `workbench show {run.folder.name}` lists the rounds.")
        sides.append([line + "\n" for line in source.removesuffix("\n").split("\n")])
    return "".join(
        difflib.unified_diff(sides[0], sides[1], f"rounds/{before:03d}/kernel.py", f"rounds/{after:03d}/kernel.py")
    )
