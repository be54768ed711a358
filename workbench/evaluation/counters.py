"""Profiles a candidate's winning config with ncu. A failure only adds a warning, and the evaluation goes on."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from workbench import scratch
from workbench.costmodel import hot_lines
from workbench.costmodel.listing import Listing
from workbench.errors import UserError
from workbench.evaluation.under_tool import run_under
from workbench.hardware.gpus import Gpu
from workbench.harness.candidate_processes import CandidateProcesses
from workbench.harness.requests import Profile
from workbench.records import Config, Counters, Finding, HotLine, Shape
from workbench.text import one_line, publishable

if TYPE_CHECKING:
    from workbench.profiling.ncu.source_counters import SampledLaunch


@dataclass(frozen=True)
class NcuProfile:
    counters: list[Counters]
    findings: list[Finding]
    lines: list[HotLine]
    csv: str


@dataclass(frozen=True)
class ProfiledCall:
    shape: Shape
    config: Config
    inputs: list[Any]
    listings: list[Listing]
    """The machine code of its kernels, which gives the source line of each sampled address."""


class Profiler:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._hopeless: str | None = None

    def profile(self, processes: CandidateProcesses, call: ProfiledCall, warnings: list[str]) -> NcuProfile | None:
        try:
            return self._profile(processes, call)
        except UserError as error:
            warnings.append(f"No hardware counters: {one_line(publishable(str(error)), 400)}")
            return None

    def _profile(self, processes: CandidateProcesses, call: ProfiledCall) -> NcuProfile:
        from workbench.profiling.ncu import analysis, source_counters, tool  # Estimates never need pandas.

        if self._hopeless:
            raise UserError(self._hopeless)
        if self._gpu.vendor != "nvidia":
            raise UserError("ncu profiles only NVIDIA's GPUs.")
        if (ncu := tool.find()) is None:
            raise UserError("ncu is not installed. It comes with the CUDA toolkit, or as conda-forge's nsight-compute.")
        with scratch.Folder() as folder:
            report = folder / "profile.ncu-rep"
            requests = [(Profile(config=call.config), call.inputs)]
            finished = run_under(
                tool.profile_command(ncu, self._gpu.arch, report, source_counters.METRICS),
                processes,
                requests,
                folder,
                {},
            )
            if not (finished.succeeded and report.exists()):
                why = finished.hung or tool.explain_failure(finished.output)
                self._hopeless = why if "ERR_NVGPUCTRPERM" in finished.output else None
                raise UserError(why)
            csv, by_address = tool.export_csv(ncu, report), tool.export_instances(ncu, report)
        found = analysis.analyze_text(csv)
        counters = [Counters(kernel=each.name, shape=call.shape, values=each.counters) for each in found.kernels]
        lines = [line for launch in source_counters.read(by_address) for line in _lines(launch, call.listings)]
        return NcuProfile(counters, found.findings, hot_lines.merged([(lines, 1.0)]), csv)


def _lines(launch: "SampledLaunch", listings: list[Listing]) -> list[HotLine]:
    """Returns a launch's lines. One of PyTorch's own kernels has no listing, and so no lines."""
    alike = [each for each in listings if each.kernel.partition("<")[0].rpartition("::")[2] == launch.name]
    listing = min(alike, key=lambda each: abs(len(each.offsets) - launch.instructions), default=None)
    if listing is None:
        return []
    return [
        HotLine(line=line, share=share, why=why, code=listing.code[line], file=listing.file, source="counters")
        for line, share, why in launch.by_line(listing.offsets)
    ]
