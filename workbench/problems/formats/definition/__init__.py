"""A FlashInfer-Bench or SOL-ExecBench task is a JSON definition with a file of workloads, and so is its solution."""

from pathlib import Path
from typing import Any

from workbench.problems.formats.definition import reading
from workbench.problems.task_format import Recipe, TaskFormat, Translated


class Definition(TaskFormat):
    title, marker, solution_name = "FlashInfer-Bench or SOL-ExecBench", "definition.json", "run"
    export_name, suffix, pattern = "solution", ".json", rb'"reference"\s*:'

    def recognises(self, names: set[str]) -> bool:
        return {"DEFINITION", "WORKLOADS"} <= names

    def translate(self, path: Path) -> Translated | None:
        file = path if path.suffix == ".json" else path / self.marker
        return reading.translate(file) if file.is_file() else None

    def read_solution(self, path: Path) -> str | None:
        return reading.read_solution(path) if path.suffix == ".json" else None

    def load(self, source: str, file: Path) -> Any:
        from workbench.problems.formats.definition.task import DefinitionTask

        return DefinitionTask(source, file).as_problem()

    def as_run(self, solution: Any, recipe: Recipe, pause: Any) -> Any:
        from workbench.problems.formats.definition.task import as_run

        return as_run(solution, recipe.fields)


FORMAT = Definition()
