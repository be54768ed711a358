"""Finds the file that a PROBLEM argument means, and what lies beside it, without importing anything."""

import ast
from pathlib import Path

from workbench import content
from workbench.errors import UserError
from workbench.text import read_source


def locate(problem: str | Path) -> Path:
    path, shipped = Path(problem), content.problems()
    if path.is_file():
        return path.resolve()
    if (path / "problem.py").is_file():
        return (path / "problem.py").resolve()
    if str(problem) in shipped:
        return shipped[str(problem)]
    raise UserError(
        f"No problem {str(problem)!r}. Give a file, a folder that holds problem.py, or one of: {', '.join(shipped)}."
    )


def name_of(file: Path) -> str:
    return file.parent.name if file.name == "problem.py" else file.stem


def summary_of(file: Path) -> str:
    """The first line of its docstring."""
    try:
        return (ast.get_docstring(ast.parse(read_source(file))) or "").partition("\n")[0]
    except (SyntaxError, ValueError, UserError):
        return "(cannot be read)"


def start_of(file: Path) -> Path | None:
    """Only a folder's problem.py owns the start.py and the variants beside it."""
    start = file.with_name("start.py")
    return start if file.name == "problem.py" and start.is_file() else None


def variants_of(file: Path) -> list[Path]:
    return sorted(file.parent.glob("variants/[!_.]*.py")) if file.name == "problem.py" else []
