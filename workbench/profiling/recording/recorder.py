"""Implements `workbench.profile`. At each step it advances the capture, the line marks and the operator watcher."""

from pathlib import Path
from typing import Self

from workbench.errors import UserError
from workbench.profiling.recording import private
from workbench.profiling.recording.captures import NsightCapture, TorchCapture
from workbench.profiling.recording.lines import LineMarker
from workbench.profiling.recording.plan import Plan, Recording, WrittenProblem
from workbench.profiling.recording.steps import StepFinder
from workbench.profiling.recording.watch import Observed, Watcher
from workbench.profiling.timeline.analysis import TimelineAnalysis, analyze_files


class Enough(BaseException):
    """Ends the program once enough is recorded. As a BaseException, it runs `finally` and skips `except Exception`."""


def profile(
    out: str | Path,
    *,
    wait: int = 1,
    warmup: int = 1,
    active: int = 3,
    repeat: int = 2,
    problems: str | Path | None = None,
) -> "Recorder":
    """Returns a context manager that finds the steps of the code inside it, and writes their traces.

    Args:
        out: The folder for the traces. It must not already hold a recording.
        wait: Steps to skip at the start of each cycle, with the profiler off.
        warmup: Steps to run next with the profiler on, whose events are discarded.
        active: Steps to record in each cycle.
        repeat: The number of cycles. Each writes one trace.
        problems: A folder to write the hottest operators to, as problems. It needs `wait + warmup` of 2 or more.
    """
    folder = None if problems is None else Path(problems).absolute()
    return Recorder(
        Plan(out=Path(out).absolute(), wait=wait, warmup=warmup, active=active, repeat=repeat, problems=folder)
    )


class Recorder:
    """The context manager that `profile` returns. Its `outcome` is filled in when the block ends."""

    _capture: TorchCapture | NsightCapture
    _observed: Observed

    def __init__(self, plan: Plan) -> None:
        plan.check()
        self.outcome = Recording()
        self._plan, self._lines = plan, LineMarker()
        self._watcher: Watcher | None = None

    def __enter__(self) -> Self:
        self._begin()
        self._finder = StepFinder(self._end_step, self._start_again)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._finder.close()
        self._pause()
        self._capture.close()
        written: list[WrittenProblem] = []
        warnings: list[str] = []
        if self._plan.problems and self._observed.calls:
            from workbench.profiling.recording.problems import write_problems

            written, warnings = write_problems(self._observed, self._plan.problems)
        elif self._plan.problems and self._steps >= self._plan.lead_in:
            warnings = ["No problems are written: they need a step in eager mode. Set TORCH_COMPILE_DISABLE=1."]
        self._observed = Observed()
        self.outcome = Recording(
            traces=self._capture.files,
            steps_seen=self._steps,
            step=self._finder.description,
            stopped_early=kind is Enough,
            problems=written,
            warnings=warnings,
        )

    def step(self) -> None:
        """Ends a step. The first call turns off the automatic detection of steps."""
        if not self._finder.is_manual:
            self._finder.give_way()
            self._start_again()
        self._end_step()

    def analyze(self) -> TimelineAnalysis:
        if not self.outcome.traces:
            raise UserError(
                f"Nothing is recorded: {self.outcome.steps_seen} steps ended inside the block, and the first "
                f"{self._plan.lead_in} are not kept. Run more, or give wait=0 and warmup=0. Analyze after the block."
            )
        return analyze_files(self.outcome.traces)

    def _begin(self) -> None:
        self._steps, self._observed = 0, Observed()
        plan = self._plan
        self._capture = (
            TorchCapture(plan, lambda: self._observed.notes()) if plan.tool == "torch" else NsightCapture(plan)
        )
        self._resume()

    def _start_again(self) -> None:
        # An Nsight capture cannot be discarded once it has begun.
        if self._steps and (self._plan.tool == "torch" or self._steps < self._plan.lead_in):
            self._pause()
            self._capture.close(keep=False)
            self._begin()

    def _end_step(self) -> None:
        if self._steps == self._capture.steps:
            return
        self._pause()
        self._steps += 1
        self._capture.step()
        if self._steps < self._capture.steps:
            return self._resume()
        self._capture.close()
        if self._plan.stop and not (self._plan.tool == "torch" and self._finder.may_yet_train()):
            raise Enough

    def _resume(self) -> None:
        if self._capture.is_recording():
            self._lines.start()
        # Watching a compiled program would make it compile again.
        elif self._steps == self._plan.lead_in - 1 > 0 and self._plan.tool != "ncu" and not private.has_compiled():
            self._watcher = Watcher(bool(self._plan.problems), lambda: self._finder.in_optimizer)

    def _pause(self) -> None:
        self._lines.stop()
        if self._watcher:
            self._observed, self._watcher = self._watcher.finish(), None
