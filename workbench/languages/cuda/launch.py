"""Implements the Launch protocol for CUDA kernels, so that a child process can start, simulate or inspect them."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np
import torch

from workbench.costmodel.listing import Row, ptx_rows
from workbench.costmodel.machine_code import MachineCode, blocks_per_sm, describe
from workbench.hardware.gpus import Gpu
from workbench.languages.cuda import api, arithmetic, driver, features, matrices, nvrtc, ptx, reasons, workload
from workbench.languages.cuda.emulator import Emulator
from workbench.languages.cuda.request import CudaCall, CudaRequest
from workbench.languages.cuda.sampling import Sample
from workbench.languages.faults import DeviceFault, DoesNotCompile, Unsupported, not_the_kernels_fault
from workbench.languages.launch import Buffers, Inspection, Launch, Pause, Simulated
from workbench.languages.schedule import Schedule
from workbench.languages.triton.hooks import sass_of
from workbench.records import Ir


def intercept(on_launch: Callable[[Launch], None], pause: Pause, gpu: Gpu) -> None:
    def route(call: CudaCall) -> None:
        if gpu.vendor != "nvidia":
            raise DoesNotCompile(f"CUDA kernels need an NVIDIA GPU, and the target is the {gpu.name}. Use Triton.")
        with pause():
            request = call.prepare(gpu.arch, gpu.shared_bytes_per_block)
        on_launch(CudaLaunch(request))

    api.routes.append(route)


@dataclass
class CudaLaunch:
    request: CudaRequest

    @property
    def name(self) -> str:
        return self.request.kernel.source.name

    @property
    def grid(self) -> tuple[int, int, int]:
        return self.request.grid

    @property
    def stream(self) -> int:
        return self.request.stream

    @property
    def tensors(self) -> list[tuple[str, torch.Tensor]]:
        return self.request.tensors

    @property
    def plain_arguments(self) -> list[object]:
        plain = (each for each in self.request.arguments if not isinstance(each, torch.Tensor))
        return [self.request.block, *(each if isinstance(each, bytes) else each.box for each in plain)]

    def start(self) -> None:
        try:
            driver.start(self.request)
        except RuntimeError as error:  # CuPy's driver errors are RuntimeErrors.
            raise DeviceFault(f"the driver refuses the launch: {error}") from error

    def simulate(self, buffers: Buffers, schedule: Schedule) -> Simulated:
        emulator = Emulator(self.request, buffers)
        (run, unused), program = emulator.run_checked(schedule), emulator.program
        source = self.request.kernel.source
        if run.fault.kind:
            raise reasons.explain(emulator, run.fault)
        ran = [op for number in np.flatnonzero(run.visits.max(axis=0)) for op in program.blocks[number].ops]
        return Simulated(
            read={area.buffer.address for area in run.read if area.buffer},
            lines=self._lines(ran),
            undefined_lines=self._lines(op for op, seen in zip(program.sites, run.undefined, strict=True) if seen),
            coarse=sorted({f"{source.describe(op.line)} {how}" for op in ran if (how := _coarseness(op))}),
            warnings=[reasons.unused_race(emulator, unused)] if unused else [],
        )

    def describe(self, gpu: Gpu) -> Inspection:
        request, source, code = self.request, self.request.kernel.source, self._machine_code
        info = describe(self.name, "cuda", code, gpu, warps=request.warps, shared_bytes=request.shared_bytes)

        def rows(stage: Ir) -> list[Row]:
            found = {"sass": code.rows, "ttgir": []}.get(stage)
            found = ptx_rows(request.kernel.ptx, nvrtc.FILE_NAME) if found is None else found
            return [(text, source.python_line(line)) for text, line in found]

        return Inspection(info, rows, source.python_file, guessed=True)

    def inspect(self, buffers: Buffers, gpu: Gpu, *, check_bounds: bool) -> Inspection:
        """Ignores `check_bounds`: the sampled blocks run to their end in any case, so they are always checked."""
        request, programs, described = self.request, math.prod(self.grid), self.describe(gpu)
        if not programs:
            return replace(described, most_bytes_written=0, guessed=False)
        try:
            with not_the_kernels_fault():
                sample = Sample(request, buffers)
        except Unsupported:  # A GPU can still judge and time it.
            return described
        # The line that an index or a branch is attributed to changes with the constants, so those are left out.
        ran = (op for block, visits in sample.visits.items() if visits.any() for op in block.ops)
        lines = self._lines(op for op in ran if op.accesses_memory or any(map(arithmetic.is_float, op.types)))
        alike = len(set(sample.written_bytes[1:])) <= 1 and not sample.guessed
        written = max(sample.written_bytes) * programs if alike and min(sample.written_bytes) else math.inf
        work = workload.build(request, sample, self._machine_code, blocks_per_sm(gpu, described.kernel))
        work = replace(work, features=features.of_a_launch(request.kernel.source, sample))
        return replace(described, workload=work, lines=lines, most_bytes_written=written, guessed=sample.guessed)

    @property
    def _machine_code(self) -> MachineCode:
        return sass_of(self.request.kernel.cubin, function=self.request.kernel.symbol)

    def _lines(self, ops: Iterable[ptx.PtxInstruction]) -> set[int]:
        return set(map(self.request.kernel.source.python_line, {op.line for op in ops})) - {0}


def _coarseness(op: ptx.PtxInstruction) -> str:
    if matrices.is_product(op) and "tf32" in op.types:
        return "rounds float32 operands to TF32"
    adds = op.name in ("add", "fma", "atom", "red") or matrices.is_product(op)
    return "adds in 16 bits (accumulate in float32)" if adds and "f16" in op.types[-1] else ""
