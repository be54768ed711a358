"""Formats an analysis as sentences and tables, for both the terminal and the HTML page."""

from workbench.profiling.kernel_names import short_name
from workbench.profiling.timeline.analysis import TimelineAnalysis, Total
from workbench.profiling.timeline.bottleneck import Bottleneck, counted, duration
from workbench.records import Table

ROWS_SHOWN = 8
NO_FINDING = "No bottleneck passes its threshold."
RANKING = "Bottlenecks, by the share of the time that they cost. Shares may overlap, and a ? is unknown."


def headline(analysis: TimelineAnalysis) -> str:
    source = "PyTorch trace" if analysis.kind == "torch" else "Nsight Systems profile"
    where = ", ".join(analysis.gpus) or ("the CPU" if analysis.parts and analysis.gpu_busy_fraction is None else "")
    facts = [f"{source} on {where}" if where else source]
    if analysis.step_ns is not None:
        facts.append(f"{counted(analysis.steps, 'step')}, median {duration(analysis.step_ns)}")
    if analysis.gpu_busy_fraction is not None:
        facts.append(f"GPU {analysis.gpu_busy_fraction:.1%} busy")
    if (peak := max((part.peak_memory_bytes or 0 for part in analysis.parts), default=0)) >= 2**20:
        facts.append(f"tensors' peak {peak / 2**20:,.1f} MiB")
    return "; ".join(facts) + "."


def tables(analysis: TimelineAnalysis) -> list[Table]:
    found = [_totals("kernel", "time", analysis.kernels)]
    found.append(_totals("operator", "GPU time" if analysis.kernels else "CPU time", analysis.operators))
    if len({part.label for part in analysis.parts}) > 1:
        rows = [
            [
                part.label,
                part.file,
                duration(part.wall_ns),
                "" if part.busy_fraction is None else f"{part.busy_fraction:.0%}",
                f"{part.communication_ns / part.wall_ns:.0%}",
            ]
            for part in sorted(analysis.parts, key=lambda part: (part.rank or 0, part.device or 0))
        ]
        found.append((["part", "file", "time", "busy", "in NCCL"], rows))
    return [table for table in found if table[1]]


def share(finding: Bottleneck) -> str:
    return "?" if finding.cost_ns is None else f"{finding.share:.0%}"


def gain(finding: Bottleneck) -> str:
    return "unknown" if finding.max_speedup is None else f"at most {finding.max_speedup:.2f}x"


def _totals(what: str, time: str, totals: list[Total]) -> Table:
    whole_ns = sum(each.duration_ns for each in totals) or 1
    rows = [
        [short_name(each.name), f"{each.calls:,}", duration(each.duration_ns), f"{each.duration_ns / whole_ns:.0%}"]
        for each in totals[:ROWS_SHOWN]
    ]
    return [
        what + (f" ({len(rows)} of {len(totals)})" if len(totals) > len(rows) else ""),
        "calls",
        time,
        "share",
    ], rows
