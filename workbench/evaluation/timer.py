"""What differs between measured and estimated evidence."""

from collections.abc import Sequence
from typing import Protocol

from workbench.evaluation.counters import NcuProfile
from workbench.evaluation.inspection_cache import InspectionCache
from workbench.harness.candidate_processes import CandidateProcesses
from workbench.records import Config, Evidence, Progress, Shape, ShapeResult


class Timer(Protocol):
    evidence: Evidence

    def get_ready(self, progress: Progress, known: Sequence[ShapeResult]) -> None:
        """Work for timing that is done once a run, outside any candidate's time limit."""

    def trial(self, inspections: InspectionCache, shape: Shape, config: Config, to_beat_us: float) -> float:
        """A quick time in microseconds, good enough to search with, and rougher for a clear loser. Raises Failed."""

    def result(self, inspections: InspectionCache, shape: Shape, config: Config, warnings: list[str]) -> ShapeResult:
        """The time that is reported, taken afresh. Raises Failed."""

    def profile(self, processes: CandidateProcesses, result: ShapeResult, warnings: list[str]) -> NcuProfile | None:
        """Hardware counters, where they can be had."""

    def close(self) -> None: ...
