"""Defines what to record and the outcome. Both pass between the command and the script's process as JSON."""

import os
from pathlib import Path
from typing import Literal

from workbench.errors import UserError
from workbench.records import Record


class Plan(Record):
    out: Path
    tool: Literal["torch", "nsys", "ncu"] = "torch"
    wait: int = 1
    warmup: int = 1
    active: int = 3
    repeat: int = 2
    problems: Path | None = None
    stop: bool = False
    """Whether to end the program once all the planned steps are recorded."""

    @property
    def lead_in(self) -> int:
        return self.wait + self.warmup

    @property
    def stem(self) -> str:
        """The stem of the output files. It includes the rank, because the ranks of a job share one folder."""
        rank = os.environ.get("RANK", "")
        return f"rank{rank}" if rank.isdigit() else "trace"

    def check(self) -> None:
        if min(self.wait, self.warmup, self.active - 1, self.repeat - 1) < 0:
            raise UserError("wait and warmup must be 0 or more, and active and repeat 1 or more.")
        if self.problems and self.lead_in < 2:
            raise UserError(
                "Problems are taken from a warm step before the recorded ones: wait + warmup must be 2 or more."
            )
        if self.out.is_file() or (self.tool != "ncu" and any(self.out.glob(f"{self.stem}.*"))):
            raise UserError(
                f"{self.out} already holds a recording, or is a file, and is left as it is. Give another folder."
            )
        if self.problems and (self.problems.is_file() or any(self.problems.glob("*/problem.py"))):
            raise UserError(
                f"{self.problems} already holds problems, or is a file, and is left as it is. Give another folder."
            )


class WrittenProblem(Record):
    file: Path
    summary: str
    weight: float
    """The problem's share of a step's time."""
    calls: int
    location: str


class Recording(Record):
    traces: list[Path] = []
    steps_seen: int = 0
    step: str = ""
    """A description of the call that ends a step, such as "Adam.step()"."""
    stopped_early: bool = False
    problems: list[WrittenProblem] = []
    warnings: list[str] = []
    failure: str = ""
