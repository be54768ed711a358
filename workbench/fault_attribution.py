"""Tells the workbench's own exceptions from those of a candidate, whose calls pass through the workbench's code."""

import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

Result = TypeVar("Result")
WORKBENCH_BUG = "This is a bug in the workbench, not in the candidate. Please report it, with the kernel."
_PACKAGE = Path(__file__).parent
_INTERCEPTORS = ("__torch_function__", "__torch_dispatch__", "__getattr__")
"""These hooks serve both the workbench's calls and the candidate's, so their exceptions are blamed on their caller."""


def on_behalf(function: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Result:
    """Calls the candidate's code, or a function with its arguments, so that exceptions are blamed on the candidate."""
    return function(*args, **kwargs)


def own_frame(error: BaseException, candidate_folder: str) -> traceback.FrameSummary | None:
    """Returns the line of the workbench that is at fault, or None if the candidate is.

    A library's exception belongs to whichever of the two called the library.
    """
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if frame.filename == __file__ or Path(frame.filename).is_relative_to(candidate_folder):
            return None
        if Path(frame.filename).is_relative_to(_PACKAGE) and frame.name not in _INTERCEPTORS:
            return frame
    return None
