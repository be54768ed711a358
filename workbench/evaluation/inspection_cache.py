"""Compiles a candidate for the target at the timed shapes, and keeps what the machine code and the cost model say."""

import contextlib
from collections.abc import Sequence

import torch

from workbench.harness.candidate_processes import CandidateProcesses
from workbench.harness.child_process import Failed
from workbench.harness.replies import Inspected
from workbench.harness.requests import Compile, Inspect, Reply, Request
from workbench.judge.cases import Outlines
from workbench.records import AUTOTUNE, Config, Ir, Shape
from workbench.text import format_shape


class InspectionCache:
    def __init__(self, processes: CandidateProcesses, cases: Outlines) -> None:
        self.processes, self._cases = processes, cases
        self._results: dict[str, Inspected | Failed] = {}

    def inspect(self, shape: Shape, config: Config, *, check_bounds: bool = False, ir: Ir | None = None) -> Inspected:
        """Inspects a config, or raises Failed. `check_bounds` checks the first, middle and last program's addresses.

        With `ir` alone nothing is judged, so that there is a listing of any kernel that compiles.
        """
        key = repr((shape, config, check_bounds, ir))
        if key not in self._results:
            sketch = self._cases.outline(shape)
            outputs = None if sketch.outputs is None else [[str(each.dtype), *each.shape] for each in sketch.outputs]
            listed: dict = {"ir": ir or ("sass" if check_bounds else None), "is_judged": ir is None}
            request = Inspect(config=config, needed=sketch.work, outputs=outputs, check_bounds=check_bounds, **listed)
            try:
                self._results[key] = self._ask(request, shape)
            except Failed as failed:
                self._results[key] = (
                    failed
                    if failed.failure.verdict == "rejected"
                    else failed.within(f"At the timed shape {format_shape(shape)}")
                )
        result = self._results[key]
        if isinstance(result, Failed):
            raise result
        return result

    def has(self, shape: Shape, config: Config) -> bool:
        return repr((shape, config, False, None)) in self._results

    def first_that_fits(self, shape: Shape, config: Config, ir: Ir | None = None) -> Inspected:
        """Inspects a config, skipping @triton.autotune configs that do not compile or fit, as Triton does on a GPU."""
        try:
            return self.inspect(shape, config, check_bounds=ir is None, ir=ir)
        except Failed as failed:
            if failed.failure.verdict == "compile_error" and AUTOTUNE not in config:
                for choice in range(1, self.processes.autotuned.configs):
                    with contextlib.suppress(Failed):
                        return self.inspect(shape, config | {AUTOTUNE: choice}, check_bounds=ir is None, ir=ir)
            raise

    def ahead(self, shapes: Sequence[Shape], configs: Sequence[Config], *, keep_s: float) -> None:
        """Compiles the configs on all cores. The GPU child process then finds the binaries in Triton's cache.

        No compilation starts in the last `keep_s` of the candidate's time.
        """

        def compile_one(config: Config) -> None:
            for shape in shapes if self.processes.time_limit.left_s > keep_s else []:
                with contextlib.suppress(Failed):
                    self.inspect(shape, config)

        with self.processes.side_by_side() as start:
            for task in [start(compile_one, config) for config in configs]:
                task.result()

    def compile_for_the_gpu(self, shapes: list[Shape], config: Config) -> None:
        """Fills the compilers' caches, so that nothing compiles under the GPU's lock. The GPU run reports failures."""
        for shape in shapes:
            with contextlib.suppress(Failed):
                self._ask(Compile(config=config), shape)

    def _ask(self, request: Request[Reply], shape: Shape) -> Reply:
        with self.processes.borrow("inspector") as child:
            inputs = self._cases.outline(shape).inputs
            return child.ask(request, inputs, timeout_s=self.processes.timeout_s("inspector"))[0]

    def sizes(self, shape: Shape) -> list[list[int]]:
        arguments = self._cases.problem.arguments_in(self._cases.outline(shape).inputs)
        return [list(each.shape) for each in arguments if isinstance(each, torch.Tensor)]
