"""The replies of a child process. The judge validates each one against these models before it uses it."""

from typing import Any

from workbench.costmodel.listing import Listing
from workbench.records import Config, EstimatedTime, Finding, HotLine, Interval, KernelInfo, Record

MAX_SPIN_US = 20_000
"""The longest that the GPU runs a spin kernel before a timed call, in microseconds."""
Handled = tuple[Record, list[Any]]
"""A reply, and the tensors that go with it."""


class Loaded(Record):
    space: dict[str, list[bool | int | float | str | None]]
    defaults: Config
    winners: list[Config]
    """The configs in the WINNERS table of a best.py."""


class Autotuned(Record):
    configs: int = 1
    """The most configs that a launched @triton.autotune has."""
    distinct: list[int] = [0]
    """The numbers of the configs that differ from all earlier ones in more than their warps and stages."""


class LaunchTensors(Record):
    tensors: list[tuple[str, int]]
    """The name and the number of elements of each tensor that the call's launches are given."""


class Called(Record):
    """The reply to Call. Its tensors are the outputs, followed by the arguments that a kernel may write in place."""

    outputs: int
    lines: list[int] = []
    undefined_lines: list[int] = []
    undefined_in: str = ""
    """Words that name the file of those lines, if it is a library's."""
    coarse: list[str] = []
    """Places where the kernel computes in less than float32."""
    unread: list[int] = []
    """The positions of the arguments that no kernel read."""
    warnings: list[str] = []
    is_own: bool = True
    """Whether something that one of the candidate's own kernels wrote has reached a result."""
    overwrites: list[int] = []
    spoils_saved: bool = False


class Inspected(Record):
    kernels: list[KernelInfo]
    listings: list[Listing] = []
    estimate_us: float
    range_us: Interval
    launches: int = 0
    moved_bytes: float = 0.0
    if_split: EstimatedTime
    """The estimate if long reductions were split among more programs, as under torch.compile."""
    own_share: float = 1.0
    """The estimated part of the time in the candidate's own kernels. It is 0 if none of them reaches a result."""
    findings: list[Finding] = []
    hot_lines: list[HotLine] = []
    fault: str = ""
    """What is wrong at this shape, if the request was not judged."""
    lines: list[int]
    guessed: bool
    """Whether some loop, branch or size depends on data that the cost model does not have."""
    fingerprint: str
    """A hash that is the same for two configs that launch the same binaries in the same way."""


class Timed(Record):
    """The reply to Time. If the request has `keep`, its tensors are that call's results, ordered as for Called."""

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
    """The measured peak, in TFLOP/s or GB/s."""


class Share(Record):
    share: float


class Duration(Record):
    time_us: float


class Written(Record):
    source: str


class Done(Record):
    pass
