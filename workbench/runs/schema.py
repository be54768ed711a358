"""The schema of a run's files. Later releases must read every format ever written, so new fields need defaults."""

from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

from workbench.errors import UserError
from workbench.hardware.gpus import Gpu
from workbench.languages import registry
from workbench.records import Allow, EstimatedTime, Evaluation, Evidence, Flaw, Interval, Record, Shape, Usage, Verdict

FORMAT = 1
MAX_JOBS = 64
MAX_TURNS = 500
StopReason = Literal["plateau", "roofline", "rounds", "cost", "time", "interrupted", "agent_error", "requested"]
Effort = Literal["quick", "normal", "thorough"]


class Settings(Record):
    model_config = ConfigDict(allow_inf_nan=False)  # JSON cannot represent infinity or NaN.

    agent: str = "builtin"
    language: Literal[tuple(registry.languages())] = registry.DEFAULT  # type: ignore[valid-type]
    extended: bool = False
    """Whether the run may go on to a language that extends its own, as it may unless a language was named."""
    base_url: str | None = None
    gpu: str | None = None
    seed: int = 0
    timeout_s: float = Field(300.0, gt=0)
    agent_timeout_s: float | None = Field(None, gt=0)
    """The time limit for one reply of a model, or one round of a command. None means four times `timeout_s`."""
    turns: int | None = Field(None, ge=1, le=MAX_TURNS)
    """The limit on a model's replies in one round. None leaves it to `effort`."""
    effort: Effort = "normal"
    rounds: int | None = Field(None, ge=0)
    """The limit on the number of rounds. None leaves it to `effort`."""
    max_cost_usd: float | None = Field(None, ge=0)
    max_minutes: float | None = Field(None, ge=0)
    jobs: int = Field(1, ge=1, le=MAX_JOBS)
    hint: str | None = None
    shapes: list[Shape] = []
    dtype: str | None = None
    allow: list[Allow] = []
    """These three are the values of --shape, --dtype and --allow. The run's problem.py already has them applied."""

    @classmethod
    def given(cls, values: dict[str, Any]) -> Self:
        if unknown := sorted(values.keys() - cls.model_fields.keys()):
            raise UserError(f"Unknown setting {unknown[0]!r}. The settings are: {', '.join(cls.model_fields)}.")
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            first = error.errors()[0]
            raise UserError(f"Bad value {first['input']!r} for {first['loc'][0]}: {first['msg']}.") from None


class RunInfo(Record):
    """The contents of run.json, which is written once when the run is created."""

    format: int = FORMAT
    problem: str
    problem_sha256: str
    problem_files: dict[str, str] = {}
    """The SHA-256 of problem.py and of each module that it imports."""
    started: str
    evidence: Evidence
    gpu: Gpu
    gpu_state: dict[str, str | int] = {}
    agent_description: str
    settings: Settings
    allow: list[Allow] = []
    """All that candidates may do beyond the strict rules, by the problem, its format or --allow."""
    versions: dict[str, str]
    git_commit: str | None = None
    torch_compile: EstimatedTime | None = None
    """Without a GPU, the estimate for what torch.compile would run."""


class Proposed(Record):
    """The log event for an agent's reply that has been saved. A resumed run does not ask for that reply again."""

    event: Literal["proposed"] = "proposed"
    round: int
    parent: int | None = None
    """The round that the agent was to start from. For a submission, it is the round that it is most like."""
    redesign: bool = False
    """Whether the run had reached a plateau, and the agent was asked for a different design."""
    new_design: bool = False
    """Whether a submission is unlike every earlier kernel, although no different design was asked for."""
    batch: int | None = None
    """The number of the first round in this one's batch, the rounds that --jobs asks for together."""
    idea: str
    plan: str = ""
    notes: str = ""
    origin: str | None = None
    flaw: Flaw | None = None
    usage: Usage = Usage()
    turns: int = 0
    """The number of a model's replies."""
    conversation: str | None = None
    """The name of the file in unfinished/ that held this round's conversation, whose spending `usage` includes."""
    seconds: float = 0.0


class Judged(Record):
    event: Literal["judged"] = "judged"
    round: int
    verdict: Verdict | None = None
    """The judge's verdict, or None if the reply held no kernel."""
    evidence: Evidence
    time_us: float | None = None
    interval_us: Interval | None = None
    speedup: float | None = None
    speedup_interval: Interval | None = None
    roofline_share: float | None = None
    own_share: float | None = None
    disturbed: bool = False
    improved: bool = False
    same_as: int | None = None
    """An earlier round with the very same kernel, whose evaluation was reused."""
    kernel_sha256: str | None = None
    seconds: float = 0.0


class Retimed(Record):
    """The log event for the final retiming of a measured run's best kernel, whose samples are in retimed.json."""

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


class SavedTiming(Record):
    """The contents of timed.json, which saves a measured round's timing while ncu and the sanitizer still run."""

    kernel_sha256: str
    evaluation: Evaluation


class Round(Record):
    proposed: Proposed
    judged: Judged

    @property
    def number(self) -> int:
        return self.judged.round

    @property
    def batch(self) -> int:
        """The number of the first round in this one's batch. Rounds of one batch do not see each other's verdicts."""
        return self.proposed.batch or self.number

    @property
    def is_pytorchs(self) -> bool:
        """Whether this is a start with no kernel of its own, which solves nothing."""
        return self.number == 0 and self.judged.own_share == 0

    @property
    def outcome(self) -> str:
        return self.judged.verdict or self.proposed.flaw or "no_kernel"
