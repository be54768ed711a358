"""The judge's requests to a child process. Each names the type of its reply, and its tensors are sent alongside."""

from typing import TYPE_CHECKING, Generic, Literal, TypeVar

from workbench.hardware.gpus import Gpu
from workbench.harness import replies
from workbench.languages.schedule import Schedule
from workbench.problems.task_format import Recipe
from workbench.records import Allow, Config, Ir, Record, Shape, Work

if TYPE_CHECKING:
    from workbench.problems.problem import Problem

Reply = TypeVar("Reply", bound=Record)
ChildKind = Literal["interpreter", "inspector", "gpu", "baselines", "inductor", "timers"]


class Request(Record, Generic[Reply]):
    @property
    def reply_type(self) -> type[Reply]:
        return type(self).__mro__[1].__pydantic_generic_metadata__["args"][0]  # type: ignore[attr-defined]

    @property
    def message(self) -> dict:
        return {"request": type(self).__name__, "fields": self.model_dump()}


def parse(message: dict) -> Request:
    return globals()[message["request"]].model_validate(message["fields"])


class Become(Request[replies.Done]):
    """The first request, which says what kind of child the process is to be."""

    kind: ChildKind
    gpu: Gpu
    gpu_is_present: bool = False
    cold: bool = True
    guard_bands: bool = True
    front_end_only: bool = False
    """Whether an inspector makes no machine code, because only the tensors of its launches are wanted."""
    problem_file: str = ""


class Load(Request[replies.Loaded]):
    source: str
    backward: bool = False
    task: Recipe | None = None
    allow: list[Allow] = []
    tf32: bool = False
    mutates: list[int] = []
    buffers: list[int] = []

    @classmethod
    def of(cls, source: str, problem: "Problem") -> "Load":
        places = {name: problem.positions(getattr(problem, name)) for name in ("mutates", "buffers")}
        rules = {name: getattr(problem, name) for name in ("backward", "allow", "tf32")}
        return cls(source=source, task=problem.task.recipe if problem.task else None, **(places | rules))


class Call(Request[replies.Called]):
    """Calls the candidate once on the inputs, and sends back its results."""

    config: Config = {}
    schedule: Schedule = Schedule()
    mutates: list[int] = []


class Age(Request[replies.Done]):
    """Calls the candidate many times, to catch one that changes its behaviour after the first few calls."""

    config: Config
    calls: int


class ListAutotuned(Request[replies.Autotuned]):
    """Asks for the configs of the autotuners that the candidate has launched so far."""


class Compile(Request[replies.LaunchTensors]):
    """Compiles the binaries that a call needs into the compilers' caches, without running them."""

    config: Config


class Inspect(Request[replies.Inspected]):
    config: Config
    needed: Work
    outputs: list[list] | None
    """Each output's dtype and then its sizes, if the reference's are known."""
    check_bounds: bool
    ir: Ir | None = None
    """The stage to list. The findings and the hot lines come only with a listing, since the search needs none."""
    is_judged: bool = True
    """Whether a fault that shows at this shape is a failure. Otherwise the code is still listed."""


class Stage(Request[replies.Done]):
    """Puts two sets of inputs on the GPU, for the timings that follow."""


class Time(Request[replies.Timed]):
    what: Config | str
    """A config of the candidate, or the name of a baseline."""
    order: list[int]
    """The index of the input set that each call gets."""
    keep: int | None
    """The index of the call whose results are sent back, or None for no results."""
    mutates: list[int]
    spin_us: float


class TimeOwnShare(Request[replies.Share]):
    """Times the candidate's own launches within a call on the staged inputs."""

    config: Config


class Profile(Request[replies.Done]):
    """Makes one call inside the profiler's range."""

    config: Config


class MeasureCeiling(Request[replies.Ceiling]):
    bound: Literal["compute", "memory"]
    work: Work


class TimeTestKernel(Request[replies.Duration]):
    timer: str
    nominal_us: float


class WriteStart(Request[replies.Written]):
    problem_file: str
    shapes: list[Shape]
    dtype: str
    allow: list[Allow]
