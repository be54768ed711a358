"""Captures steps with PyTorch's profiler, or marks their ranges for Nsight's tools, which run outside the process."""

import contextlib
import warnings
from collections.abc import Callable
from pathlib import Path

import torch

from workbench.errors import UserError
from workbench.profiling.recording import private
from workbench.profiling.recording.plan import Plan
from workbench.profiling.timeline.chrome import NOTES_KEY
from workbench.profiling.timeline.events import STEP_MARK, Notes


class TorchCapture:
    """Records with torch.profiler, and writes one trace for each cycle of its schedule."""

    def __init__(self, plan: Plan, notes: Callable[[], Notes]) -> None:
        self.files: list[Path] = []
        self.steps = plan.repeat * (plan.lead_in + plan.active)
        self._plan, self._notes, self._step, self._is_kept = plan, notes, 0, True
        self._profiler: torch.profiler.profile | None = None
        self._unfinished: int | None = None
        if not plan.wait:  # With wait steps the start is deferred, so the script can set up CUDA's environment.
            self._start()

    def is_recording(self) -> bool:
        return self._step % (self._plan.lead_in + self._plan.active) >= self._plan.lead_in

    def step(self) -> None:
        profiler = self._profiler or self._start()
        self._write_notes()
        self._step += 1
        with _quietly():
            profiler.step()

    def close(self, keep: bool = True) -> None:
        """Stops profiling. Work after the last step is not a step, but a program without steps is kept whole."""
        if self._profiler:
            whole_steps = self._step % (self._plan.lead_in + self._plan.active) - self._plan.lead_in
            self._is_kept = keep and (whole_steps > 0 or self._step == 0)
            self._unfinished = self._step
            self._write_notes()
            with _quietly():
                self._profiler.stop()
            self._profiler = None
        while self.files and not keep:
            self.files.pop().unlink()

    def _start(self) -> torch.profiler.profile:
        if private.is_profiling():
            raise UserError(
                "The program runs a profiler of its own, and two cannot run at once. Turn it off, or give its trace "
                "to `workbench analyze`."
            )
        plan, kinds = self._plan, torch.profiler.ProfilerActivity
        with _quietly():
            self._profiler = torch.profiler.profile(
                activities=[kinds.CPU, kinds.CUDA] if torch.cuda.is_available() else [kinds.CPU],
                schedule=torch.profiler.schedule(
                    wait=plan.wait, warmup=plan.warmup, active=plan.active, repeat=plan.repeat
                ),
                on_trace_ready=self._export,
                record_shapes=True,
                with_stack=True,
                profile_memory=True,
            )
            self._profiler.start()
        return self._profiler

    def _write_notes(self) -> None:
        ends_a_round = (self._step + 1) % (self._plan.lead_in + self._plan.active) == 0
        if self._profiler and private.is_profiling() and (ends_a_round or self._unfinished is not None):
            notes = self._notes().model_copy(update={"unfinished_step": self._unfinished})
            self._profiler.add_metadata_json(NOTES_KEY, notes.model_dump_json())

    def _export(self, profiler: torch.profiler.profile) -> None:
        if self._is_kept:
            self._plan.out.mkdir(parents=True, exist_ok=True)
            # The file name follows TensorBoard's pattern, WORKER.SPAN.pt.trace.json.
            self.files.append(self._plan.out / f"{self._plan.stem}.{len(self.files) + 1}.pt.trace.json")
            profiler.export_chrome_trace(str(self.files[-1]))


class NsightCapture:
    """Brackets the steps with cudaProfilerStart and cudaProfilerStop. ncu replays each kernel, so it gets one step."""

    def __init__(self, plan: Plan) -> None:
        self.files: list[Path] = []
        self.steps = plan.lead_in + (1 if plan.tool == "ncu" else plan.active * plan.repeat)
        self._plan, self._step = plan, 0
        self._capture, self._range = contextlib.ExitStack(), contextlib.ExitStack()
        self._begin_step()

    def is_recording(self) -> bool:
        return self._plan.tool == "nsys" and self._step >= self._plan.lead_in

    def step(self) -> None:
        self._range.close()
        self._step += 1
        self._begin_step()

    def close(self, keep: bool = True) -> None:
        self._range.close()
        self._capture.close()

    def _begin_step(self) -> None:
        if self._step == self._plan.lead_in:
            torch.cuda.synchronize()
            torch.cuda.profiler.start()
            self._capture.callback(torch.cuda.profiler.stop)
            self._capture.callback(torch.cuda.synchronize)
            if self._plan.tool == "nsys":
                self._capture.enter_context(torch.autograd.profiler.emit_nvtx(record_shapes=True))
        if self.is_recording() and self._step < self.steps:
            # A step ends inside the optimizer's own NVTX range, so range_push and range_pop would not nest.
            self._range.callback(torch.cuda.nvtx.range_end, torch.cuda.nvtx.range_start(f"{STEP_MARK}{self._step}"))


def _quietly() -> contextlib.AbstractContextManager:
    """Silences the profiler's warnings about the schedule and its cycles, both of which were chosen on purpose."""
    return warnings.catch_warnings(action="ignore", category=UserWarning)
