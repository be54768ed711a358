"""What an evaluation says about a candidate. These models are the JSON of the CLI and of a run's folder."""

from collections.abc import Callable, Sequence
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from workbench.fault_attribution import WORKBENCH_BUG

Verdict = Literal["pass", "wrong", "rejected", "compile_error", "crash", "timeout", "unverified", "error"]
Evidence = Literal["measured", "estimated"]
Flaw = Literal["truncated", "refused", "no_kernel", "too_long", "only_thinking"]
"""The reason why an agent's reply holds no usable kernel."""
Allow = Literal["library", "torch", "overwrite"]
Ir = Literal["ttgir", "ptx", "sass"]
"""A stage of compilation. For an AMD GPU, `sass` is its assembly."""
Shape = dict[str, int]
Config = dict[str, bool | int | float | str | None]
Interval = tuple[float, float]
Table = tuple[list[str], list[list[str]]]
"""A table's column headings, and its rows."""
Progress = Callable[[str], None]

ALLOWS: dict[str, str] = {
    "library": "call PyTorch's matrix products, convolutions and attention, which go to cuBLAS and cuDNN",
    "torch": "call any PyTorch operator on the device, and read a value on the host",
    "overwrite": "destroy its inputs, the tensors that it saved, and incoming gradients",
}
"""What each name in a problem's `allow` lets a candidate do."""

AUTOTUNE = "@autotune"
"""The key in a config that picks among the configs of @triton.autotune. It is never passed to `run`."""


def keeps_libraries(allow: Sequence[str]) -> bool:
    """Whether these rules let a candidate leave products, convolutions and attention to PyTorch."""
    return "library" in allow or "torch" in allow


def quiet(message: str) -> None:
    """Discards a progress message. It is the default progress callback."""


def labelled(label: str, progress: Progress) -> Progress:
    """Returns a callback that prefixes messages with `label`, for concurrent tasks. An empty message ends the task."""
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
    """The rough fraction of the run time that this finding accounts for. Findings are ranked by it."""
    source: Literal["cost model", "counters"] = "cost model"
    lines: list[int] = []
    """The source lines that the finding is about, the costliest first. The message names them too."""


class HotLine(Record):
    """A line of a kernel's source, and the part of the time that it takes."""

    line: int
    share: float
    why: str
    code: str = ""
    file: str = ""
    """The name of the file that holds the line, if it is not the candidate's own."""
    source: Literal["cost model", "counters"] = "cost model"


class KernelInfo(Record):
    """The resource usage of one compiled kernel, read from its machine code."""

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
    """The first winning config that launches this kernel. It is set only in a timed evaluation."""


class Timing(Record):
    """A measured time, its 95% confidence interval, and its samples, grouped by the block they were taken in."""

    time_us: float
    interval_us: Interval
    samples_us: list[list[float]]
    duty_cycle: float | None = None
    """The fraction of the GPU's time spent on the timed calls, as opposed to the spin kernels before them."""


class EstimatedTime(Record):
    time_us: float
    range_us: Interval
    """Four in five recorded times of such kernels lie this close to their estimates."""


class Trial(Record):
    """The result of trying one config at one shape during the search."""

    config: Config
    time_us: float | None
    estimate_us: float | None = None
    """The cost model's estimate, for comparison with `time_us`, which may be measured."""
    failure: str | None = None
    same_as: Config | None = None
    """An earlier config that makes identical launches, and whose time was reused."""


class Work(Record):
    """The minimum FLOPs and memory traffic that any kernel needs at one shape."""

    flops: float
    bytes: float
    matrix_bits: int | None
    """The operands' width in bits if tensor cores may do the FLOPs, and otherwise None."""


class Roofline(Record):
    """A kernel's position on the roofline: its time against the minimum that the GPU's data sheet allows."""

    bound: Literal["compute", "memory"]
    floor_us: float
    share: float
    tflops: float
    bandwidth_gbps: float
    flops_per_byte: float
    data_sheet: float
    """The data sheet's peak for the limiting resource, in TFLOP/s or GB/s."""
    measured_ceiling: float | None = None
    """The same peak as measured on this GPU, with a large matmul or a copy of the problem's size."""

    @property
    def achieved(self) -> float:
        return self.tflops if self.bound == "compute" else self.bandwidth_gbps


class Health(Record):
    """The GPU's clocks, power and throttling during one timing, read from NVML after each block of samples."""

    sm_clock_mhz: tuple[int, int] | None
    """The lowest and the highest SM clock that was read."""
    memory_clock_mhz: int | None
    power_w: float | None
    temperature_c: int | None
    throttled_by: list[str]
    disturbances: list[str]
    """The disturbances during the last attempt, which is the one whose samples are kept."""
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
    range_us: Interval | None = None
    """The range of `estimate_us`, as in EstimatedTime."""
    launches: int | None = None
    moved_bytes: float | None = None
    """The launches of one call, and the traffic to DRAM that the cost model counts for them."""
    own_share: float | None = None
    """The part of the time that is spent in the candidate's own kernels, and not in PyTorch's."""
    samples_us: list[list[float]] = []
    duty_cycle: float | None = None
    """The duty cycle, as in Timing. The baselines that were timed alongside ran at the same one."""
    baselines: dict[str, Timing] = {}
    skipped_baselines: dict[str, str] = {}
    trials: list[Trial] = []
    health: Health | None = None

    @property
    def disturbances(self) -> list[str]:
        return self.health.disturbances if self.health else []


class Coverage(Record):
    """How much the numerical check covered: the number of cases, and the largest sizes that passed."""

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
    allow: list[Allow] = []
    overwrites: list[int] = []
    """The positions of the values that it destroys under `overwrite`. Incoming gradients follow the arguments."""
    spoils_saved: bool = False
    """Whether its backward pass destroys what a second one would need, which `overwrite` allows."""
    warnings: list[str] = []
    time_us: float | None = None
    interval_us: Interval | None = None
    range_us: Interval | None = None
    """For an estimated `time_us`, its range, as in EstimatedTime."""
    speedup: float | None = None
    speedup_interval: Interval | None = None
    roofline_share: float | None = None
    own_share: float | None = None
    """The weighted mean of the shapes' own shares. It is 0 for a candidate that is rejected as only PyTorch's."""
    disturbed: bool = False
    """Whether the GPU was disturbed in every attempt to time some shape."""
    shapes: list[ShapeResult] = []
    findings: list[Finding] = []
    unexplained: float | None = None
    """The part of the distance to the roofline that would be left if all the findings were remedied."""
    lines: list[HotLine] = []
    counters: list[Counters] = []
    gpus: list[Fit] = []
    """Whether the candidate compiles for and fits each known GPU. It is filled only with `--gpu all`."""
    attachments: dict[str, str] = Field({}, exclude=True, repr=False)
    """Long texts by file name, which a run saves beside the JSON: machine code, and ncu and sanitizer output."""

    @property
    def blames_the_set_up(self) -> bool:
        """Whether the problem or the machine is at fault. A workbench bug is neither, so other candidates can go on."""
        return self.verdict == "error" and WORKBENCH_BUG not in self.reason


class Compilation(Record):
    """What `inspect` gives: what the compiler made of a candidate. The candidate has not been judged."""

    gpu: str
    verdict: Verdict | None = None
    """The failure, if the candidate does not compile or cannot be called. It is never `pass`."""
    reason: str = ""
    kernels: list[KernelInfo] = []
    estimate_us: float | None = None
    """The cost model's time, which is an estimate even on a GPU. No configs were searched for it."""
    estimates_us: dict[str, float] = {}
    """The same for each timed shape. `estimate_us` is their weighted geometric mean."""
    lines: list[HotLine] = []
    findings: list[Finding] = []
    unexplained: float | None = None
    ir: str | None = None
    warnings: list[str] = []


class Usage(Record):
    """The tokens and dollars that one proposal cost, failed attempts included."""

    input_tokens: int = 0
    """All input tokens, whether cached or not."""
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    output_tokens: int = 0
    cost_usd: float | None = 0.0
    """The cost in dollars, or None if the price or the token count is unknown."""

    @classmethod
    def total(cls, parts: Sequence["Usage"]) -> "Usage":
        counts = {name: sum(getattr(each, name) for each in parts) for name in cls.model_fields if name != "cost_usd"}
        costs = [each.cost_usd for each in parts]
        return cls(**counts, cost_usd=None if None in costs else sum(filter(None, costs)))
