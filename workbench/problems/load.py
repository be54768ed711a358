"""Imports a problem file. It is the user's own code, so it is trusted."""

import sys
import traceback
import types
from pathlib import Path

from workbench.errors import ProblemError
from workbench.problems.problem import Problem
from workbench.text import read_source

_helpers: dict[Path, list[Path]] = {}


def load_file(file: Path) -> Problem:
    source = read_source(file)
    module = sys.modules["workbench_problem"] = types.ModuleType("workbench_problem")
    module.__file__ = str(file)
    before, writes_bytecode = set(sys.modules), sys.dont_write_bytecode
    sys.path.insert(0, str(file.parent))
    sys.dont_write_bytecode = True
    try:
        exec(compile(source, file, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        raise ProblemError(blame(error, file)) from None
    finally:
        sys.path.remove(str(file.parent))
        sys.dont_write_bytecode = writes_bytecode
        _helpers[file] = _forget_neighbours(set(sys.modules) - before, file.parent)
    problem = getattr(module, "problem", None)
    if not isinstance(problem, Problem):
        raise ProblemError(f"{file.name} defines no `problem = Problem(...)`. docs/problems.md has an example.")
    problem.file = file
    return problem


def helpers_of(file: Path) -> list[Path]:
    """The modules beside a loaded problem that it imported."""
    return _helpers.get(file, [])


def blame(error: BaseException, file: Path | None) -> str:
    """An exception in the user's code as one line, with their own line number."""
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
    message = str(error) if isinstance(error, ProblemError) else f"{type(error).__name__}: {error}"
    if isinstance(error, SyntaxError):
        lines, message = [error.lineno], f"SyntaxError: {error.msg}"
    return f"{file.name if file else 'The problem'}{f', line {lines[-1]}' if lines else ''}: {message}"


def _forget_neighbours(names: set[str], folder: Path) -> list[Path]:
    """Another problem may have helpers of the same names."""
    files = []
    for name in names:
        path = Path(getattr(sys.modules[name], "__file__", None) or "/")
        stem = folder.joinpath(*name.split("."))
        if path in (stem.with_suffix(".py"), stem / "__init__.py") and not name.startswith("workbench"):
            files.append(path)
            del sys.modules[name]
    return sorted(files)
