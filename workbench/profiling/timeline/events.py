"""Defines the Timeline that every reader returns: columns of host and GPU events, in nanoseconds from the first."""

import re
from array import array
from collections.abc import Hashable
from dataclasses import dataclass, field, fields
from typing import Literal, Self

import numpy as np

from workbench.records import Record

OPERATOR, RANGE, PYTHON, API, STEP, LINE = range(6)
KERNEL, COPY, FILL = range(3)
DAY_NS, CLOCK_NS = 86_400 * 10**9, 2000
"""No recording is longer than the first, and the second is how far rounding may move an event's end."""
LINE_MARK = "at line "
"""Name prefix of the instant event that marks a thread reaching a line of the user's code."""
STEP_MARK = "ProfilerStep#"
HAS_TELLING_SHAPES = re.compile(r"aten::(linear|addmm|mm|bmm|matmul|conv[123]d|scaled_dot_product_attention|lstm|gru)$")


class Repeat(Record):
    operator: str
    location: str
    calls: int
    cost_ns: int


class Notes(Record):
    """Facts that `workbench profile` observed in one step and that events cannot hold. They go in trace metadata."""

    repeats: list[Repeat] = []
    padding: float = 0.0
    padding_location: str | None = None
    unfinished_step: int | None = None


@dataclass
class Columns:
    start: np.ndarray
    end: np.ndarray
    name: np.ndarray
    kind: np.ndarray
    process: np.ndarray
    correlation: np.ndarray
    """The correlation ID that ties a launch to its GPU work within a process, or -1 if there is none."""

    def __len__(self) -> int:
        return len(self.start)

    def __getitem__(self, rows: np.ndarray) -> Self:
        return type(self)(*(getattr(self, each.name)[rows] for each in fields(self)))

    @property
    def duration(self) -> np.ndarray:
        return self.end - self.start


@dataclass
class HostEvents(Columns):
    thread: np.ndarray
    shapes: np.ndarray
    location: np.ndarray


@dataclass
class GpuEvents(Columns):
    device: np.ndarray
    stream: np.ndarray
    bytes: np.ndarray


class Numbering(dict):
    """Gives each new key the next number."""

    def __missing__(self, key: Hashable) -> int:
        self[key] = len(self)
        return len(self) - 1


@dataclass
class Timeline:
    kind: Literal["torch", "nsys"]
    texts: list[str]
    """The string table that the columns `name`, `shapes` and `location` index. Entry 0 is the empty string."""
    host: HostEvents
    gpu: GpuEvents
    gpu_names: dict[int, str] = field(default_factory=dict)
    rank: int | None = None
    peak_memory_bytes: int | None = None
    notes: Notes = field(default_factory=Notes)
    warnings: list[str] = field(default_factory=list)
    _matches: dict[str, np.ndarray] = field(default_factory=dict)

    def named(self, events: Columns, pattern: str) -> np.ndarray:
        """Returns a mask of the events whose names match the regular expression."""
        if pattern not in self._matches:
            search = re.compile(pattern).search
            self._matches[pattern] = np.array([search(text) is not None for text in self.texts])
        return self._matches[pattern][events.name]


class Collector:
    """Packs rows as they come, since a large trace does not fit in memory as objects.

    A row has the fields of HostEvents or GpuEvents, with a duration in the place of `end`.
    """

    def __init__(self, unit_ns: int) -> None:
        self.texts, self.places = Numbering({"": 0}), Numbering()
        self.host, self.gpu = array("d"), array("d")
        self._unit_ns = unit_ns

    def timeline(self, kind: Literal["torch", "nsys"]) -> Timeline:
        tables = [np.frombuffer(rows).reshape(-1, len(fields(HostEvents))) for rows in (self.host, self.gpu)]
        longest = 2.0**62 / self._unit_ns
        sound = [(abs(table[:, 0]) < longest) & (table[:, 1] >= 0) & (table[:, 1] < longest / 4) for table in tables]
        sound = _within_the_recording(tables, sound, self._unit_ns)
        origin = min(table[rows, 0].min(initial=np.inf) for table, rows in zip(tables, sound, strict=True))

        def columns(table: np.ndarray, rows: np.ndarray) -> list[np.ndarray]:
            start = np.rint((table[rows, 0] - origin) * self._unit_ns).astype(np.int64)
            end = start + np.rint(table[rows, 1] * self._unit_ns).astype(np.int64)
            return [start, end, *(column[rows].astype(np.int64) for column in table.T[2:])]

        host, gpu = map(columns, tables, sound)
        result = Timeline(kind, list(self.texts), HostEvents(*host), GpuEvents(*gpu))
        overruns = _overruns(result.gpu)
        result.gpu = result.gpu[~overruns] if overruns.any() else result.gpu
        if broken := sum(int((~rows).sum()) for rows in sound) + int(overruns.sum()):
            subject, verb = ("1 event has", "is") if broken == 1 else (f"{broken} events have", "are")
            result.warnings.append(f"{subject} no possible start or duration, and {verb} left out.")
        return result


def _within_the_recording(tables: list[np.ndarray], sound: list[np.ndarray], unit_ns: int) -> list[np.ndarray]:
    """Leaves out the events whose timestamp was lost: 0 on a clock that had long been running, or a day from most."""
    starts = np.concatenate([table[rows, 0] for table, rows in zip(tables, sound, strict=True)])
    if not len(real := starts[starts != 0]):
        return sound
    middle, (host, gpu) = np.quantile(real, 0.5, method="higher"), tables
    has_been_running = real.min() > max(np.ptp(real), 1e9 / unit_ns)
    is_launched_later = np.isin(gpu[:, 5], host[(host[:, 0] > 0) & (host[:, 5] >= 0), 5])
    lost = [(host[:, 0] == 0) & has_been_running, (gpu[:, 0] == 0) & (has_been_running | is_launched_later)]
    near = [abs(table[:, 0] - middle) + table[:, 1] < DAY_NS / unit_ns for table in tables]
    return [rows & is_near & ~is_lost for rows, is_near, is_lost in zip(sound, near, lost, strict=True)]


def _overruns(gpu: GpuEvents) -> np.ndarray:
    """Marks the kernels that outlast the next of their own stream. A next one that is launched early only overlaps."""
    kernels = np.flatnonzero(gpu.kind == KERNEL)
    order = kernels[np.lexsort([each[kernels] for each in (gpu.start, gpu.stream, gpu.device, gpu.process)])]
    earlier, later = order[:-1], order[1:]
    is_in_turn = np.all([each[earlier] == each[later] for each in (gpu.stream, gpu.device, gpu.process)], axis=0)
    outlasts = (gpu.start[earlier] < gpu.start[later]) & (gpu.end[earlier] > gpu.end[later] + CLOCK_NS)
    found, marked = earlier[is_in_turn & outlasts], np.zeros(len(gpu), bool)
    marked[found] = len(found) <= 2 + len(kernels) // 100  # If many do, the stream holds a graph's parallel branches.
    return marked


def kind_of_range(name: str, otherwise: int) -> int:
    return STEP if name.startswith(STEP_MARK) else LINE if name.startswith(LINE_MARK) else otherwise
