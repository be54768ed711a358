"""Judges one config of a candidate: it must compile and fit at the timed shapes, and be right on every case."""

from concurrent import futures
from dataclasses import dataclass, field, replace

from workbench.evaluation.inspection_cache import InspectionCache
from workbench.harness.child_process import Failed
from workbench.harness.replies import Called, Inspected
from workbench.judge.case_runner import CaseResult, CaseRunner
from workbench.judge.cases import STRETCH, Case
from workbench.judge.diagnosis import diagnose
from workbench.judge.oracle import Oracle
from workbench.judge.values import MASKED
from workbench.records import AUTOTUNE, Config, Coverage, KernelInfo, Shape
from workbench.text import format_config, format_shape

LONG_BATCHES = 4  # This is not the number of cores, so that a verdict is the same on every machine.
NOT_OWN = "none of its own kernels reaches the result, which is PyTorch's alone. Do some of the work in a kernel."
LEFT_TO_THE_GPU = ("unverified", "crash", "error")
"""The interpreter's verdicts that do not count if there is a GPU, because the run on the GPU decides instead."""


@dataclass
class Verifier:
    inspections: InspectionCache
    oracle: Oracle
    on_gpu: bool
    kernels: list[KernelInfo] = field(default_factory=list)
    """The kernels of the latest config that was compiled at the timed shapes."""
    _passed: list[CaseResult] = field(default_factory=list)
    _judged: list[Config] = field(default_factory=list)
    _wide: Case | None = None

    def verify(self, config: Config, shapes: list[Shape]) -> None:
        """Judges one config, and raises Failed if it fails. `shapes` are the timed shapes that it is to run at."""
        try:
            self._verify(config, shapes)
        except Failed as failed:
            raise failed.within(f"With the config {format_config(config)}") if config else failed from None

    def verify_autotuned(self) -> None:
        """Judges the other configs of @triton.autotune on every small shape, because once shipped it may pick any."""
        processes, cases = self.inspections.processes, self.oracle.cases.one_per_shape
        for choice in [each for each in processes.autotuned.distinct if each]:
            runner = CaseRunner(processes, self.oracle, "interpreter", {AUTOTUNE: choice})
            try:
                outcomes = runner.run(cases)
                self._accept(runner, outcomes)
                if any(outcome.failure for outcome in outcomes):  # It cannot be interpreted, and there is a GPU.
                    runner = replace(runner, kind="gpu")
                    self.inspections.compile_for_the_gpu([case.shape for case in cases], runner.config)
                    with self.oracle.gpu_lock:
                        self._accept(runner, runner.run(cases))
            except Failed as failed:
                if failed.failure.verdict != "compile_error":  # Triton's autotuner skips configs that do not compile.
                    raise failed.within(f"With config number {choice} of @triton.autotune") from None

    @property
    def calls(self) -> list[Called]:
        return [outcome.called for outcome in self._passed]

    @property
    def masked(self) -> list[int]:
        """The positions of the arguments in which masks of -inf were tried."""
        return self.oracle.cases.maskable if any(each.case.values == MASKED for each in self._passed) else []

    @property
    def coverage(self) -> Coverage:
        cases, passed = self.oracle.cases, {outcome.case for outcome in self._passed}
        return Coverage(
            cases=len(passed),
            dropped=len({*cases.small, *cases.long, *cases.beyond} - passed),
            sizes_reached={axis: max(case.shape[axis] for case in passed) for axis in cases.timed_sizes},
            timed_sizes=cases.timed_sizes,
            budget_used=max(outcome.comparison.excess for outcome in self._passed if outcome.comparison),
        )

    def _verify(self, config: Config, shapes: list[Shape]) -> None:
        processes, cases = self.inspections.processes, self.oracle.cases
        runner = CaseRunner(processes, self.oracle, "interpreter", config)
        earlier = len(self._passed)
        is_new = self._in_full(config) not in self._judged
        # With a GPU, the interpreter still runs the small cases, because it sees every out-of-bounds access, and those
        # the timed sizes, where a block as wide as the row would keep the assembler busy for minutes.
        long = [] if self.on_gpu else [cases.long[first::LONG_BATCHES] for first in range(LONG_BATCHES)]
        batches = [cases.small, *long, cases.beyond] if is_new else []
        failures: list[CaseResult] = []
        with processes.side_by_side() as start:
            compiled = start(lambda: [self.inspections.first_that_fits(shape, config) for shape in shapes])
            judged = [start(runner.run, each, age=each is cases.small and not self.on_gpu) for each in batches]
            if self.on_gpu:
                own = cases.small + cases.long if is_new else []
                ahead = [start(self.inspections.compile_for_the_gpu, alike, config) for alike in _by_alignment(own)]
                on_gpu = start(self._run_on_gpu, config, own, shapes, [compiled, *ahead])
            # Other failures at a timed shape are raised later, because a small case explains them better.
            error = compiled.exception()
            if isinstance(error, Failed) and error.failure.verdict in ("compile_error", "timeout"):
                raise error
            if not error and shapes and not any(each.own_share for each in compiled.result()) and processes.load.allow:
                raise Failed("rejected", NOT_OWN)
            self.kernels = self.kernels if error or not shapes else distinct_kernels(compiled.result())
            for batch in judged:
                self._passed += [result for result in batch.result() if not result.failure]
                if failures := [result for result in batch.result() if result.failure]:
                    break
            if self.on_gpu and all(self._is_left_to_the_gpu(runner, result) for result in failures):
                futures.wait([on_gpu])
        self._accept(runner, failures)
        if is_new and self._has_a_path_for_long_rows():
            self._accept(runner, runner.run(cases.far_beyond))
        inspected = compiled.result()
        if self.on_gpu:
            with self.oracle.gpu_lock:  # A failure's diagnosis runs more cases.
                self._accept(replace(runner, kind="gpu"), on_gpu.result())
        else:
            for shape, each in zip(shapes, inspected, strict=True):
                self._reach(runner, shape, each)
        if is_new and not any(each.is_own for each in self.calls[earlier:]):
            raise Failed("rejected", NOT_OWN)
        self._judged.append(self._in_full(config))

    def _run_on_gpu(self, config: Config, cases: list[Case], shapes: list[Shape], compiling: list) -> list[CaseResult]:
        """Runs the cases and the timed shapes on the GPU, taking its lock only once all of them have been compiled."""
        for task in compiling:
            task.result()
        runner = CaseRunner(self.inspections.processes, self.oracle, "gpu", config)
        with self.oracle.gpu_lock:
            results = runner.run(cases, age=True)
            if not any(result.failure for result in results):
                results += runner.run([Case(tuple(shape.items())) for shape in shapes])
        return results

    def _is_left_to_the_gpu(self, runner: CaseRunner, result: CaseResult) -> bool:
        verdict = result.failure and result.failure.verdict
        return self.on_gpu and runner.kind == "interpreter" and verdict in LEFT_TO_THE_GPU

    def _has_a_path_for_long_rows(self) -> bool:
        cases = self.oracle.cases
        beyond = {line for each in self._passed if each.case in cases.beyond for line in each.called.lines if line > 0}
        within = [each for each in self._passed if all(n <= cases.timed_sizes[axis] for axis, n in each.case.sizes)]
        return bool(beyond.difference(*(each.called.lines for each in within)))

    def _in_full(self, config: Config) -> Config:
        loaded = self.inspections.processes.loaded
        return {AUTOTUNE: 0} | loaded.defaults | config

    def _accept(self, runner: CaseRunner, outcomes: list[CaseResult]) -> None:
        for outcome in outcomes:
            if outcome.failure is None:
                self._passed.append(outcome)
            elif not self._is_left_to_the_gpu(runner, outcome):
                raise diagnose(runner, outcome)

    def _unseen(self, inspected: Inspected) -> set[int]:
        """One axis of the wide case is 1, at which wrong arithmetic may be right, so that case vouches for no line."""
        seen = {line for outcome in self._passed if outcome.case != self._wide for line in outcome.called.lines}
        return set(inspected.lines) - seen - {0}

    def _reach(self, runner: CaseRunner, shape: Shape, inspected: Inspected) -> None:
        """Interprets a timed shape that reaches lines which no case has run. One too large for that is `unverified`."""
        if self._unseen(inspected) and self._wide is None:
            self._wide = self.oracle.cases.wide
            self._accept(runner, runner.run([self._wide] if self._wide else []))
        if not (unseen := {line for line in self._unseen(inspected) if line > 0}):
            return
        if not self.oracle.cases.affordable(shape, STRETCH):
            raise Failed(
                "unverified",
                f"Lines {', '.join(map(str, sorted(unseen)[:10]))} run at {format_shape(shape)}, and in no case that "
                "can be run without a GPU. Let smaller sizes take the same path, or add one to `check_shapes`.",
            )
        self._accept(runner, runner.run([Case(tuple(shape.items()))]))


def _by_alignment(cases: list[Case]) -> list[list[Shape]]:
    """Groups the shapes that probably share a binary. Triton specialises on sizes of 1, and on multiples of 16."""
    groups: dict[tuple, list[Shape]] = {}
    for sizes in dict.fromkeys(case.sizes for case in cases):
        groups.setdefault(tuple((size == 1, size % 16 == 0) for _, size in sizes), []).append(dict(sizes))
    return list(groups.values())


def distinct_kernels(inspected: list[Inspected]) -> list[KernelInfo]:
    return list({kernel.model_dump_json(): kernel for each in inspected for kernel in each.kernels}.values())
