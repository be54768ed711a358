"""The files of a run's folder. Later releases must read every format ever written: add fields with defaults."""

from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from workbench.hardware.gpus import Gpu
from workbench.records import Evidence, Interval, Language, Record, Shape, Usage, Verdict

FORMAT = 1
StopReason = Literal["plateau", "roofline", "rounds", "cost", "time", "interrupted", "agent_error"]
Effort = Literal["quick", "normal", "thorough"]


class Settings(Record):
    agent: str = "builtin"
    language: Language = "triton"
    base_url: str | None = None
    gpu: str | None = None
    seed: int = 0
    timeout_s: float = Field(300.0, gt=0)
    agent_timeout_s: float | None = Field(None, gt=0)
    """For one round of a command. None is four times `timeout_s`."""
    effort: Effort = "normal"
    rounds: int | None = Field(None, ge=0)
    """None leaves the limit to `effort`."""
    max_cost_usd: float | None = Field(None, ge=0)
    max_minutes: float | None = Field(None, ge=0)
    hint: str | None = None
    shapes: list[Shape] = []
    dtype: str | None = None
    """These two as --shape and --dtype gave them. The run's problem.py has them applied."""


class RunInfo(Record):
    """run.json"""

    format: int = FORMAT
    problem: str
    problem_sha256: str
    started: str
    evidence: Evidence
    gpu: Gpu
    gpu_state: dict[str, str | int] = {}
    agent_description: str
    settings: Settings
    versions: dict[str, str]
    git_commit: str | None = None


class Proposed(Record):
    """A reply is on disk. From here on, a resumed run does not ask for it again."""

    event: Literal["proposed"] = "proposed"
    round: int
    parent: int | None = None
    """The round that the agent was to start from: the best so far, but for a redesign."""
    redesign: bool = False
    """Whether the run had reached a plateau, and the agent was asked for a different design."""
    idea: str
    plan: str = ""
    origin: str | None = None
    flaw: Literal["truncated", "refused", "no_kernel"] | None = None
    usage: Usage = Usage()
    seconds: float = 0.0


class Judged(Record):
    event: Literal["judged"] = "judged"
    round: int
    verdict: Verdict | None = None
    """None if the reply held no kernel."""
    evidence: Evidence
    time_us: float | None = None
    interval_us: Interval | None = None
    speedup: float | None = None
    speedup_interval: Interval | None = None
    roofline_share: float | None = None
    improved: bool = False
    same_as: int | None = None
    """An earlier round with the very same kernel, whose evaluation was reused."""
    kernel_sha256: str | None = None
    seconds: float = 0.0


class Retimed(Record):
    """The best kernel of a measured run, timed once more at the end. Its samples are in the round's retimed.json."""

    event: Literal["retimed"] = "retimed"
    round: int


class Resumed(Record):
    event: Literal["resumed"] = "resumed"
    settings: Settings
    agent_description: str


class Stopped(Record):
    event: Literal["stopped"] = "stopped"
    reason: StopReason
    detail: str


Event = Proposed | Judged | Retimed | Resumed | Stopped
EVENT: TypeAdapter[Event] = TypeAdapter(Annotated[Event, Field(discriminator="event")])


class Round(Record):
    proposed: Proposed
    judged: Judged

    @property
    def number(self) -> int:
        return self.judged.round

    @property
    def outcome(self) -> str:
        return self.judged.verdict or self.proposed.flaw or "no_kernel"
