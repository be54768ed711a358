"""A GPU MODE task is a folder with task.yml and reference.py, and its solution defines `custom_kernel`."""

import pprint
from pathlib import Path
from typing import Any

from workbench import bundle
from workbench.errors import ProblemError
from workbench.problems.task_format import Recipe, TaskFormat, Translated
from workbench.text import one_line, printable, read_source

RECORD_NAME = "GPU_MODE"


class GpuMode(TaskFormat):
    title, marker, solution_name, export_name = "GPU MODE", "task.yml", "custom_kernel", "gpumode"

    def recognises(self, names: set[str]) -> bool:
        return RECORD_NAME in names

    def translate(self, path: Path) -> Translated | None:
        file = path if path.name == self.marker else path / self.marker
        if not file.is_file():
            return None
        task = _read_task(file)
        files = task["files"] if isinstance(task.get("files"), list) else []
        places = {str(each.get("name")): each.get("source") for each in files if isinstance(each, dict)}

        def listed(name: str) -> str | None:
            source = file.parent / str(places.get(name) or name)
            return read_source(source) if source.is_file() else None

        if (reference := listed("reference.py")) is None:
            raise ProblemError(f"{file.parent} has no reference.py. A GPU MODE task needs one beside its task.yml.")
        modules = bundle.part(bundle.join("import task, utils\n" + reference, listed))[1]
        said = "".join(f"# {line}".rstrip() + "\n" for line in printable(str(task.get("description", ""))).split("\n"))
        record = pprint.pformat(
            {name: task.get(name) or [] for name in ("tests", "benchmarks")}, width=120, sort_dicts=False
        )
        text = f"{reference.rstrip()}\n\n\n# From the task's task.yml:\n{said}{RECORD_NAME} = {record}\n"
        return Translated(name=file.resolve().parent.name, files=modules | {"problem.py": text})

    def load(self, source: str, file: Path) -> Any:
        from workbench.problems.formats.gpumode.task import GpuModeTask

        return GpuModeTask(source, file).as_problem()

    def as_run(self, solution: Any, recipe: Recipe, pause: Any) -> Any:
        from workbench.problems.formats.gpumode.task import as_run

        return as_run(solution, recipe.fields)


def _read_task(file: Path) -> dict[str, Any]:
    import yaml

    try:
        task = yaml.safe_load(read_source(file, "YAML"))
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ProblemError(f"{file} is not valid YAML: {one_line(str(error))}. Fix that line.") from None
    lists = [task.get(name) or [] for name in ("tests", "benchmarks")] if isinstance(task, dict) else []
    plain = (int, float, str, bool, type(None))
    if not any(lists) or not all(
        isinstance(cases, list)
        and all(isinstance(case, dict) and all(type(v) in plain for v in case.values()) for case in cases)
        for cases in lists
    ):
        raise ProblemError(
            f'{file} needs `benchmarks` or `tests`: a list of keywords, such as {{"size": 64, "seed": 1}}.'
        )
    return task


FORMAT = GpuMode()
