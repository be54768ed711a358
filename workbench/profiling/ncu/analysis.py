"""Analyzes a whole ncu report. It lists kernels longest first, and ranks findings by their share of the time."""

from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import Literal

import pandas as pd

from workbench.costmodel.findings import WORTH_SAYING
from workbench.errors import UserError
from workbench.hardware.occupancy import Occupancy
from workbench.profiling.kernel_names import short_name
from workbench.profiling.ncu import findings, metrics, reading, roofline
from workbench.profiling.ncu.launch import ProfiledLaunch, launches
from workbench.records import Finding, Record

SM_BUSY, DRAM_BUSY, TENSOR_BUSY = "SM throughput (% of peak)", "DRAM throughput (% of peak)", "tensor pipe active (%)"
L1_BUSY, L2_BUSY = "L1/TEX throughput (% of peak)", "L2 throughput (% of peak)"
ACHIEVED_OCCUPANCY = "achieved occupancy (%)"


class Kernel(Record):
    """All launches of one kernel name. The counters, occupancy and roofline come from the longest launch."""

    name: str
    calls: int
    duration_ns: int | None
    """Total duration of all calls, or None if the duration of any call is unknown."""
    counters: dict[str, float]
    occupancy: Occupancy | None
    roofline: roofline.RooflinePoint
    findings: list[Finding]
    """The kernel's findings, whose shares are fractions of this kernel's own time."""


class NcuAnalysis(Record):
    kind: Literal["ncu"] = "ncu"
    gpus: list[str]
    kernels: list[Kernel]
    findings: list[Finding]
    warnings: list[str]


def analyze(path: Path) -> NcuAnalysis:
    return _analyze(reading.read(path))


def analyze_text(csv: str) -> NcuAnalysis:
    try:
        return _analyze(reading.read_text(csv))
    except UserError as error:
        raise UserError(f"Cannot read ncu's output: {error}") from None


def _analyze(frame: pd.DataFrame) -> NcuAnalysis:
    every = launches(frame)
    durations = [launch.time_ns for launch in every if launch.time_ns]
    usual_ns = fmean(durations or [1.0])
    by_name: dict[str, list[tuple[ProfiledLaunch, float]]] = defaultdict(list)
    for launch in every:
        by_name[launch.kernel].append((launch, max(launch.calls, 1) * (launch.time_ns or usual_ns)))
    weighted = [(_kernel(name, calls), sum(ns for _, ns in calls)) for name, calls in by_name.items()]
    weighted.sort(key=lambda pair: (pair[0].duration_ns is None, -pair[1]))
    return NcuAnalysis(
        gpus=sorted({launch.gpu for launch in every} - {""}),
        kernels=[kernel for kernel, _ in weighted],
        findings=_rank([(kernel.findings, ns) for kernel, ns in weighted], others="other kernel"),
        warnings=_warnings(every),
    )


def _kernel(name: str, calls: list[tuple[ProfiledLaunch, float]]) -> Kernel:
    longest = max(calls, key=lambda pair: pair[1])[0]
    timed = all(metrics.DURATION in launch.values for launch, _ in calls)
    point = roofline.place(longest)
    ranked = _rank([(findings.diagnose(launch), ns) for launch, ns in calls])
    return Kernel(
        name=name,
        calls=sum(launch.calls for launch, _ in calls),
        duration_ns=round(sum(launch.calls * launch.values[metrics.DURATION] for launch, _ in calls))
        if timed
        else None,
        counters=_counters(longest, point),
        occupancy=longest.occupancy(),
        roofline=point,
        findings=[f.model_copy(update={"message": f"{short_name(name)} {f.message}"}) for f in ranked],
    )


def _rank(parts: list[tuple[list[Finding], float]], others: str = "") -> list[Finding]:
    """Merges findings by id. Each keeps the message of its costliest part, and gets its share of the total time."""
    total_ns = sum(ns for _, ns in parts)
    by_id: dict[str, list[tuple[float, Finding]]] = defaultdict(list)
    for found, ns in parts:
        for finding in found:
            by_id[finding.id].append((finding.share * ns / total_ns, finding))
    ranked = []
    for each in by_id.values():
        worst = max(each, key=lambda pair: pair[0])[1]
        also = f" Also in {len(each) - 1} {others}{'s' * (len(each) > 2)}." if others and len(each) > 1 else ""
        share = round(sum(share for share, _ in each), 4)
        ranked.append(worst.model_copy(update={"share": share, "message": worst.message + also, "source": "counters"}))
    return sorted((finding for finding in ranked if finding.share >= WORTH_SAYING), key=lambda finding: -finding.share)


def _counters(launch: ProfiledLaunch, point: roofline.RooflinePoint) -> dict[str, float]:
    def scaled(value: float | None, factor: float) -> float | None:
        return None if value is None else value * factor

    counters = {
        "duration under ncu (us)": scaled(launch.get(metrics.DURATION), 1e-3),
        SM_BUSY: launch.get(metrics.SM_BUSY),
        TENSOR_BUSY: scaled(launch.tensor_busy, 100),
        DRAM_BUSY: launch.get(metrics.DRAM_BUSY),
        L2_BUSY: launch.get(metrics.L2_BUSY),
        L1_BUSY: launch.get(metrics.L1_BUSY),
        "DRAM bandwidth (GB/s)": point.bandwidth_gbps,
        f"{point.ceiling} arithmetic (TFLOP/s)": point.tflops,
        "L2 hit rate (%)": launch.get(metrics.L2_HITS),
        "bytes used per 32-byte sector": scaled(findings.sector_use(launch), findings.SECTOR_BYTES),
        "shared-memory replays (%)": scaled(findings.conflict_share(launch), 100),
        ACHIEVED_OCCUPANCY: launch.get(metrics.ACHIEVED_OCCUPANCY),
        "waves of blocks": launch.get(metrics.WAVES),
    }
    if stall := findings.top_stall(launch):
        counters[f"top stall, {stall[0]} (% of warp cycles)"] = 100 * stall[1]
    return {name: round(value, 3) for name, value in counters.items() if value is not None}


def _warnings(every: list[ProfiledLaunch]) -> list[str]:
    warnings = []
    if untimed := sum(metrics.DURATION not in launch.values for launch in every):
        warnings.append(
            f"{untimed} of {len(every)} launches have no duration, so shares go by their cycles or else by the "
            f"average launch. Collect {metrics.DURATION}."
        )
    if not any(metrics.SM_BUSY in launch.values for launch in every):
        warnings.append("The report lacks the SM's throughput, so shares are upper limits. Profile with `--set full`.")
    if len(every) > 1 and len(every[-1].values) < 0.75 * min(len(launch.values) for launch in every[:-1]):
        warnings.append("The last launch has fewer metrics than the others: the file may be truncated.")
    return warnings
