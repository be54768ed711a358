"""What `optimize` returns, and the tables and sentences in which the terminal and the package's README show it."""

from workbench.optimizing.measuring import Measured
from workbench.optimizing.parity import Parity
from workbench.records import EstimatedTime, Evidence, Interval, Record, Table
from workbench.runs.wording import are_tied
from workbench.text import format_time


class RegionResult(Record):
    name: str
    calls: int
    """The calls in one step."""
    backward: bool
    share: float
    """The region's part of an eager step's GPU time."""
    run: str | None = None
    applied: bool = False
    reason: str = ""
    """Why it is not applied."""
    start: str = ""
    """Where its first kernel came from."""
    places: list[str] = []


class Change(Record):
    before: int
    after: int


class StepTimes(Record):
    before: float
    after: float
    torch_compile: float | None = None
    ranges: dict[str, Interval] = {}
    """For each of the three, the range of its estimate, or its fastest and slowest measurement."""


class Optimization(Record):
    package: str | None
    """The package's folder, or None if no region is applied."""
    module: str
    evidence: Evidence
    gpu: str
    model: str
    trains: bool
    regions: list[RegionResult]
    left_out: dict[str, str] = {}
    """Why a place in the model has no region."""
    parity: Parity
    launches: Change
    moved_bytes: Change
    step_us: StepTimes
    measured: dict[str, Measured] = {}
    cost_usd: float | None = 0.0
    warnings: list[str] = []

    def regions_table(self) -> Table:
        share = "share" if self.evidence == "measured" else "est. share"
        rows = [
            [
                each.name,
                str(each.calls),
                "yes" * each.backward,
                f"{each.share:.1%}",
                each.start.removeprefix("kernels/"),
                "yes" if each.applied else "no",
            ]
            for each in self.regions
        ]
        return ["region", "calls", "backward", share, "start", "applied"], rows

    def step_table(self) -> Table:
        names = {"before": "eager PyTorch", "torch_compile": "torch.compile", "after": "this package"}
        rows = []
        for key, name in names.items():
            if (time_us := getattr(self.step_us, key)) and (self.package or key != "after"):
                launches, moved = (getattr(each, key, None) for each in (self.launches, self.moved_bytes))
                span = " to ".join(map(format_time, self.step_us.ranges[key]))
                memory = [f"{self.measured[key].peak_bytes / 2**20:,.0f}"] if self.measured else []
                rows.append(
                    [
                        name,
                        str(launches or ""),
                        f"{moved / 1e6:,.0f}" if moved else "",
                        format_time(time_us),
                        span,
                        *memory,
                    ]
                )
        time = ["time", "range", "peak MiB"] if self.measured else ["est. time", "range"]
        return ["one step", "launches", "MB moved", *time], rows

    @property
    def conclusion(self) -> str:
        """A sentence on how the package's step compares with the other two, or nothing."""
        times = {
            key: EstimatedTime(time_us=getattr(self.step_us, key), range_us=span)
            for key, span in self.step_us.ranges.items()
        }
        if not self.package:
            return ""
        parts, ours = [], times["after"]
        for key, name in (("before", "eager PyTorch"), ("torch_compile", "torch.compile")):
            if theirs := times.get(key):
                ratio = theirs.time_us / ours.time_us
                word = "tied with" if are_tied(ours, theirs) else "faster than" if ratio > 1 else "slower than"
                parts.append(f"{word} {name} ({ratio:.2f}x its speed)")
        return f"{'As measured' if self.measured else 'By estimate'}, the package is {', and '.join(parts)}."

    @property
    def method(self) -> str:
        step = "forward and backward, without the optimizer" if self.trains else "the model's first calls"
        if self.measured:
            return f"A step is {step}. Its times were measured in turn on the {self.gpu}, host overhead included."
        return (
            f"A step is {step}. Its times are estimates of the time that the {self.gpu} is busy, and leave out the "
            "host, which limits a small model in eager mode. Nothing was measured."
        )

    @property
    def omissions(self) -> list[str]:
        unapplied = [f"{each.name} is not applied: {each.reason}" for each in self.regions if not each.applied]
        return unapplied + [f"{place} is left as it is: {reason}." for place, reason in self.left_out.items()]
