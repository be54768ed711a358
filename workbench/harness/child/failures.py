"""Turns an exception in a candidate's process into a verdict, and a reason that quotes the lines which led to it."""

import contextlib
import linecache
import re
import threading
import traceback
from collections.abc import Callable
from pathlib import Path

import pynvml
import torch
import triton

import workbench
from workbench.errors import OUT_OF_MEMORY, bytes_refused
from workbench.fault_attribution import WORKBENCH_BUG, own_frame
from workbench.harness.child.allocations import Violation, Wrong
from workbench.harness.child_process import MIN_MEMORY_BYTES
from workbench.languages import faults
from workbench.languages.triton import hooks
from workbench.problems import gradients
from workbench.problems.task_format import Misfit
from workbench.records import Failure, Verdict

HELPERS = "beside"
"""The folder, next to the candidate's file, that holds the files which it imports."""
_PASSED_THROUGH = (
    *(f"{Path(each.__file__ or '').parent}/" for each in (torch, triton, workbench)),
    contextlib.__file__,
    threading.__file__,
)
"""The files whose lines would tell a user nothing about where a candidate went wrong."""
_NO_NVML = (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded)
_VERDICTS: dict[type[Exception], Verdict] = {
    Violation: "rejected",
    Wrong: "wrong",
    gradients.NotDifferentiable: "wrong",
    Misfit: "compile_error",
    faults.BadAccess: "wrong",
    faults.DeviceFault: "crash",
    faults.DoesNotCompile: "compile_error",
    faults.DoesNotFit: "compile_error",
    faults.Unsupported: "unverified",
    faults.NoCompiler: "error",
}


class Invalid(Exception):
    """The file is not a valid candidate."""


def failure_of(
    error: BaseException, file: str, has_caused: Callable[[BaseException], bool], *, is_loaded: bool
) -> Failure:
    """`file` is the candidate's. `has_caused` claims an exception for it even if the workbench raised it."""
    source = "".join(linecache.getlines(file))
    calls = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    own_line = next((line for name, line in reversed(calls) if name == file), None)
    inner = [each for each in calls if each[0].startswith("/") and not each[0].startswith(_PASSED_THROUGH)][-1:]
    if line := getattr(error, "line", 0):
        inner = [(getattr(error, "file", "") or file, line)]
    verdict = next((verdict for kind, verdict in _VERDICTS.items() if isinstance(error, kind)), None)
    message = str(error)
    if refused := hooks.explain(error, source):
        verdict, message, inner = "compile_error", refused[0], [(file, refused[1])] if refused[1] else inner
    elif isinstance(error, SyntaxError):
        verdict, message, inner = "compile_error", f"SyntaxError: {error.msg}", [(error.filename or file, error.lineno)]
    elif any(isinstance(each, _NO_NVML) for each in (error, error.__cause__)):
        verdict, message = "unverified", str(faults.NeedsGpu("it asks NVML about the device"))
    elif (size := bytes_refused(error)) is not None and size < MIN_MEMORY_BYTES and (size or calls[-1][0] != file):
        return Failure(verdict="error", reason=OUT_OF_MEMORY)  # It asked for no more than a candidate may have.
    elif isinstance(error, SystemExit):
        verdict, message = "rejected", "it exits the process instead of returning a result"
    elif verdict is None and (own := own_frame(error, str(Path(file).parent))) and not has_caused(error):
        where = f"{Path(own.filename).name}, line {own.lineno}"
        verdict, message = "error", f"{WORKBENCH_BUG}\n{type(error).__name__} in {where}: {message}"
    elif verdict is None:
        verdict = "crash" if is_loaded else "compile_error"
        message = message if isinstance(error, Invalid) else f"{type(error).__name__}: {message}"
    if isinstance(error, Violation) and error.__context__ and (first := hooks.explain(error.__context__, source)):
        message += f" It fell back to that because {first[0]}"
    places = list(({file: own_line} | dict(inner)).items())
    caller = (places[-1][0], getattr(error, "caller", 0))
    if (
        line and caller[1] not in (0, line) and ": def " not in _quoted(*caller)
    ):  # A partition has no line that calls it.
        places.insert(-1, caller)
    return Failure(verdict=verdict, reason=message.strip() + "".join(_quoted(*each) for each in places))


def _quoted(file: str, line: int | None) -> str:
    """Returns a line of the candidate, of a file beside it or of a library, with its place."""
    name = re.split(rf"/(?:{HELPERS}|(?:site|dist)-packages)/", file)[-1]
    code = linecache.getline(file, line or 0).strip()
    return f"\n{Path(name).name if name == file else name}, line {line}: {code}" if code else ""
