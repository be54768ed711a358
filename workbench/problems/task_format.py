"""The TaskFormat protocol. A new problem file format is a subpackage of `formats` whose __init__.py has a `FORMAT`.

That __init__.py is imported before PyTorch is needed, so it imports PyTorch only inside its methods.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from types import ModuleType
from typing import Any, Protocol

from workbench.plugins import discover
from workbench.records import Record


class Misfit(Exception):
    """A solution cannot be put in the place of the task's reference."""


class Recipe(Record):
    """What a child process needs to call a solution that is written in a task's own form."""

    format: str
    fields: dict[str, Any]


class Task(Protocol):
    """Another project's task, from which a Problem was made."""

    recipe: Recipe

    @property
    def note(self) -> str:
        """A comment for the end of a run's copy of the task, which tells a reader what `run` is given."""

    def carried_modules(self) -> list[ModuleType]:
        """Returns the workbench's modules that an export needs to load the task."""

    def exported_problem(self, problem: Any) -> str:
        """Returns the problem.py of an export, which has the task's file beside it as task.py."""

    def solution(self, kernel: str) -> str:
        """Returns a candidate's source as a solution in the task's own form. Raises UserError."""


class TaskFormat(Protocol):
    title: str
    pattern: bytes
    """A regular expression that finds files of this format in a folder, even those that do not parse."""
    solution_name: str
    """The name that a solution in this format defines, such as `run` or `ModelNew`."""

    def recognises(self, names: set[str]) -> bool:
        """Returns whether a file that defines these names is of this format."""

    def load(self, source: str, file: Path) -> Any:
        """Returns the file's Problem. To take and export solutions in the format's own form, set its `task`."""

    def as_run(self, solution: Any, recipe: Recipe, pause: Callable[[], AbstractContextManager]) -> Callable[..., Any]:
        """Returns a solution as a candidate's `run`. The checks on the candidate are suspended inside `pause`."""
        return solution


def formats() -> dict[str, TaskFormat]:
    return discover("workbench.problems.formats", "FORMAT")
