"""Arranges the host's events into a call tree, and finds where in the user's code each call was made."""

import functools
import itertools
import re
from collections import Counter

import numpy as np

from workbench.profiling.timeline import events
from workbench.profiling.timeline.events import Timeline
from workbench.profiling.timeline.spans import Spans
from workbench.profiling.timeline.user_code import frame_of
from workbench.text import one_line

LOADER = r"^enumerate\(DataLoader\)|^DataLoader$"
OPTIMIZER = r"^Optimizer\.(step|zero_grad)#"
_ROUNDING_NS = 1000
"""Tolerance for nesting calls. Old traces are in whole microseconds, so a call can seem to outlast its caller."""


class Calls:
    """The call tree of a timeline's host events. Arrays of rows index `events`, and hold -1 for no call."""

    def __init__(self, timeline: Timeline) -> None:
        self.timeline, self.texts = timeline, timeline.texts
        host = timeline.host
        # Steps begin and end in the middle of other calls, so they are no part of the tree.
        unfinished = timeline.named(host, rf"^{events.STEP_MARK}{timeline.notes.unfinished_step}$")
        steps = host[(host.kind == events.STEP) & ~unfinished]
        self.steps = steps[np.argsort(steps.start)]
        marks = host[host.kind == events.LINE]
        self._marks = marks[np.argsort(marks.start, kind="stable")]
        order = np.lexsort((host.kind == events.API, -host.end, host.start, host.thread))
        self.events = host[order[host.kind[order] < events.STEP]]
        timeline.host = host[order[:0]]  # Frees the original, to hold a large trace only once.
        self.parent = self._parents()

    def _parents(self) -> np.ndarray:
        calls = self.events
        parents = np.full(len(calls), -1)
        starts, ends, found = calls.start.data, calls.end.data, parents.data
        firsts = np.flatnonzero(np.diff(calls.thread, prepend=-1, append=-1)).tolist()
        for first, last in itertools.pairwise(firsts):
            above = -1
            for row in range(first, last):
                least_end = max(starts[row] + 1, ends[row] - _ROUNDING_NS)
                while above >= 0 and ends[above] < least_end:
                    above = found[above]
                found[row], above = above, row
        return parents

    def named(self, pattern: str) -> np.ndarray:
        return self.timeline.named(self.events, pattern)

    def name(self, row: int) -> str:
        return self.texts[self.events.name[row]]

    def innermost(self, chosen: np.ndarray) -> np.ndarray:
        """Returns each call's nearest chosen ancestor, or itself if chosen. An appended -1 makes row -1 map to -1."""
        found = np.r_[np.where(chosen, np.arange(len(chosen)), self.parent), -1]
        while not np.array_equal(further := found[found], found):
            found = further
        return found

    def outermost(self, chosen: np.ndarray) -> np.ndarray:
        return self.innermost(chosen & (self.innermost(chosen)[self.parent] < 0))

    def spans(self, rows: np.ndarray) -> Spans:
        return Spans.union(self.events.start[rows], self.events.end[rows])

    @functools.cached_property
    def operator(self) -> np.ndarray:
        """For each call, the outermost operator around it, which is the one that the program itself called."""
        return self.outermost((self.events.kind == events.OPERATOR) & ~self.named(r"^autograd::|Backward\d*$|Compiled"))

    @functools.cached_property
    def loader(self) -> np.ndarray:
        return self.outermost(self.named(LOADER))

    @functools.cached_property
    def is_the_models(self) -> np.ndarray:
        """A mask of the operators that the program called directly, outside the DataLoader and the optimizer."""
        direct = self.operator[:-1] == np.arange(len(self.events))
        return direct & (self.loader[:-1] < 0) & (self.innermost(self.named(OPTIMIZER))[:-1] < 0)

    @functools.cached_property
    def is_users_frame(self) -> np.ndarray:
        marked = {self._line(name).rpartition(":")[0] for name in np.unique(self._marks.name)}
        users = np.zeros(len(self.texts), bool)
        for name in np.unique(self.events.name[self.events.kind == events.PYTHON]):
            if frame := frame_of(self.texts[name]):
                is_marked = frame.file_name in marked and (frame.is_users or "/" not in frame.file)
                users[name] = is_marked if marked else frame.is_users
        return users[self.events.name]

    @functools.cached_property
    def launches(self) -> np.ndarray:
        """For each GPU event, the row of the API call that launched it."""
        calls, gpu = self.events, self.timeline.gpu
        rows = np.flatnonzero((calls.kind == events.API) & (calls.correlation >= 0))
        if not len(rows):
            return np.full(len(gpu), -1)
        keys, wanted = (calls.process[rows] << 40) + calls.correlation[rows], (gpu.process << 40) + gpu.correlation
        order = np.argsort(keys)
        found = order[np.searchsorted(keys, wanted, sorter=order).clip(max=len(rows) - 1)]
        return np.where(keys[found] == wanted, rows[found], -1)

    def location(self, rows: np.ndarray, weights: np.ndarray | None = None) -> str | None:
        """Returns the source location that has the most total weight among these calls."""
        return next((place for place, _ in self.by_place(rows, weights).most_common() if place), None)

    def by_place(self, rows: np.ndarray, weights: np.ndarray | None = None) -> Counter[str]:
        numbers, which = np.unique(self.places(rows), return_inverse=True)
        totals = Counter[str]()
        for number, total in zip(numbers.tolist(), np.bincount(which, weights).tolist(), strict=True):
            totals[self._place(number)] += total
        return totals

    def places(self, rows: np.ndarray) -> np.ndarray:
        """Returns each call's location in `texts`: its line, else the user's function, else a named range, else 0."""
        return self._places[rows]

    def _place(self, number: int) -> str:
        if number in self._range_names:
            return f'the range "{one_line(self._range_names[number], 80)}"'
        if frame := frame_of(self.texts[number]):
            return one_line(f"{frame.function}() in {frame.file_name} (from line {frame.line})")
        return self._line(number)

    def _line(self, number: int) -> str:
        return one_line(self.texts[number].removeprefix(events.LINE_MARK))

    @functools.cached_property
    def _range_names(self) -> dict[int, str]:
        """The display name of each range. Many that differ only in a counter, as in "load 17", share one name."""
        numbers = np.unique(self.events.name[self.events.kind == events.RANGE]).tolist()
        plain = {number: re.sub(r"\d+", "N", self.texts[number]) for number in numbers}
        alike = Counter(plain.values())
        return {number: name if alike[name] > 4 else self.texts[number] for number, name in plain.items()}

    @functools.cached_property
    def _places(self) -> np.ndarray:
        calls = self.events
        names = np.r_[calls.name, 0]
        ranges = (calls.kind == events.RANGE) & ~self.named(r"^autograd::|Backward\d*$|^(cub|thrust)::|^nccl")
        places = names[self.innermost(ranges)]
        for better in (
            names[self.innermost(self.is_users_frame)],
            np.r_[calls.location, 0][self.innermost(calls.location > 0)],
        ):
            places = np.where(better > 0, better, places)
        for thread in np.unique(self._marks.thread):
            marks, rows = self._marks[self._marks.thread == thread], np.flatnonzero(calls.thread == thread)
            lines = np.where(self.timeline.named(marks, r":\d+$"), marks.name, 0)
            reached = np.r_[0, lines][np.searchsorted(marks.start, calls.start[rows], side="right")]
            places[rows] = np.where(reached > 0, reached, places[rows])
        return places
