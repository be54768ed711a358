"""The Timer protocol, which holds all that differs between measuring on a GPU and estimating with the cost model."""

from collections.abc import Sequence
from typing import Protocol

from workbench.evaluation.counters import NcuProfile
from workbench.evaluation.inspection_cache import InspectionCache
from workbench.records import Config, Evidence, Progress, Shape, ShapeResult


class Timer(Protocol):
    evidence: Evidence

    def get_ready(self, progress: Progress, known: Sequence[ShapeResult]) -> None:
        """Does the preparation for timing that is needed once a run, outside any candidate's time limit."""

    def trial(self, inspections: InspectionCache, shape: Shape, config: Config, to_beat_us: float) -> float:
        """Returns a quick time in microseconds for the search, which is rougher for a clear loser. Raises Failed."""

    def result(self, inspections: InspectionCache, shape: Shape, config: Config, warnings: list[str]) -> ShapeResult:
        """Returns the final timing that is reported, with none of the search's samples reused. Raises Failed."""

    def profile(
        self, inspections: InspectionCache, shape: Shape, config: Config, warnings: list[str]
    ) -> NcuProfile | None:
        """Returns ncu's hardware counters, or None if they are not available."""

    def close(self) -> None: ...
