"""A station does jobs on one device: a candidate and its baselines are never apart. A plain run is its own station."""

import functools
import gc
import shutil
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING

from workbench.cluster.messages import EvalSpec, Job, JobResult, WorkerInfo
from workbench.errors import DeviceError
from workbench.evaluation.session import Session
from workbench.harness.fork_server import ForkServer
from workbench.records import Progress
from workbench.runs import environment

if TYPE_CHECKING:
    from workbench.evaluation.inductor_start import Inductor


class Station:
    def __init__(
        self,
        gpu: str | None,
        *,
        remote: bool = False,
        server: ForkServer | None = None,
        inductor: "Inductor | None" = None,
    ) -> None:
        """A `server` or an `inductor` that is given stays open."""
        with ExitStack() as opened:
            self._server = server or opened.enter_context(closing(ForkServer()))
            # PyTorch is imported only now, so that the server imports it at the same time.
            from workbench.evaluation.inductor_start import Inductor
            from workbench.hardware.detect import choose_target

            target = choose_target(gpu, remote=remote)
            self._inductor = inductor or opened.enter_context(closing(Inductor()))
            self._for_the_problem = opened.enter_context(ExitStack())
            self._opened = opened.pop_all()
        self._gpu, self._spec = gpu, ""
        self.info = WorkerInfo(target=target, gpu_state=target.state(), versions=environment.versions())

    def close(self) -> None:
        self._opened.close()

    def start(self, job: Job, progress: Progress) -> Callable[[], JobResult]:
        """As a pool does. Here the work is done when its answer is asked for."""
        return functools.partial(self.do, job, progress)

    def do(self, job: Job, progress: Progress) -> JobResult:
        answer = self._answer(job, progress)
        if answer.evaluation and answer.evaluation.blames_the_set_up:  # The problem was tested, so it is the machine.
            raise DeviceError(answer.evaluation.reason)
        return answer

    def _answer(self, job: Job, progress: Progress) -> JobResult:
        from workbench.evaluation import pipeline

        session = self._session_for(job.spec, progress)
        match job.do, job.passed:
            case "write_start", _:
                start, why_not = self._inductor.start_for(session)
                return JobResult(start=start, why_no_start=why_not)
            case "evaluate", _:
                evaluation = pipeline.evaluate_source(
                    session, job.source, earlier=job.configs, counters=False, progress=progress
                )
            case "profile", passed if passed:
                evaluation = pipeline.with_counters(session, job.source, passed, progress)
            case "sanitize", passed if passed:
                evaluation = pipeline.sanitized(session, job.source, passed, progress)
            case "retime", passed if passed:
                evaluation = pipeline.retime(session, job.source, job.configs, passed)
            case _:
                return JobResult()
        return JobResult(evaluation=evaluation, attachments=evaluation.attachments)

    def _session_for(self, spec: EvalSpec, progress: Progress) -> Session:
        from workbench.evaluation import pipeline

        if (wanted := spec.model_dump_json()) == self._spec:
            self._session.lock.progress = progress
            return self._session
        if spec.language == "cuda" and self.info.target.evidence == "estimated" and not shutil.which("g++"):
            raise DeviceError("Without a GPU, no CUDA kernel can pass until g++ is on PATH. Try: apt install g++")
        self._spec = ""
        self._for_the_problem.close()
        vars(self).pop("_session", None)
        gc.collect()  # A session holds its cases in reference cycles.
        folder = Path(self._for_the_problem.enter_context(tempfile.TemporaryDirectory(prefix="workbench-")))
        for name, text in spec.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text, encoding="utf-8")
        settings = spec.model_dump(include={"seed", "timeout_s", "search_budget"})
        problem = spec.loaded or folder / "problem.py"
        self._session: Session = self._for_the_problem.enter_context(
            Session(problem, gpu=self._gpu, server=self._server, overrides=spec.overrides, **settings)
        )
        pipeline.prepare(self._session, progress)
        self._session.problem.file = folder / "problem.py"  # Workers load it again, and the user may edit theirs.
        self._spec = wanted
        return self._session
