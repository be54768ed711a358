"""What a worker answers. The judge validates every answer against these before it looks at it."""

from typing import Any

from workbench.records import Config, Finding, KernelInfo, Record

MAX_SPIN_US = 20_000
"""The longest that the GPU spins before a timed call."""
Handled = tuple[Record, list[Any]]
"""A reply, and the tensors that go with it."""


class Loaded(Record):
    space: dict[str, list[bool | int | float | str | None]]
    defaults: Config
    winners: list[Config]
    """The configs in the table of a best.py."""
    autotune_configs: int = 1
    """The most configs that any @triton.autotune in the file has."""


class Called(Record):
    """The outputs come with it, followed by the arguments that the problem lets a kernel write."""

    outputs: int
    lines: list[int] = []
    undefined_lines: list[int] = []
    coarse: list[str] = []
    """Places where the kernel computes in less than float32."""
    unread: list[int] = []
    """The arguments that no kernel read."""


class Inspected(Record):
    kernels: list[KernelInfo]
    listings: list[str]
    """Each kernel's machine code, when its bounds were checked too."""
    estimate_us: float
    findings: list[Finding]
    lines: list[int]
    guessed: bool
    """Whether some loop or branch depends on data that the cost model does not have."""
    fingerprint: str
    """The same for two configs that launch the same binaries in the same way."""


class Timed(Record):
    """The outputs of one of the timed calls come with it, as with Called."""

    samples_us: list[float]
    outputs: int
    includes_host: bool
    """Whether the GPU waited for the CPU during the samples."""
    synchronizes: bool
    """Whether the call waits for the GPU with `synchronize`. The samples leave those waits out."""
    least_spin_us: float
    """How long the GPU must spin in each call while the CPU queues it."""
    duty_cycle: float


class Ceiling(Record):
    rate: float
    """In TFLOP/s or GB/s."""


class Duration(Record):
    time_us: float


class Written(Record):
    source: str


class Done(Record):
    pass
