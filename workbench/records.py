"""What an evaluation says about a candidate. These models are the JSON of the CLI and of a run's folder."""

from collections.abc import Callable
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from workbench.blame import WORKBENCH_BUG

Verdict = Literal["pass", "wrong", "rejected", "compile_error", "crash", "timeout", "unverified", "error"]
Evidence = Literal["measured", "estimated"]
Flaw = Literal["truncated", "refused", "no_kernel", "too_long"]
"""Why a reply gives no kernel."""
Shape = dict[str, int]
Config = dict[str, bool | int | float | str | None]
Interval = tuple[float, float]
Table = tuple[list[str], list[list[str]]]
"""Headings and rows."""
Progress = Callable[[str], None]

AUTOTUNE = "@autotune"
"""The key in a config that picks among the configs of @triton.autotune. It is never passed to `run`."""


def quiet(message: str) -> None:
    """The progress callback of a caller that wants none."""


def labelled(label: str, progress: Progress) -> Progress:
    """For one of several things that go on at once. An empty message says that it is over."""
    return lambda message: progress(f"{label}: {message}")


class Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class Failure(Record):
    verdict: Verdict
    reason: str


class Finding(Record):
    id: str
    message: str
    advice: str
    share: float = 0.0
    """The fraction of the time at stake, roughly. Findings are ranked by it."""
    source: Literal["cost model", "counters"] = "cost model"


class KernelInfo(Record):
    """One compiled kernel, read from its machine code."""

    name: str
    language: str
    registers: int
    spill_bytes: int
    shared_bytes: int
    tensor_cores: bool
    warps: int
    occupancy: float
    occupancy_limit: str
    instructions: dict[str, int]
    config: Config | None = None
    """In a timed evaluation, the first winning config that launches it."""


class Timing(Record):
    """A measured time, its 95% interval, and the samples behind it in the blocks they were taken in."""

    time_us: float
    interval_us: Interval
    samples_us: list[list[float]]
    duty_cycle: float | None = None
    """The calls' share of the time that the GPU spent on them and on spinning before them."""


class Trial(Record):
    """One config tried on one shape."""

    config: Config
    time_us: float | None
    estimate_us: float | None = None
    """What the cost model gives for it, beside a time that may be measured."""
    failure: str | None = None
    same_as: Config | None = None
    """An earlier config that makes the very same launches. Its time was taken over."""


class Work(Record):
    """The least that any kernel must do at one shape."""

    flops: float
    bytes: float
    matrix_bits: int | None
    """The width of the operands if tensor cores may do the FLOPs."""


class Roofline(Record):
    """Where a time stands against the least that the data sheet allows for the problem's work."""

    bound: Literal["compute", "memory"]
    floor_us: float
    share: float
    tflops: float
    bandwidth_gbps: float
    flops_per_byte: float
    data_sheet: float
    """The ceiling that binds, in TFLOP/s or GB/s."""
    measured_ceiling: float | None = None
    """The same ceiling as this device reached it, in a large matrix product or a copy of the problem's size."""

    @property
    def achieved(self) -> float:
        return self.tflops if self.bound == "compute" else self.bandwidth_gbps


class Health(Record):
    """The GPU during one timing, as NVML read it after each block of samples."""

    sm_clock_mhz: tuple[int, int] | None
    """The lowest and the highest."""
    memory_clock_mhz: int | None
    power_w: float | None
    temperature_c: int | None
    throttled_by: list[str]
    disturbances: list[str]
    """Those of the last attempt, whose samples are the ones kept."""
    attempts: int


class ShapeResult(Record):
    shape: Shape
    sizes: list[list[int]]
    """The sizes of the tensor arguments, by which best.py recognises this shape."""
    config: Config
    evidence: Evidence
    time_us: float
    interval_us: Interval | None = None
    baseline: str | None = None
    speedup: float | None = None
    speedup_interval: Interval | None = None
    roofline: Roofline
    estimate_us: float
    samples_us: list[list[float]] = []
    duty_cycle: float | None = None
    """As in Timing. The baselines that were timed beside it were given the same."""
    baselines: dict[str, Timing] = {}
    skipped_baselines: dict[str, str] = {}
    trials: list[Trial] = []
    health: Health | None = None

    @property
    def disturbances(self) -> list[str]:
        return self.health.disturbances if self.health else []


class Coverage(Record):
    """How far the numerical check went."""

    cases: int
    dropped: int
    sizes_reached: Shape
    timed_sizes: Shape
    budget_used: float
    """The largest error seen, as a fraction of the error budget."""


class Counters(Record):
    """The headline hardware counters of one kernel, from ncu."""

    kernel: str
    shape: Shape
    values: dict[str, float]


class Fit(Record):
    """Whether a candidate's default config compiles for a GPU and fits it, at the timed shapes."""

    gpu: str
    fits: bool
    reason: str = ""
    kernels: list[KernelInfo] = []


class Evaluation(Record):
    verdict: Verdict
    reason: str
    evidence: Evidence
    gpu: str
    kernels: list[KernelInfo] = []
    coverage: Coverage | None = None
    warnings: list[str] = []
    time_us: float | None = None
    interval_us: Interval | None = None
    speedup: float | None = None
    speedup_interval: Interval | None = None
    roofline_share: float | None = None
    disturbed: bool = False
    """Whether the GPU was disturbed in every attempt to time some shape."""
    shapes: list[ShapeResult] = []
    findings: list[Finding] = []
    counters: list[Counters] = []
    gpus: list[Fit] = []
    """Only with the GPU `all`."""
    attachments: dict[str, str] = Field({}, exclude=True, repr=False)
    """Long texts by file name, which a run keeps beside the JSON: the machine code, and the tools' output."""

    @property
    def blames_the_set_up(self) -> bool:
        """Whether the problem or the machine is at fault. A bug that one candidate meets need not stop the others."""
        return self.verdict == "error" and WORKBENCH_BUG not in self.reason


class Usage(Record):
    """Tokens and dollars of one proposal, failed attempts included."""

    input_tokens: int = 0
    """All input, cached or not."""
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    output_tokens: int = 0
    cost_usd: float | None = 0.0
    """None where the price or the token count is unknown."""
