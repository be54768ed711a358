"""Handles a candidate's launches without a GPU, either by interpreting them or by compiling and inspecting them."""

import hashlib
from collections import Counter
from pathlib import Path
from typing import Any

import torch

from workbench.costmodel import cost_model, findings, whole_call
from workbench.costmodel.kernel_findings import InspectedLaunch
from workbench.harness.child import absent_cuda, explaining
from workbench.harness.child.allocations import AllocationTracker, Violation, Wrong, address_of
from workbench.harness.child.candidate import Candidate
from workbench.harness.replies import Called, Handled, Inspected, LaunchTensors
from workbench.harness.requests import Age, Become, Call, Compile, Inspect, Request
from workbench.languages.faults import LaunchFault, not_the_kernels_fault
from workbench.languages.language import Purpose
from workbench.languages.launch import Buffers, Inspection, Launch, Simulated
from workbench.records import keeps_libraries


class InterpretedCandidate(Candidate):
    def __init__(self, request: Become, folder: Path) -> None:
        absent_cuda.install(request.gpu)
        self._ran: list[Simulated] = []
        super().__init__(AllocationTracker("cpu", holds_data=True), request.gpu, "simulate", folder)

    def execute(self, launch: Launch) -> None:
        if not self.is_dry:
            with not_the_kernels_fault():
                self._ran.append(launch.simulate(self.allocations.buffers(), self.schedule))

    def call(self, request: Call, values: list[Any]) -> tuple[Called, list[Any]]:
        self._ran = []
        reply, outputs = super().call(request, values)
        read = {address for each in self._ran for address in each.read} | self.guard.calls.read
        inputs = {position: held for position, held in enumerate(self.arguments) if isinstance(held, torch.Tensor)}
        seen = {
            "lines": sorted({line for each in self._ran for line in each.lines}),
            "undefined_lines": sorted({line for each in self._ran for line in each.undefined_lines}),
            "undefined_in": next((self._elsewhere(each) for each in self._ran if each.undefined_lines), ""),
            "coarse": sorted({place + self._elsewhere(each) for each in self._ran for place in each.coarse}),
            "warnings": sorted({*reply.warnings, *(warning for each in self._ran for warning in each.warnings)}),
            "unread": [position for position, held in inputs.items() if address_of(held) not in read],
        }
        return reply.model_copy(update=seen), outputs

    def _elsewhere(self, ran: Simulated) -> str:
        return f" (in {Path(ran.file).name})" if ran.file not in ("", self._file) else ""

    def age(self, request: Age, values: list[Any]) -> None:
        self.is_dry = True
        try:
            super().age(request, values)
        finally:
            self.is_dry = False
        for entry in self.allocations.entries.values():  # No launch ran, so a change shows even if it is the right one.
            self.allocations.audit(entry)


class InspectedCandidate(Candidate):
    """Compiles for the target at the timed shapes, on tensors that are only address space."""

    def __init__(self, request: Become, folder: Path) -> None:
        absent_cuda.install(request.gpu)
        self._gpu = request.gpu
        self._buffers: Buffers = {}
        purpose: Purpose = "compile ahead" if request.gpu_is_present else "inspect"
        purpose = "simulate" if request.front_end_only else purpose
        super().__init__(AllocationTracker("cpu", holds_data=False), request.gpu, purpose, folder)

    def execute(self, launch: Launch) -> None:
        self._buffers |= self.allocations.buffers()

    def handle(self, request: Request, values: list[Any]) -> Handled:
        match request:
            case Inspect():
                return self.inspect(request, values), []
            case Compile():
                self.invoke(self.place(values), request.config)
                tensors = [each for launch in self.launches for each in launch.tensors]
                sizes = [(name, each.untyped_storage().nbytes() // each.itemsize) for name, each in tensors]
                return LaunchTensors(tensors=sizes), []
        return super().handle(request, values)

    def inspect(self, request: Inspect, values: list[Any]) -> Inspected:
        config, check_bounds = request.config, request.check_bounds
        arguments = self.place(values)
        self.invoke(arguments, config)
        first = [(launch.name, launch.grid) for launch in self.launches]
        self._buffers = {}
        results = self.invoke(arguments, config)
        try:
            self._check_call(first, results, request.outputs)
            with not_the_kernels_fault():
                seen = [each.inspect(self._buffers, self._gpu, check_bounds=check_bounds) for each in self.launches]
            self._check_written(seen, results)
            fault = ""
        except (Violation, Wrong, LaunchFault) as error:
            if request.is_judged or not self.launches:
                raise
            seen, fault = [launch.describe(self._gpu) for launch in self.launches], str(error)
        parts = [InspectedLaunch(each.kernel, each.workload, self._other_file(each.file)) for each in seen]
        parts += [InspectedLaunch(None, work) for work in self.guard.calls.work]
        times_us = [cost_model.estimate(self._gpu, each.work).time_us for each in parts]
        distinct = {each.kernel.model_dump_json(): (each, part) for each, part in zip(seen, parts, strict=False)}
        works = [each.work for each in parts]
        whole = whole_call.estimate(self._gpu, works, request.needed)
        inspected = Inspected(
            kernels=[each.kernel for each, _ in distinct.values()],
            estimate_us=whole.time_us,
            range_us=whole.range_us,
            launches=len(works),
            moved_bytes=sum(each.dram_bytes for each in works),
            if_split=whole_call.estimate(
                self._gpu, [whole_call.split(self._gpu, each) for each in works], request.needed
            ),
            own_share=sum(times_us[: len(seen)]) / sum(times_us) if self.reaches(results) else 0.0,
            fault=fault,
            lines=sorted({line for each in seen for line in each.lines}),
            guessed=self.guard.calls.guessed or any(each.guessed for each in seen),
            fingerprint=self._fingerprint(seen),
        )
        if request.ir is None:
            return inspected
        explained = {
            "listings": [explaining.listing(each, part, request.ir) for each, part in distinct.values()],
            "findings": findings.diagnose(self._gpu, request.needed, parts) if parts and not fault else [],
            "hot_lines": explaining.lines(self._gpu, seen, parts, times_us),
        }
        return inspected.model_copy(update=explained)

    def _other_file(self, path: str) -> str:
        return "" if path == self._file else Path(path).name

    def _check_call(self, first: list[tuple], results: list[torch.Tensor], outputs: list[list] | None) -> None:
        if not first and not keeps_libraries(self.guard.allow):
            raise Violation("it launches no kernel")
        if first != [(launch.name, launch.grid) for launch in self.launches]:
            raise Violation("its second call launches other kernels than its first. Every call must do the whole work.")
        found = [[str(result.dtype), *result.shape] for result in results]
        if outputs is not None and found != outputs:
            raise Wrong(f"it returns {_describe(found)} where the reference returns {_describe(outputs)}")

    def _check_written(self, seen: list[Inspection], results: list[torch.Tensor]) -> None:
        written = sum(work.dram_bytes for work in self.guard.calls.work) + sum(each.most_bytes_written for each in seen)
        if written < (owed := self._bytes_owed(results)):
            raise Wrong(
                f"its kernels write at most {written:.0f} of the output's {owed} bytes; the rest is left unwritten"
            )

    def _fingerprint(self, seen: list[Inspection]) -> str:
        facts: list[object] = [self.guard.calls.work]
        for launch, each in zip(self.launches, seen, strict=True):
            facts += [
                each.rows("sass"),
                each.kernel.warps,
                each.kernel.shared_bytes,
                launch.grid,
                launch.plain_arguments,
            ]
            for _, tensor in launch.tensors:
                entry = self.allocations.find(tensor)
                table = entry.body.tolist() if entry and entry.role == "constant" else None
                facts += [tensor.shape, tensor.stride(), tensor.storage_offset(), table]
        return hashlib.sha256(repr(facts).encode()).hexdigest()

    def _bytes_owed(self, results: list[torch.Tensor]) -> int:
        """Returns how many output bytes the kernels must write. Outputs may be views of one another, or of an input."""
        sizes: Counter[int] = Counter()
        for result in results:
            sizes[address_of(result)] += result.nbytes
        entries = ((self.allocations.entries[address], size) for address, size in sizes.items())
        return sum(min(size, entry.body.numel()) for entry, size in entries if entry.role == "allocated")


def _describe(outputs: list[list]) -> str:
    return ", ".join(f"{dtype} of shape {tuple(shape)}" for dtype, *shape in outputs) or "nothing"
