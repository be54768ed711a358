"""Does jobs in this process, and keeps the Evaluator of the latest problem warm."""

import gc
import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from workbench import scratch
from workbench.errors import DeviceError
from workbench.evaluation.evaluator import Evaluator
from workbench.evaluation.jobs import (
    BenchJob,
    CheckJob,
    CompiledJob,
    EvalSpec,
    InspectJob,
    Job,
    JobResult,
    OnTimed,
    PrepareJob,
    RetimeJob,
    StartJob,
    WorkerInfo,
)
from workbench.hardware.detect import choose_target
from workbench.harness.fork_server import ForkServer
from workbench.languages import registry
from workbench.records import Evaluation, Progress
from workbench.runs import environment

if TYPE_CHECKING:
    from workbench.evaluation.inductor_start import Inductor


class LocalExecutor:
    outlives_commands: ClassVar[bool] = False
    """Whether this process runs one command after another, all of which then share one executor."""
    _kept: ClassVar["LocalExecutor | None"] = None

    def __init__(
        self,
        gpu: str | None,
        *,
        remote: bool = False,
        server: ForkServer | None = None,
        inductor: "Inductor | None" = None,
    ) -> None:
        """A `server` or an `inductor` that is passed in is not closed with the executor."""
        with ExitStack() as opened:
            self.server = server or opened.enter_context(closing(ForkServer()))
            from workbench.evaluation.inductor_start import Inductor  # The server imports PyTorch at the same time.

            self._choose(gpu, remote=remote)
            self._inductor = inductor or opened.enter_context(closing(Inductor()))
            self._for_the_problem = opened.enter_context(ExitStack())
            self._opened = opened.pop_all()
        self._warm: dict[str, tuple[Evaluator, Path]] = {}
        self._busy = threading.Lock()

    @classmethod
    @contextmanager
    def opened(
        cls, gpu: str | None, server: ForkServer | None = None, inductor: "Inductor | None" = None
    ) -> Iterator["LocalExecutor"]:
        if cls.outlives_commands:
            cls._kept = cls._kept or cls(gpu)
            cls._kept._choose(gpu)
            yield cls._kept
        else:
            with closing(cls(gpu, server=server, inductor=inductor)) as executor:
                yield executor

    @classmethod
    def a_server(cls) -> AbstractContextManager[ForkServer]:
        """Returns the fork server that this process keeps between commands, or else a new one."""
        return nullcontext(cls._kept.server) if cls._kept else closing(ForkServer())

    @classmethod
    def close_the_kept_one(cls) -> None:
        if cls._kept:
            cls._kept.close()

    def _choose(self, gpu: str | None, *, remote: bool = False) -> None:
        self._gpu, target = gpu, choose_target(gpu, remote=remote)
        self.info = WorkerInfo(target=target, gpu_state=target.state(), versions=environment.versions())

    def close(self) -> None:
        self._opened.close()

    def evaluator(self, spec: EvalSpec) -> tuple[Evaluator, Path]:
        """Returns the problem's Evaluator, and a copy of its file that the user cannot edit meanwhile."""
        key = repr((spec.files, spec.seed, self.info.target.gpu, self.info.target.evidence))
        if key not in self._warm:
            self._for_the_problem.close()
            self._warm.clear()
            gc.collect()  # An Evaluator holds its cases in reference cycles.
            folder = Path(self._for_the_problem.enter_context(scratch.Folder()))
            for name, text in spec.files.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_text(text, encoding="utf-8")
            file, settings = folder / "problem.py", spec.model_dump(include={"seed"})
            made = Evaluator(
                spec.loaded or file, gpu=self._gpu, server=self.server, overrides=spec.overrides, **settings
            )
            self._warm[key] = self._for_the_problem.enter_context(made), file
        evaluator = self._warm[key][0]
        evaluator.timeout_s, evaluator.search_budget = spec.timeout_s, spec.search_budget
        return self._warm[key]

    def start(self, job: Job, progress: Progress, on_timed: OnTimed | None = None) -> Callable[[], JobResult]:
        """Returns a function that does the job. Nothing runs until that function is called."""

        def wait() -> JobResult:
            with self._busy:  # Parallel requests to a model call their tools from several threads.
                return self.do(job, progress, on_timed or (lambda result: None))

        return wait

    def do(self, job: Job, progress: Progress, on_timed: OnTimed) -> JobResult:
        language = registry.languages()[job.spec.language]
        if (program := language.needs_without_a_gpu) and not self.info.target.uuid and not shutil.which(program):
            raise DeviceError(
                f"Without a GPU, no {language.title} kernel can pass until {program} is on PATH. "
                f"Try: apt install {program}"
            )
        evaluator, copy = self.evaluator(job.spec)
        context = evaluator.prepare(progress, known=job.known if isinstance(job, PrepareJob) else None)
        context.problem.file = copy  # Child processes load it again.
        match job:
            case StartJob():
                start, why_not = self._inductor.start_for(context, evaluator.timeout_s)
                return JobResult(start=start, why_no_start=why_not)
            case CompiledJob():
                from workbench.evaluation import compiled_estimate

                found = compiled_estimate.of_a_problem(context.machine, context.cases, self._inductor, job.spec.files)
                return JobResult(torch_compile=found)
            case InspectJob():
                listed: dict = {"ir": job.ir, "configs": job.configs, "hot_only": True}
                return JobResult(compilation=evaluator.inspect(job.source, progress, **listed))
            case CheckJob():
                return _result(evaluator.check(job.source, progress))
            case BenchJob(timed=Evaluation() as timed):
                return _result(evaluator.conclude(job.source, timed, job.standing, progress))
            case BenchJob():
                settings: dict = {"earlier": job.earlier, "standing": job.standing}
                return _result(
                    evaluator.bench(job.source, progress, on_timed=lambda it: on_timed(_result(it)), **settings)
                )
            case RetimeJob():
                configs = [each.config for each in job.earlier.shapes]
                return _result(evaluator.retime(job.source, configs, job.earlier, progress))
        return JobResult()


def _result(evaluation: Evaluation) -> JobResult:
    if evaluation.blames_the_set_up:  # The problem has passed its tests, so the machine is at fault.
        raise DeviceError(evaluation.reason)
    return JobResult(evaluation=evaluation, attachments=evaluation.attachments)
