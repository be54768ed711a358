"""What differs between measured and estimated evidence."""

from typing import Protocol

from workbench.evaluation.compiler import Compiler
from workbench.evaluation.counters import Profile
from workbench.records import Config, Evidence, Progress, Shape, ShapeResult
from workbench.workers.crew import Crew


class Device(Protocol):
    evidence: Evidence

    def get_ready(self, progress: Progress) -> None:
        """Work for timing that is done once a run, outside any candidate's time limit."""

    def trial(self, compiler: Compiler, shape: Shape, config: Config, to_beat_us: float) -> float:
        """A quick time in microseconds, good enough to search with, and rougher for a clear loser. Raises Failed."""

    def result(self, compiler: Compiler, shape: Shape, config: Config, warnings: list[str]) -> ShapeResult:
        """The time that is reported, taken afresh. Raises Failed."""

    def profile(self, crew: Crew, result: ShapeResult, warnings: list[str]) -> Profile | None:
        """Hardware counters, where they can be had."""

    def close(self) -> None: ...
