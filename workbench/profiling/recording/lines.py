"""Marks each line of the user's code in the trace as it runs. The profiler itself knows only functions' first lines."""

import os
import sys
import sysconfig
import traceback
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from workbench.profiling.recording import private
from workbench.profiling.timeline.events import LINE_MARK

MARKS_PER_LINE = 500
"""The most marks for a line in one step. More runs mean a tight loop, where marks would cost time and trace size."""
_FOREIGN = ("site-packages", "dist-packages", "torchinductor_")
_LIBRARIES = tuple(
    f"{folder}{os.sep}"
    for folder in (sysconfig.get_path("stdlib"), Path(torch.__file__).parent, Path(__file__).parents[2])
)


class _UsersFiles(dict[str, str]):
    """Maps a source path to its file name if it is the user's code, or to "" if it is library or generated code."""

    def __missing__(self, file: str) -> str:
        generated = file.startswith("<") and not file.startswith("<ipython")
        foreign = generated or file.startswith(_LIBRARIES) or any(part in file for part in _FOREIGN)
        self[file] = "" if foreign else file.rpartition(os.sep)[2]
        return self[file]


_users = _UsersFiles()


def place_of(frame: FrameType | None) -> str:
    """Returns "file:line" of the innermost frame in the user's code, searching outward from `frame`."""
    while frame and not _users[frame.f_code.co_filename]:
        frame = frame.f_back
    return f"{_users[frame.f_code.co_filename]}:{frame.f_lineno}" if frame else ""


def place_of_error(error: BaseException) -> str:
    frames = [each for each in traceback.extract_tb(error.__traceback__) if _users[each.filename]]
    return f"{_users[frames[-1].filename]}:{frames[-1].lineno}" if frames else ""


class LineMarker:
    """Marks lines with sys.settrace. While it runs, it replaces the trace function of a debugger or of coverage."""

    def __init__(self) -> None:
        self._counts: dict[str, int] = {}
        self._last, self._is_on = "", False
        self._theirs: Any = None
        os.register_at_fork(after_in_child=self.stop)  # A DataLoader's workers are not recorded.

    def start(self) -> None:
        private.hide_from_compiler(self._on_call, self._on_line, self._mark, place_of, _users.__missing__, private.mark)
        self._counts.clear()
        self._last, self._is_on, self._theirs = "", True, sys.gettrace()
        self._mark(place_of(sys._getframe()))
        sys.settrace(self._on_call)
        self._trace_open_frames(self._on_line)

    def stop(self) -> None:
        if self._is_on:
            self._is_on = False
            sys.settrace(self._theirs)
            self._trace_open_frames(None)

    def _trace_open_frames(self, function: Any) -> None:
        frame: FrameType | None = sys._getframe()
        while frame:
            if _users[frame.f_code.co_filename]:
                frame.f_trace = function
            frame = frame.f_back

    def _on_call(self, frame: FrameType, event: str, _: Any) -> Any:
        return self._on_line if _users[frame.f_code.co_filename] else None

    def _on_line(self, frame: FrameType, event: str, _: Any) -> None:
        if self._is_on:
            self._mark(place_of(frame.f_back if event == "return" else frame))

    def _mark(self, place: str) -> None:
        count = self._counts[place] = self._counts.get(place, 0) + 1
        place = place if count <= MARKS_PER_LINE else ""
        if place != self._last:
            self._last = place
            private.mark(LINE_MARK + (place or "unknown"))
