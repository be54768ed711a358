"""Profiles a candidate's winning config with ncu. A failure only adds a warning, and the evaluation goes on."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from workbench.errors import UserError
from workbench.evaluation.under_tool import run_under
from workbench.hardware.gpus import Gpu
from workbench.harness.candidate_processes import CandidateProcesses
from workbench.harness.requests import Profile
from workbench.records import Counters, Finding, ShapeResult
from workbench.text import one_line, publishable


@dataclass(frozen=True)
class NcuProfile:
    counters: list[Counters]
    findings: list[Finding]
    csv: str


class Profiler:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._hopeless: str | None = None

    def profile(
        self, processes: CandidateProcesses, result: ShapeResult, inputs: list[Any], warnings: list[str]
    ) -> NcuProfile | None:
        try:
            return self._profile(processes, result, inputs)
        except UserError as error:
            warnings.append(f"No hardware counters: {one_line(publishable(str(error)), 400)}")
            return None

    def _profile(self, processes: CandidateProcesses, result: ShapeResult, inputs: list[Any]) -> NcuProfile:
        from workbench.profiling.ncu import analysis, tool  # pandas is slow to import, and estimates never need it.

        if self._hopeless:
            raise UserError(self._hopeless)
        if self._gpu.vendor != "nvidia":
            raise UserError("ncu profiles only NVIDIA's GPUs.")
        if (ncu := tool.find()) is None:
            raise UserError("ncu is not installed. It comes with the CUDA toolkit, or as conda-forge's nsight-compute.")
        with tempfile.TemporaryDirectory(prefix="workbench-") as folder:
            report = Path(folder) / "profile.ncu-rep"
            requests = [(Profile(config=result.config), inputs)]
            finished = run_under(
                tool.profile_command(ncu, self._gpu.arch, report), processes, requests, Path(folder), {}
            )
            if not (finished.succeeded and report.exists()):
                why = finished.hung or tool.explain_failure(finished.output)
                self._hopeless = why if "ERR_NVGPUCTRPERM" in finished.output else None
                raise UserError(why)
            csv = tool.export_csv(ncu, report)
        found = analysis.analyze_text(csv)
        counters = [Counters(kernel=each.name, shape=result.shape, values=each.counters) for each in found.kernels]
        return NcuProfile(counters, found.findings, csv)
