"""Finds the file that a PROBLEM argument means, and what lies beside it, without importing anything."""

import ast
from pathlib import Path

from workbench import content
from workbench.errors import UserError
from workbench.records import Language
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


def language_of(kernel: Path) -> Language:
    return "cuda" if "CudaKernel" in read_source(kernel) else "triton"


def start_of(file: Path, language: Language = "triton") -> Path | None:
    """Only a folder's problem.py owns the starts and the variants beside it."""
    starts = (
        [file.with_name(name) for name in (f"start_{language}.py", "start.py")] if file.name == "problem.py" else []
    )
    return next((start for start in starts if start.is_file()), None)


def variants_of(file: Path, language: Language | None = None) -> list[Path]:
    variants = sorted(file.parent.glob("variants/[!_.]*.py")) if file.name == "problem.py" else []
    return [variant for variant in variants if language in (None, language_of(variant))]


def kernels_of(file: Path) -> list[Path]:
    """Every start and variant, in both languages."""
    return [*dict.fromkeys(filter(None, [start_of(file), start_of(file, "cuda")])), *variants_of(file)]
