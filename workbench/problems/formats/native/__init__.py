"""The workbench's own format is a Python file that defines `problem = Problem(...)`."""

import sys
import types
from pathlib import Path
from typing import Any

from workbench.errors import ProblemError
from workbench.problems.task_format import TaskFormat


class Native(TaskFormat):
    title, pattern, solution_name = "Workbench", rb"\bProblem\(", "run"
    marker = "problem.py"

    def recognises(self, names: set[str]) -> bool:
        return "problem" in names

    def load(self, source: str, file: Path) -> Any:
        from workbench.problems import mistakes
        from workbench.problems.problem import Problem

        module = sys.modules["workbench_problem"] = types.ModuleType("workbench_problem")
        module.__file__ = str(file)
        exec(compile(source, file, "exec"), vars(module))
        problem = getattr(module, "problem", None)
        if not isinstance(problem, Problem):
            raise ProblemError(mistakes.why_no_problem(vars(module)))
        mistakes.check_inputs_signature(problem)
        return problem


FORMAT = Native()
