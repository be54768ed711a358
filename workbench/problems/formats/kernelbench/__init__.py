"""A KernelBench task defines `Model` and `get_inputs`, and its solution defines `ModelNew`."""

from pathlib import Path
from typing import Any

from workbench.problems.task_format import Recipe, TaskFormat


class KernelBench(TaskFormat):
    title, pattern, solution_name = "KernelBench", rb"def get_inputs\b", "ModelNew"
    export_name = "kernelbench"

    def recognises(self, names: set[str]) -> bool:
        return {"Model", "get_inputs"} <= names and "problem" not in names

    def load(self, source: str, file: Path) -> Any:
        from workbench.problems.formats.kernelbench.task import KernelBenchTask

        return KernelBenchTask(source, file).as_problem()

    def as_run(self, solution: Any, recipe: Recipe, pause: Any) -> Any:
        from workbench.problems.formats.kernelbench.solution import Solution

        return Solution(solution, recipe.fields, pause)


FORMAT = KernelBench()
