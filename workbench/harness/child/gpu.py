"""Runs and times a candidate, or its baselines, on a real GPU."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from workbench.hardware.gpus import Gpu
from workbench.harness import wire
from workbench.harness.child import ceilings
from workbench.harness.child.allocations import AllocationTracker, Violation
from workbench.harness.child.candidate import Candidate
from workbench.harness.child.stopwatch import Stopwatch
from workbench.harness.replies import Ceiling, Done, Handled, Share, Timed
from workbench.harness.requests import Age, Become, MeasureCeiling, Profile, Request, Stage, Time, TimeOwnShare
from workbench.languages.launch import Launch
from workbench.problems.load import load_file
from workbench.problems.problem import as_outputs
from workbench.records import Config, Failure
from workbench.text import one_line

GUARD_BYTES = 2**16
SHARE_CALLS = 5
BASELINE_MEMORY_BYTES = 20 * 10**9


def _halves(values: list[Any]) -> list[list[Any]]:
    return [values[: len(values) // 2], values[len(values) // 2 :]]


def _context_is_broken() -> bool:
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False


class GpuCandidate(Candidate):
    def __init__(self, request: Become, folder: Path) -> None:
        self._stopwatch = Stopwatch(request.gpu, cold=request.cold)
        self._launched: dict[str, list] = {}
        self._around_launch: Callable[[], contextlib.AbstractContextManager] = contextlib.nullcontext
        allocations = AllocationTracker("cuda", holds_data=True, guard_bytes=GUARD_BYTES * request.guard_bands)
        super().__init__(allocations, request.gpu, "start", folder)

    def handle(self, request: Request, values: list[Any]) -> Handled:
        match request:
            case Time(what=dict() as config):
                return self._time(request, config)
            case Stage():
                self._stopwatch.stage(_halves(values), self.place(_halves(values)[0]))
                self._launched = {}
            case TimeOwnShare():
                return Share(share=self._own_share(request.config)), []
            case Profile():
                self._profile(request.config, values)
            case _:
                return super().handle(request, values)
        return Done(), []

    def execute(self, launch: Launch) -> None:
        with self._around_launch():
            launch.start()
        if not self.guard.timing:
            torch.cuda.synchronize()  # A fault is then raised from the line that launched the kernel.

    def has_caused(self, error: BaseException) -> bool:
        """Also blames a broken CUDA context on the candidate, because any later synchronize raises a kernel's fault."""
        return super().has_caused(error) or _context_is_broken()

    @contextlib.contextmanager
    def _at_full_speed(self) -> Iterator[None]:
        """Keeps the OpGuard's rules in force, but skips the poisoning, copying and synchronizing that cost time."""
        self.guard.timing, self.autotune.rehearse = True, False
        try:
            yield
        finally:
            self.guard.timing = False
        for entry in self.allocations.entries.values():
            self.allocations.accept(entry)

    def age(self, request: Age, values: list[Any]) -> None:
        with self._at_full_speed():
            super().age(request, values)

    def _time(self, request: Time, what: Config) -> Handled:
        def call(arguments: list[Any]) -> list[torch.Tensor]:
            outputs = self.invoke(arguments, what, sealed=False)
            launched = [(launch.name, launch.grid) for launch in self.launches]
            if self._launched.setdefault(repr(what), launched) != launched:
                raise Violation(
                    "its launches change from one timed call to the next. Every call must do the whole work."
                )
            return outputs

        with self._at_full_speed():
            timed = self._stopwatch.time(
                repr(what), call, request.order, request.keep, request.mutates, request.spin_us
            )
        self.check_patches()
        self.allocations.check_guards()
        return timed

    def _own_share(self, config: Config) -> float:
        """Times a few calls with an event on each side of every launch, which the reported time does without."""
        spans: list[list[Any]] = []

        @contextlib.contextmanager
        def between_events() -> Iterator[None]:
            spans.append([torch.cuda.Event(enable_timing=True) for _ in range(2)])
            spans[-1][0].record()
            yield
            spans[-1][1].record()

        self._around_launch = between_events
        try:
            timed = self._time(Time(what=config, order=[0] * SHARE_CALLS, keep=None, mutates=[], spin_us=0), config)[0]
        finally:
            self._around_launch = contextlib.nullcontext
        assert isinstance(timed, Timed)
        counted = spans[len(spans) - SHARE_CALLS * len(self.launches) :]
        return min(1.0, sum(1000 * start.elapsed_time(end) for start, end in counted) / sum(timed.samples_us))

    def _profile(self, config: Config, values: list[Any]) -> None:
        """Makes one call inside the profiler's range, after compilation and warm-up."""
        self.age(Age(config=config, calls=2), values)
        arguments = self.place(values)
        with self._at_full_speed():
            torch.cuda.synchronize()
            torch.cuda.profiler.start()
            self.invoke(arguments, config)
            torch.cuda.synchronize()
            torch.cuda.profiler.stop()


class Baselines:
    """Times the baselines. Its process lives for a whole run, so that torch.compile compiles each shape once."""

    def __init__(self, gpu: Gpu, problem_file: str) -> None:
        self._gpu = gpu
        problem = load_file(Path(problem_file))
        torch.set_float32_matmul_precision("high" if problem.tf32 else "highest")
        torch.backends.cudnn.allow_tf32 = problem.tf32
        # A baseline that would take most of the GPU's memory fails instead, and is skipped.
        total_bytes = torch.cuda.get_device_properties(0).total_memory
        torch.cuda.set_per_process_memory_fraction(min(0.5, BASELINE_MEMORY_BYTES / total_bytes))
        compiled = torch.compile(problem.reference, dynamic=False)
        torch._dynamo.config.recompile_limit = 8 + len(problem.shapes)
        baselines = {"eager": problem.reference, "torch.compile": compiled, **problem.baselines}
        self._baseline_functions = {name: problem.step(function) for name, function in baselines.items()}
        self._cold = problem.cache == "cold"
        self._stopwatch = Stopwatch(gpu, cold=self._cold)

    def handle(self, request: Request, values: list[Any]) -> Handled:
        match request:
            case Stage():
                self._stopwatch.stage(_halves(values), [wire.moved(value, "cuda") for value in _halves(values)[0]])
                torch.cuda.empty_cache()
                return Done(), []
            case Time(what=str(name), order=order, keep=keep, mutates=mutates, spin_us=spin_us):
                function = torch.no_grad()(lambda arguments: as_outputs(self._baseline_functions[name](*arguments)))
                return self._stopwatch.time(name, function, order, keep, mutates, spin_us)
            case MeasureCeiling(bound="memory"):
                return Ceiling(rate=ceilings.copy_gbps(self._gpu, request.work.bytes, cold=self._cold)), []
            case MeasureCeiling():
                return Ceiling(rate=ceilings.product_tflops(self._gpu, request.work.matrix_bits)), []
        raise NotImplementedError(request)

    def failure(self, error: BaseException) -> Failure:
        reason = one_line(f"{type(error).__name__}: {error}")
        # After a crash, the judge starts another process.
        return Failure(verdict="crash" if _context_is_broken() else "error", reason=reason)
