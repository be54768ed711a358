"""A candidate, and its rivals, on a real GPU."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from workbench.hardware.gpus import Gpu
from workbench.harness import wire
from workbench.harness.child import ceilings
from workbench.harness.child.allocations import AllocationTracker, Violation
from workbench.harness.child.candidate import Candidate
from workbench.harness.child.stopwatch import Stopwatch
from workbench.harness.replies import Ceiling, Done, Timed
from workbench.languages.launch import Launch
from workbench.problems.load import load_file
from workbench.problems.problem import as_outputs
from workbench.records import Config, Failure
from workbench.text import one_line

GUARD_BYTES = 2**16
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
    def __init__(self, gpu: Gpu, *, cold: bool, guard_bands: bool) -> None:
        self._stopwatch = Stopwatch(gpu, cold=cold)
        self._launched: dict[str, list] = {}
        super().__init__(
            AllocationTracker("cuda", holds_data=True, guard_bytes=GUARD_BYTES * guard_bands), gpu, "start"
        )

    def execute(self, launch: Launch) -> None:
        launch.start()
        if not self.guard.timing:
            torch.cuda.synchronize()  # So that a fault is raised from the line that launched it.

    def has_caused(self, error: BaseException) -> bool:
        """A kernel's fault is raised by whichever call next waits for the GPU."""
        return super().has_caused(error) or _context_is_broken()

    @contextlib.contextmanager
    def _at_full_speed(self) -> Iterator[None]:
        """The rules are still watched, but nothing is poisoned, copied or waited for."""
        self.guard.timing, self.autotune.rehearse = True, False
        try:
            yield
        finally:
            self.guard.timing = False
        for entry in self.allocations.entries.values():
            self.allocations.accept(entry)

    def age(self, values: list[Any], config: Config, calls: int) -> tuple[Done, list[Any]]:
        with self._at_full_speed():
            return super().age(values, config, calls)

    def stage(self, values: list[Any]) -> tuple[Done, list[Any]]:
        self._stopwatch.stage(_halves(values), self.place(_halves(values)[0]))
        self._launched = {}
        return Done(), []

    def time(
        self, _: list[Any], what: Config, order: list[int], keep: int | None, mutates: list[int], spin_us: float
    ) -> tuple[Timed, list[Any]]:
        def call(arguments: list[Any]) -> list[torch.Tensor]:
            outputs = self.invoke(arguments, what, sealed=False)
            launched = [(launch.name, launch.grid) for launch in self.launches]
            if self._launched.setdefault(repr(what), launched) != launched:
                raise Violation(
                    "its launches change from one timed call to the next. Every call must do the whole work."
                )
            return outputs

        with self._at_full_speed():
            timed = self._stopwatch.time(repr(what), call, order, keep, mutates, spin_us)
        self.check_patches()
        self.allocations.check_guards()
        return timed

    def profile(self, values: list[Any], config: Config) -> tuple[Done, list[Any]]:
        """One call inside the profiler's range. Compilation and warm-up come before it."""
        self.age(values, config, calls=2)
        arguments = self.place(values)
        with self._at_full_speed():
            torch.cuda.synchronize()
            torch.cuda.profiler.start()
            self.invoke(arguments, config)
            torch.cuda.synchronize()
            torch.cuda.profiler.stop()
        return Done(), []


class Baselines:
    """Lives for a whole run, so that torch.compile compiles each shape once."""

    def __init__(self, gpu: Gpu, problem_file: str) -> None:
        self._gpu = gpu
        problem = load_file(Path(problem_file))
        torch.set_float32_matmul_precision("high" if problem.tf32 else "highest")
        torch.backends.cudnn.allow_tf32 = problem.tf32
        # One that would take most of the card fails instead, and is skipped.
        total_bytes = torch.cuda.get_device_properties(0).total_memory
        torch.cuda.set_per_process_memory_fraction(min(0.5, BASELINE_MEMORY_BYTES / total_bytes))
        compiled = torch.compile(problem.reference, dynamic=False)
        torch._dynamo.config.recompile_limit = 8 + len(problem.shapes)
        baselines = {"eager": problem.reference, "torch.compile": compiled, **problem.baselines}
        self._rivals = {name: problem.step(rival) for name, rival in baselines.items()}
        self._cold = problem.cache == "cold"
        self._stopwatch = Stopwatch(gpu, cold=self._cold)

    def stage(self, values: list[Any]) -> tuple[Done, list[Any]]:
        self._stopwatch.stage(_halves(values), [wire.moved(value, "cuda") for value in _halves(values)[0]])
        torch.cuda.empty_cache()
        return Done(), []

    def time(
        self, _: list[Any], what: str, order: list[int], keep: int | None, mutates: list[int], spin_us: float
    ) -> tuple[Timed, list[Any]]:
        with torch.no_grad():
            return self._stopwatch.time(
                what, lambda arguments: as_outputs(self._rivals[what](*arguments)), order, keep, mutates, spin_us
            )

    def ceiling(self, _: list[Any], bound: str, work: dict) -> tuple[Ceiling, list[Any]]:
        if bound == "memory":
            return Ceiling(rate=ceilings.copy_gbps(self._gpu, work["bytes"], cold=self._cold)), []
        return Ceiling(rate=ceilings.product_tflops(self._gpu, work["matrix_bits"])), []

    def failure(self, error: BaseException) -> Failure:
        reason = one_line(f"{type(error).__name__}: {error}")
        # After a crash, the judge starts another process.
        return Failure(verdict="crash" if _context_is_broken() else "error", reason=reason)
