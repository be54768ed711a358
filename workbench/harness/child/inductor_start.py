"""Runs TorchInductor in a child process, because it changes global state, and may be slow or crash."""

from pathlib import Path
from typing import Any

from workbench.harness.replies import Handled, Written
from workbench.harness.requests import WriteStart
from workbench.problems.load import load_file
from workbench.problems.overrides import Overrides
from workbench.records import Failure
from workbench.text import one_line


class StartWriter:
    def handle(self, request: WriteStart, _: list[Any]) -> Handled:
        from workbench.inductor.start import write_start  # This takes seconds, and uses private modules that may move.

        problem = Overrides.given(None, request.dtype, request.allow).apply(load_file(Path(request.problem_file)))
        return Written(source=write_start(problem, request.shapes)), []

    def failure(self, error: BaseException) -> Failure:
        first_line = str(error).strip().partition("\n")[0]
        kind = "" if type(error).__name__ in ("ValueError", "Frozen") else f"{type(error).__name__}: "
        return Failure(verdict="error", reason=one_line(kind + first_line, 300))
