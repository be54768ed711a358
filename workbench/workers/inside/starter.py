"""Runs TorchInductor, which changes a process's global state, and may take long or die."""

from pathlib import Path
from typing import Any

from workbench.problems.load import load_file
from workbench.problems.overrides import Overrides
from workbench.records import Failure, Shape
from workbench.text import one_line
from workbench.workers.replies import Written


class Starter:
    def __init__(self, problem_file: str) -> None:
        self._problem = load_file(Path(problem_file))

    def write(self, _: list[Any], shapes: list[Shape], dtype: str) -> tuple[Written, list[Any]]:
        from workbench.inductor.start import write_start  # Seconds of imports, of modules that may have moved.

        return Written(source=write_start(Overrides(dtype=dtype).apply(self._problem), shapes)), []

    def failure(self, error: BaseException) -> Failure:
        first_line = str(error).strip().partition("\n")[0]
        kind = "" if type(error) is ValueError else f"{type(error).__name__}: "
        return Failure(verdict="error", reason=one_line(kind + first_line, 300))
