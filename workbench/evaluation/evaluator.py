"""The one `Evaluator` behind every front end. It keeps a problem's warm state, and gives the whole verdict."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from workbench.errors import ProblemError
from workbench.evaluation.machine import Machine
from workbench.evaluation.standing import Standing
from workbench.hardware.detect import choose_target
from workbench.hardware.gpus import GPUS, Gpu
from workbench.harness.fork_server import ForkServer
from workbench.harness.gpu_lock import GpuLock
from workbench.problems.locate import locate
from workbench.problems.overrides import Overrides
from workbench.problems.time_limit import limited
from workbench.records import Compilation, Config, Evaluation, Fit, Ir, Progress, quiet
from workbench.text import publishable

if TYPE_CHECKING:
    from workbench.evaluation.context import ProblemContext
    from workbench.evaluation.pipeline import Pipeline
    from workbench.problems.problem import Problem

DEFAULT_TIMEOUT_S = 300.0
DEFAULT_SEARCH_BUDGET = 16
TRIES_IF_KILLED = 2


class Evaluator:
    """Judges and times candidates. A failed one gives an Evaluation with its verdict; a bad machine raises DeviceError.

    PyTorch is imported only inside the methods, so that the fork server imports it at the same time.
    """

    def __init__(
        self,
        problem: "Problem | str | Path",
        *,
        gpu: str | None = None,
        seed: int = 0,
        timeout_s: float = DEFAULT_TIMEOUT_S,
        search_budget: int = DEFAULT_SEARCH_BUDGET,
        server: ForkServer | None = None,
        overrides: Overrides | None = None,
    ) -> None:
        """Evaluators of several problems may share a `server`. One that is passed in is not closed on exit."""
        self.timeout_s, self.search_budget = timeout_s, search_budget
        self._seed, self._overrides = seed, overrides or Overrides()
        self._problem = locate(problem) if isinstance(problem, str | Path) else problem
        self._loaded: Problem | None = None
        self._context: ProblemContext | None = None
        with contextlib.ExitStack() as opened:
            self.server = server or opened.enter_context(contextlib.closing(ForkServer()))
            self.target = choose_target(gpu)
            self._opened = opened.pop_all()
        self._machine = Machine(self.server, self.target, GpuLock(self.target.uuid))

    def __enter__(self) -> "Evaluator":
        return self

    def __exit__(self, *_: object) -> None:
        self._opened.close()

    @property
    def context(self) -> "ProblemContext":
        return self._context or self.prepare(timed=False)

    def prepare(
        self, progress: Progress = quiet, *, timed: bool = True, known: Evaluation | None = None
    ) -> "ProblemContext":
        """Does the work that is needed once for a problem. Raises ProblemError.

        `known` is an earlier measurement on this machine, whose baselines need not all be timed again.
        """
        from workbench.evaluation import probe
        from workbench.evaluation.context import ProblemContext
        from workbench.judge.cases import Cases

        self._machine.lock.progress = progress
        if self._context is None:
            progress("testing the problem")
            with limited("Loading the problem", self.timeout_s):
                cases = Cases(problem := self._load(), self._seed)
            self._overrides.check_heeded(cases.outline(problem.shapes[0]).inputs)
            self._context = ProblemContext(self._machine, problem, cases, self._seed, self.timeout_s)
            self._opened.callback(self._context.timer.close)
        if timed:
            with probe.doubting_the_device(self._machine):
                self._context.timer.get_ready(progress, known.shapes if known else [])
        return self._context

    def inspect(
        self,
        source: str,
        progress: Progress = quiet,
        *,
        ir: Ir | None = None,
        configs: Sequence[Config] = (),
        hot_only: bool = False,
        gpu: Gpu | None = None,
    ) -> Compilation:
        """Compiles a candidate and explains its code, without judging it. Raises ProblemError.

        `configs` holds one for all timed shapes or one for each. `hot_only` cuts the `ir` to the hot loop.
        With a `gpu` of its own it only compiles for that one, and never runs ncu.
        """
        from workbench.evaluation.compilation import compile_and_explain
        from workbench.judge.cases import Outlines

        timer = self.prepare(progress, timed=False).timer if self.target.uuid and not gpu else None
        outlines = self._context.cases if self._context else Outlines(self._load())
        progress("compiling")
        with self._machine.processes(outlines.problem, source, self.timeout_s, gpu) as processes:
            found = compile_and_explain(processes, outlines, configs, ir, hot_only=hot_only, timer=timer)
        return found.model_copy(update={"warnings": self.target.warnings + found.warnings})

    def fits(self, source: str, progress: Progress = quiet) -> list[Fit]:
        """Returns whether the default config compiles for, and fits, each GPU in the table."""
        from workbench.evaluation.verification import distinct_kernels
        from workbench.harness.child_process import Failed

        found = []
        for gpu in GPUS.values():
            progress(f"compiling for the {gpu.name}")
            try:
                with self._pipeline(source, quiet, gpu) as pipeline:
                    inspected = [pipeline.inspections.first_that_fits(each, {}) for each in self._load().shapes]
                found.append(Fit(gpu=gpu.key, fits=True, kernels=distinct_kernels(inspected)))
            except Failed as failed:
                found.append(Fit(gpu=gpu.key, fits=False, reason=failed.failure.reason))
        return found

    def check(self, source: str, progress: Progress = quiet) -> Evaluation:
        """Compiles and judges a candidate, without timing it."""
        return self._judged(source, progress, lambda pipeline: pipeline.check(), timed=False)

    def bench(
        self,
        source: str,
        progress: Progress = quiet,
        *,
        earlier: Sequence[Config] = (),
        search: bool = True,
        standing: Standing | None = None,
        on_timed: Callable[[Evaluation], None] = lambda evaluation: None,
    ) -> Evaluation:
        """Judges a candidate, searches its configs, and times and profiles it.

        `earlier` holds each shape's previous winning config, which the search tries early. Without `search`, those
        configs are judged and timed as they are. `on_timed` gets the timed evaluation before `conclude` does.
        """
        budget = self.search_budget if search else 0
        timed = self._judged(source, progress, lambda pipeline: pipeline.bench(earlier, budget))
        if timed.verdict != "pass":
            return timed
        on_timed(timed)
        return self.conclude(source, timed, standing, progress)

    def conclude(self, source: str, timed: Evaluation, standing: Standing | None, progress: Progress) -> Evaluation:
        """Runs the stages that follow the timing: ncu, and the sanitizer. `standing` is None outside a run."""
        return self._judged(source, progress, lambda pipeline: pipeline.conclude(timed, standing), timed=False)

    def retime(
        self, source: str, configs: Sequence[Config], earlier: Evaluation | None = None, progress: Progress = quiet
    ) -> Evaluation:
        """Times a candidate again with one config per shape, because the best of many noisy rounds is biased fast.

        Only the timed calls are checked for correctness. Everything but the times is kept from `earlier`.
        """
        return self._judged(source, progress, lambda pipeline: pipeline.retime(configs, earlier))

    def _load(self) -> "Problem":
        from workbench.problems.load import load_file

        if self._loaded is None:
            given = load_file(self._problem) if isinstance(self._problem, Path) else self._problem
            self._loaded = self._overrides.apply(given)
        return self._loaded

    @contextlib.contextmanager
    def _pipeline(self, source: str, progress: Progress, gpu: Gpu | None = None) -> Iterator["Pipeline"]:
        from workbench.evaluation.pipeline import Pipeline

        with self.context.processes(source, self.timeout_s, gpu) as processes:
            yield Pipeline(self.context, processes, progress)

    def _judged(
        self, source: str, progress: Progress, stages: Callable[["Pipeline"], Evaluation], *, timed: bool = True
    ) -> Evaluation:
        """Runs stages of the pipeline. The machine's health is checked before a failure is blamed on the candidate."""
        from workbench.evaluation import probe
        from workbench.harness.child_process import Failed

        try:
            self.prepare(progress, timed=timed)
        except ProblemError as error:
            return self.target.error(publishable(str(error)))
        for _ in range(TRIES_IF_KILLED):
            with probe.doubting_the_device(self._machine), self._pipeline(source, progress) as pipeline:
                try:
                    evaluation = stages(pipeline)
                except Failed as failed:
                    evaluation = pipeline.evaluation(failed.failure.verdict, failed.failure.reason)
            if not pipeline.processes.time_limit.was_killed:
                break
        probe.check_disks()  # Also after a pass, because a full disk may have cost the search some configs.
        if evaluation.verdict != "pass":
            probe.check_device(self._machine, evaluation.reason)
        return evaluation
