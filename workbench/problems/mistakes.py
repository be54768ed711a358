"""Explains the usual mistakes in a problem file: where they are, and what to change."""

import ast
import dataclasses
import difflib
import inspect
import re
import traceback
from pathlib import Path
from typing import Any

from workbench.errors import ProblemError, UserError
from workbench.problems.problem import Problem
from workbench.text import one_line, read_source

_FIELDS = [each.name for each in dataclasses.fields(Problem) if each.init]
_IMPORTS = {
    "torch": "import torch",
    "F": "import torch.nn.functional as F",
    "nn": "from torch import nn",
    "math": "import math",
    "Problem": "from workbench import Problem",
}
_ADVICE = {
    r"not compiled with CUDA|no NVIDIA driver|No CUDA GPUs": "Use the `device` that `inputs` is given",
    r"Problem.__init__\(\) missing": "A Problem needs `reference`, `inputs` and `shapes`",
    r"Problem.__init__\(\) takes": "Give each field by name, as in `Problem(reference=reference, ...)`",
    r"positional argument": "Check that `inputs` returns one value for each parameter of the reference",
    r"must match the size|cannot be multiplied|is invalid for input of size": (
        "The judge tries other sizes too: take every size from the axes, or name the axis in `fixed`"
    ),
    r"same dtype|expected scalar type": "Pass on the `dtype` that `inputs` is given",
}


def blame(error: BaseException, file: Path | None) -> str:
    """Formats an exception from the user's code on one line, with their source line and any known fix."""
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
    message = str(error) if isinstance(error, ProblemError) else f"{type(error).__name__}: {error}"
    if isinstance(error, SyntaxError):
        lines, message = [error.lineno if error.filename == str(file) else None, *lines], f"SyntaxError: {error.msg}"
    line = (lines[-1] if lines else None) or line_of(error, file)
    code = code_at(file, line)
    parts = [one_line(message, 600).rstrip(".") + (f", in `{code}`" if code else ""), _advice(error, file)]
    place = f"{file.name if file else 'The problem'}{f', line {line}' if line else ''}"
    return f"{place}: {'. '.join(filter(None, parts))}"


def _advice(error: BaseException, file: Path | None) -> str:
    if isinstance(error, NameError) and error.name in _IMPORTS:
        return f"Add `{_IMPORTS[error.name]}`"
    if isinstance(error, ModuleNotFoundError):
        if file and (file.parent / f"{error.name}.py").exists():
            return "Import it at the top of the file"
        return f"Install it, or put {error.name}.py beside the problem"
    if isinstance(error, AttributeError) and error.name:
        close = difflib.get_close_matches(error.name, dir(error.obj), n=1)
        return f"The nearest name is `{close[0]}`" if close else ""
    if unknown := re.search(r"Problem.__init__\(\) got an unexpected keyword argument '(\w+)'", str(error)):
        close = difflib.get_close_matches(unknown[1], _FIELDS, n=1)
        return f"The nearest field is `{close[0]}`" if close else f"The fields are {', '.join(_FIELDS)}"
    return next((words for pattern, words in _ADVICE.items() if re.search(pattern, str(error))), "")


def why_no_problem(names: dict[str, Any]) -> str:
    if others := [name for name, value in names.items() if isinstance(value, Problem)]:
        return f"its Problem is called `{others[0]}`. Call it `problem`"
    if "ref_kernel" in names:
        return "it is the reference of a GPU MODE task. Give the task's folder"
    if "Model" in names:
        return "it has a `Model` and no `get_inputs()`, which a KernelBench task needs. Add one"
    return "it defines no `problem = Problem(...)`. `workbench new NAME` writes one to start from"


def check_inputs_signature(problem: Problem) -> None:
    wanted = [*problem.shapes[0], "dtype", "device"]
    try:
        inspect.signature(problem.inputs).bind(**dict.fromkeys(wanted))
    except TypeError as error:
        raise ProblemError(
            f"`inputs` is called with one keyword for each axis, then dtype and device ({error}). Change `shapes`, or "
            f"make its parameters ({', '.join(wanted)})"
        ) from None


def line_of(error: BaseException, file: Path | None) -> int | None:
    """Returns the line that defines a function that the error names, for errors raised outside the user's code."""
    functions = {node.name: node.lineno for node in _statements(file) if isinstance(node, ast.FunctionDef)}
    return next((functions[word] for word in re.findall(r"\w+", str(error)) if word in functions), None)


def code_at(file: Path | None, line: int | None) -> str:
    code = "".join(_text(file).split("\n")[line - 1 : line]) if line else ""
    return "" if code.rstrip().endswith("(") else one_line(code, 120)


def _statements(file: Path | None) -> list[ast.stmt]:
    try:
        return ast.parse(_text(file)).body
    except (SyntaxError, ValueError):
        return []


def _text(file: Path | None) -> str:
    try:
        return read_source(file) if file else ""
    except UserError:
        return ""
