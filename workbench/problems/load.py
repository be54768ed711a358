"""Imports a problem file or a KernelBench task. It is the user's own code, so it is trusted."""

import sys
import traceback
import types
from pathlib import Path

from workbench.errors import ProblemError
from workbench.problems import mistakes
from workbench.problems.kernelbench.task import Task
from workbench.problems.locate import is_task
from workbench.problems.overrides import Overrides
from workbench.problems.problem import Problem
from workbench.text import one_line, read_source

_helpers: dict[Path, list[Path]] = {}


def load_file(file: Path) -> Problem:
    source = read_source(file)
    before, writes_bytecode = set(sys.modules), sys.dont_write_bytecode
    sys.path.insert(0, str(file.parent))
    sys.dont_write_bytecode = True
    try:
        problem = Task(source, file).as_problem() if is_task(source) else _run(source, file)
    except (Exception, SystemExit) as error:
        raise ProblemError(blame(error, file)) from None
    finally:
        sys.path.remove(str(file.parent))
        sys.dont_write_bytecode = writes_bytecode
        _helpers[file] = _forget_neighbours(set(sys.modules) - before, file.parent)
    problem.file = file
    return Overrides.recorded_in(source).apply(problem)


def _run(source: str, file: Path) -> Problem:
    module = sys.modules["workbench_problem"] = types.ModuleType("workbench_problem")
    module.__file__ = str(file)
    exec(compile(source, file, "exec"), vars(module))
    problem = getattr(module, "problem", None)
    if not isinstance(problem, Problem):
        raise ProblemError(mistakes.why_no_problem(vars(module)))
    mistakes.check_inputs_signature(problem)
    return problem


def helpers_of(file: Path) -> list[Path]:
    """The modules beside a loaded problem that it imported."""
    return _helpers.get(file, [])


def blame(error: BaseException, file: Path | None) -> str:
    """An exception in the user's code as one line: their own line, and what to change where that is known."""
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
    message = str(error) if isinstance(error, ProblemError) else f"{type(error).__name__}: {error}"
    if isinstance(error, SyntaxError):
        lines, message = [error.lineno if error.filename == str(file) else None, *lines], f"SyntaxError: {error.msg}"
    line = (lines[-1] if lines else None) or mistakes.line_of(error, file)
    code = mistakes.code_at(file, line)
    parts = [one_line(message, 600).rstrip(".") + (f", in `{code}`" if code else ""), mistakes.advice(error)]
    place = f"{file.name if file else 'The problem'}{f', line {line}' if line else ''}"
    return f"{place}: {'. '.join(filter(None, parts))}"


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
