"""The TaskFormat protocol. A new problem file format is a subpackage of `formats` whose __init__.py has a `FORMAT`.

That __init__.py is imported before PyTorch is needed, so it imports PyTorch only inside its methods.
"""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from types import ModuleType
from typing import Any, Protocol

from workbench import bundle
from workbench.errors import UserError
from workbench.plugins import discover
from workbench.records import Record

FOREIGN_LANGUAGE = "WRITTEN_IN"
"""The variable with which a candidate's text stands for a solution in a language that the workbench does not take."""


class Misfit(Exception):
    """A solution cannot be put in the place of the task's reference."""


class Recipe(Record):
    """What a child process needs to call a solution that is written in a task's own form."""

    format: str
    fields: dict[str, Any]
    modules: dict[str, str] = {}
    """The text of the task's files that a solution may import, by their names."""


class Translated(Record):
    name: str
    files: dict[str, str]
    """The text of problem.py, and of the modules that it imports."""


class Task(Protocol):
    """Another project's task, from which a Problem was made."""

    recipe: Recipe
    input_count: int
    """The number of the reference's arguments that are inputs. The others are a model's weights."""

    @property
    def note(self) -> str:
        """A comment for the end of a run's copy of the task, which tells a reader what `run` is given."""

    def carried_modules(self) -> list[ModuleType]:
        """Returns the workbench's modules that an export needs to load the task."""

    def exported_problem(self, problem: Any) -> str:
        """Returns the problem.py of an export, which has the task's file beside it as original.py."""

    def is_own_form(self, kernel: str) -> bool:
        """Returns whether a candidate is a solution in the task's own form, and has no plain `run`."""

    def solution(self, kernel: str, about: list[str]) -> str:
        """Returns a candidate as a solution in the task's own form, with these sentences on it. Raises UserError."""


class TaskFormat(Protocol):
    title: str
    marker: str = ""
    """The name of the file that makes a folder a problem of this format."""
    pattern: bytes = b""
    """A regular expression that finds files of this format in a folder, even those that do not parse."""
    solution_name: str
    """The name that a solution in this format defines, such as `run` or `ModelNew`."""
    export_name: str = ""
    """The --format that exports a solution in this format's own form."""
    suffix: str = ".py"
    """How the name of a task's file ends, and that of a solution's."""

    def translate(self, path: Path) -> "Translated | None":
        """Returns a task that is no Python file as a problem's files, or None if it is not of this format."""
        return None

    def read_solution(self, path: Path) -> str | None:
        """Returns a solution that is no Python file as a candidate's text, or None if it is not of this format."""
        return None

    def recognises(self, names: set[str]) -> bool:
        """Returns whether a file that defines these names is of this format."""

    def load(self, source: str, file: Path) -> Any:
        """Returns the file's Problem. To take and export solutions in the format's own form, set its `task`."""

    def as_run(self, solution: Any, recipe: Recipe, pause: Callable[[], AbstractContextManager]) -> Callable[..., Any]:
        """Returns a solution as a candidate's `run`. The checks on the candidate are suspended inside `pause`."""
        return solution


def formats() -> dict[str, TaskFormat]:
    return discover("workbench.problems.formats", "FORMAT")


def in_one_file(kernel: str, about: list[str], title: str) -> str:
    """Returns a candidate's text below a comment, for a project that takes one file. Raises UserError."""
    main, helpers = bundle.part(kernel)
    if helpers:
        raise UserError(
            f"{title} takes one file, and the kernel imports {', '.join(helpers)}. Put them into a copy of best.py, "
            "and have that judged with `workbench tune TASK --start COPY --rounds 0`."
        )
    return "".join(f"# {line}\n" for line in about) + main


def with_parameters(function: Callable[..., Any], names: list[str]) -> Callable[..., Any]:
    """Returns a function of `*arguments` with these names for them, which reasons and exports use."""

    def reference(*arguments: Any) -> Any:
        return function(*arguments)

    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in names]
    reference.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return reference
