"""What passes between a run and the stations that evaluate for it: a line of JSON each, never a path or a pickle."""

from typing import Any, Literal

from pydantic import Field

from workbench.hardware.detect import Target
from workbench.problems.overrides import Overrides
from workbench.records import Config, Evaluation, Language, Record


class EvalSpec(Record):
    """A problem, and how to judge against it."""

    files: dict[str, str]
    """problem.py as the run keeps it, and the modules that it imports."""
    overrides: Overrides
    seed: int
    timeout_s: float
    search_budget: int
    language: Language = "triton"
    loaded: Any = Field(None, exclude=True)
    """The Problem itself, which saves a station in the same process from loading it again."""


class Job(Record):
    """It holds all that it needs, so any station can do it, and do it again."""

    do: Literal["prepare", "write_start", "evaluate", "profile", "sanitize", "retime"]
    spec: EvalSpec
    source: str = ""
    configs: list[Config] = []
    """For each shape, the one that won before."""
    passed: Evaluation | None = None
    """What is to be profiled, sanitized, or timed again."""


class JobResult(Record):
    evaluation: Evaluation | None = None
    attachments: dict[str, str] = {}
    """The evaluation's, which its JSON leaves out."""
    start: str | None = None
    why_no_start: str = ""


class WorkerInfo(Record):
    """Where a station is. All those of one run must be alike."""

    target: Target
    gpu_state: dict[str, str | int]
    versions: dict[str, str]


class WorkerMessage(Record):
    """One line from a station, with one field set. The first line is its site; any but `progress` ends a job."""

    info: WorkerInfo | None = None
    progress: str | None = None
    """An empty one says that the job has arrived."""
    answer: JobResult | None = None
    refusal: str | None = None
    """No other station would do better."""
    unfit: str | None = None
    """Its GPU or its machine is at fault."""
    bug: str | None = None
