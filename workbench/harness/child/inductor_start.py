"""Runs TorchInductor, which changes a process's global state, and may take long or die."""

from pathlib import Path
from typing import Any

from workbench.harness.replies import Written
from workbench.problems.load import load_file
from workbench.problems.overrides import Overrides
from workbench.records import Failure, Shape
from workbench.text import one_line


class StartWriter:
    def write(self, _: list[Any], problem_file: str, shapes: list[Shape], dtype: str) -> tuple[Written, list[Any]]:
        from workbench.inductor.start import write_start  # Seconds of imports, of modules that may have moved.

        problem = Overrides.given(None, dtype).apply(load_file(Path(problem_file)))
        return Written(source=write_start(problem, shapes)), []

    def failure(self, error: BaseException) -> Failure:
        first_line = str(error).strip().partition("\n")[0]
        kind = "" if type(error) is ValueError else f"{type(error).__name__}: "
        return Failure(verdict="error", reason=one_line(kind + first_line, 300))
