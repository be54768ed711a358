"""Implements the Launch protocol for Triton kernels, so that a child process can start, simulate or inspect them."""

from dataclasses import dataclass, replace
from typing import ClassVar

import torch

from workbench.costmodel.listing import Row, ptx_rows
from workbench.costmodel.machine_code import blocks_per_sm, describe
from workbench.hardware.gpus import Gpu
from workbench.languages.faults import LaunchFault, Unsupported, not_the_kernels_fault
from workbench.languages.launch import Buffers, Inspection, Simulated
from workbench.languages.schedule import Schedule
from workbench.languages.triton import features, footprint, hooks, ttgir, warp_races, workload
from workbench.languages.triton.binding import bind
from workbench.languages.triton.interpreter import Bound, Interpreter, coarse_arithmetic
from workbench.languages.triton.ir import Locations, Op
from workbench.languages.triton.tracing import Counter, Probe
from workbench.records import Ir

SAMPLED_TRIPS = 4
CHECKED_TRIPS = 1024
MAX_TRACED_BYTES = 2**29


@dataclass
class TritonLaunch:
    request: hooks.TritonRequest
    language: ClassVar[str] = "triton"

    @property
    def name(self) -> str:
        return self.request.kernel.name

    @property
    def grid(self) -> tuple[int, int, int]:
        return self.request.grid

    @property
    def stream(self) -> int:
        return self.request.stream

    @property
    def tensors(self) -> list[tuple[str, torch.Tensor]]:
        # Descriptors and reinterpreted tensors keep the underlying tensor in `base`.
        unwrapped = ((name, getattr(value, "base", value)) for name, value in self.request.arguments)
        return [(name, value) for name, value in unwrapped if isinstance(value, torch.Tensor)]

    @property
    def plain_arguments(self) -> list[object]:
        return [
            (value.shape, value.strides, value.block_shape) if hasattr(value, "block_shape") else value
            for _, value in self.request.arguments
            if hasattr(value, "block_shape") or not isinstance(getattr(value, "base", value), torch.Tensor)
        ]

    def start(self) -> None:
        self.request.start()

    def simulate(self, buffers: Buffers, schedule: Schedule) -> Simulated:
        return self.interpret(Interpreter(bind(self.request, buffers), schedule))

    def interpret(self, interpreter: Interpreter) -> Simulated:
        bound = interpreter.launch
        interpreter.execute()
        if interpreter.returns.pairs and "ptx" in (stages := hooks.later_stages(self.request.kernel)):
            warp_races.check(interpreter.returns, bound.module, stages)
        coarse = coarse_arithmetic(bound.module)
        return Simulated(bound.memory.read, interpreter.lines, interpreter.undefined_lines, coarse, bound.module.file)

    def describe(self, gpu: Gpu) -> Inspection:
        compiled, metadata = self.request.kernel, self.request.kernel.metadata
        code, file = hooks.machine_code(compiled), Locations(compiled.asm["ttgir"]).file
        kernel = describe(self.name, self.language, code, gpu, warps=metadata.num_warps, shared_bytes=metadata.shared)

        def rows(stage: Ir) -> list[Row]:
            if stage == "ptx":
                return ptx_rows(compiled.asm.get("ptx", ""), file)
            return ttgir.rows(compiled.asm["ttgir"]) if stage == "ttgir" else code.rows

        return Inspection(kernel, rows, hooks.file_of(compiled), guessed=True)

    def inspect(self, buffers: Buffers, gpu: Gpu, *, check_bounds: bool) -> Inspection:
        described = self.describe(gpu)
        try:
            with not_the_kernels_fault():
                bound = bind(self.request, buffers)
                counter, probe = Counter(bound), Probe(bound, max_trips=SAMPLED_TRIPS)
                written = float("inf") if counter.guessed else workload.most_bytes_written(counter)
                depths = self.pipeline_depths(bound, check_bounds=check_bounds)
                if check_bounds:
                    Probe(bound, max_trips=CHECKED_TRIPS, resamples=False)
                    written = min(written, footprint.bytes_written(bound)) if written <= MAX_TRACED_BYTES else written
        except Unsupported:  # A GPU can still judge and time it.
            return described
        except LaunchFault as fault:
            fault.file = described.file  # The IR may come from the cache, with the path of an earlier copy.
            raise
        compiled, warps, blocks = self.request.kernel, described.kernel.warps, blocks_per_sm(gpu, described.kernel)
        code, stages = hooks.machine_code(compiled), compiled.metadata.num_stages if depths is None else depths
        work = workload.build(
            code, counter, probe, warps=warps, lanes=gpu.warp_size, blocks_per_sm=blocks, stages=stages
        )
        work = replace(work, features=features.of_a_launch(code, probe, described.rows("ttgir")))
        return replace(
            described, workload=work, lines=counter.lines, most_bytes_written=written, guessed=counter.guessed
        )

    def pipeline_depths(self, bound: Bound, *, check_bounds: bool) -> dict[Op, int] | None:
        """Returns how many buffers each load keeps busy, or None where the compiler pipelines by `num_stages`."""
        return None
