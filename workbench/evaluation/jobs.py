"""The jobs that a run gives to an Evaluator. Each is self-contained, so any worker can do it, or do it again."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, Protocol

from pydantic import Field, TypeAdapter

from workbench.evaluation.standing import Standing
from workbench.hardware.detect import Target
from workbench.languages.registry import DEFAULT
from workbench.problems.overrides import Overrides
from workbench.problems.time_limit import limited
from workbench.records import Compilation, Config, EstimatedTime, Evaluation, Ir, Progress, Record
from workbench.text import read_source


class EvalSpec(Record):
    """A problem, and the settings for judging candidates against it."""

    files: dict[str, str]
    """The text of problem.py as a run keeps it, and of the modules that it imports."""
    overrides: Overrides
    seed: int
    timeout_s: float
    search_budget: int
    language: str = DEFAULT
    loaded: Any = Field(None, exclude=True)
    """The Problem itself, which saves an Evaluator in the same process from loading it again."""

    @classmethod
    def of(cls, file: Path, overrides: Overrides, **settings: Any) -> "EvalSpec":
        """Loads the problem in `file`, and returns its spec. Raises ProblemError."""
        from workbench.problems.load import helpers_of, load_file

        with limited("Loading the problem", settings["timeout_s"]):
            problem = overrides.apply(load_file(file))
        source = original = read_source(file)
        for note in (problem.task.note if problem.task else "", overrides.record(problem)):
            source += "" if note in source else note
        helpers = {path.relative_to(file.parent).as_posix(): read_source(path) for path in helpers_of(file)}
        modules = problem.task.recipe.modules if problem.task else {}
        helpers |= {name: text for name, text in modules.items() if text != original}
        return cls(files=helpers | {"problem.py": source}, overrides=overrides, loaded=problem, **settings)


class PrepareJob(Record):
    kind: Literal["prepare"] = "prepare"
    spec: EvalSpec
    known: Evaluation | None = None


class StartJob(Record):
    """Asks TorchInductor for a starting kernel."""

    kind: Literal["start"] = "start"
    spec: EvalSpec


class CompiledJob(Record):
    """Asks for an estimate of what torch.compile would run."""

    kind: Literal["compiled"] = "compiled"
    spec: EvalSpec


class InspectJob(Record):
    kind: Literal["inspect"] = "inspect"
    spec: EvalSpec
    source: str
    ir: Ir | None = None
    """The stage to list, of which only the hot loop is wanted."""
    configs: list[Config] = []


class CheckJob(Record):
    kind: Literal["check"] = "check"
    spec: EvalSpec
    source: str


class BenchJob(Record):
    kind: Literal["bench"] = "bench"
    spec: EvalSpec
    source: str
    earlier: list[Config] = []
    standing: Standing | None = None
    timed: Evaluation | None = None
    """An earlier timing of this kernel. If it is given, only the stages after the timing are run."""


class RetimeJob(Record):
    kind: Literal["retime"] = "retime"
    spec: EvalSpec
    source: str
    earlier: Evaluation


Job = PrepareJob | StartJob | CompiledJob | InspectJob | CheckJob | BenchJob | RetimeJob
JOB: TypeAdapter[Job] = TypeAdapter(Annotated[Job, Field(discriminator="kind")])


class JobResult(Record):
    evaluation: Evaluation | None = None
    attachments: dict[str, str] = {}
    """The evaluation's attachments, which are sent separately because its JSON leaves them out."""
    compilation: Compilation | None = None
    torch_compile: EstimatedTime | None = None
    start: str | None = None
    why_no_start: str = ""


OnTimed = Callable[[JobResult], None]
"""A callback that gets a BenchJob's timing before ncu and the sanitizer run."""


class WorkerInfo(Record):
    """A worker's GPU and software versions. All the workers of one run must have the same GPU model and versions."""

    target: Target
    gpu_state: dict[str, str | int]
    versions: dict[str, str]


class Executor(Protocol):
    info: WorkerInfo

    def start(self, job: Job, progress: Progress, on_timed: OnTimed | None = None) -> Callable[[], JobResult]:
        """Returns a function that waits for the job's result, or raises UserError."""

    def close(self) -> None: ...
