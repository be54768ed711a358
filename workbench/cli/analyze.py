"""The `analyze` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from workbench.cli import options
from workbench.errors import UserError
from workbench.profiling.kernel_names import short_name

if TYPE_CHECKING:
    from workbench.cli.screen import Screen
    from workbench.profiling.ncu.analysis import Kernel, NcuAnalysis

KERNELS_SHOWN = 15


def analyze(
    file: Annotated[
        Path,
        typer.Argument(
            help="A PyTorch trace or a folder of them; an .nsys-rep, its .sqlite or the CSV of `nsys stats`; an "
            ".ncu-rep, or the CSV or the text that ncu printed."
        ),
    ],
    against: options.Against = None,
    html: options.Html = None,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Draw ncu's roofline: .png, .svg or .pdf.")] = None,
    as_json: options.Json = False,
) -> None:
    """Read a profile, and rank its bottlenecks."""
    from workbench.cli import bottlenecks
    from workbench.cli.screen import Screen
    from workbench.profiling.timeline import reading

    screen = Screen(as_json)
    if file.is_dir() or reading.form_of(file):
        if plot:
            raise UserError(f"--plot draws the roofline from ncu's counters, which {file} lacks. Use --html FILE.")
        result = bottlenecks.report(screen, reading.files_of(file), against, html)
    else:
        result = _kernels(screen, file, plot, wants_timeline=bool(against or html))
    if as_json:
        screen.print_json(result)


def _kernels(screen: "Screen", file: Path, plot: Path | None, wants_timeline: bool) -> dict[str, Any]:
    from workbench.profiling.ncu import analysis

    result = analysis.analyze(file)
    if wants_timeline:
        raise UserError(f"--against and --html need a PyTorch or nsys profile, and {file} is ncu's. Use --plot FILE.")
    if plot:
        from workbench.profiling.ncu import plot as roofline_plot

        roofline_plot.draw(result, plot)
    if not screen.as_json:
        show_kernels(screen, result)
    if plot:
        screen.say(f"Wrote {plot}.")
    return result.model_dump(mode="json")


def show_kernels(screen: "Screen", result: "NcuAnalysis") -> None:
    calls = sum(kernel.calls for kernel in result.kernels)
    gpus = f" on {', '.join(result.gpus)}" if result.gpus else ""
    screen.say(
        f"Nsight Compute profile{gpus}. Launches: {calls}; kernels: {len(result.kernels)}. A ? is unknown.", "bold"
    )
    shown = result.kernels[:KERNELS_SHOWN]
    screen.table(
        (["kernel", "calls", "time", "SM", "DRAM", "occupancy (of)", "limited by"], list(map(_load_row, shown)))
    )
    if len(result.kernels) > len(shown):
        screen.say(f"{len(result.kernels) - len(shown)} shorter kernels are left out; --json has them all.\n")
    if placed := [k for k in shown if k.roofline.tflops is not None or k.roofline.bandwidth_gbps is not None]:
        screen.say("Roofline: achieved / the report's peak (the data sheet's)")
        screen.table((["kernel", "ceiling", "FLOP/byte", "TFLOP/s", "GB/s"], list(map(_roofline_row, placed))))
    screen.say("Findings, by the share of the time at stake:" if result.findings else "These metrics show no finding.")
    for finding in result.findings:
        screen.say(f"{finding.share:5.0%} {finding.id}: {finding.message}")
        screen.say(f"      {finding.advice}", "dim")
    for warning in result.warnings:
        screen.say(f"warning: {warning}", "yellow")


def _load_row(kernel: "Kernel") -> list[str]:
    from workbench.profiling.ncu import analysis
    from workbench.text import format_time

    sm, dram, achieved = (
        f"{kernel.counters[name]:.0f}%" if name in kernel.counters else "?"
        for name in (analysis.SM_BUSY, analysis.DRAM_BUSY, analysis.ACHIEVED_OCCUPANCY)
    )
    fits = kernel.occupancy
    return [
        short_name(kernel.name),
        str(kernel.calls),
        "?" if kernel.duration_ns is None else format_time(kernel.duration_ns / 1000),
        sm,
        dram,
        f"{achieved} ({fits.fraction:.0%})" if fits else achieved,
        "?" if fits is None else fits.limit if fits.fraction < 1 else "",
    ]


def _roofline_row(kernel: "Kernel") -> list[str]:
    point = kernel.roofline
    return [
        short_name(kernel.name),
        point.ceiling or "?",
        _figure(point.flops_per_byte),
        _against(point.tflops, point.peak_tflops, point.sheet_tflops),
        _against(point.bandwidth_gbps, point.peak_bandwidth_gbps, point.sheet_bandwidth_gbps),
    ]


def _figure(value: float | None) -> str:
    return "?" if value is None else f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def _against(achieved: float | None, peak: float | None, sheet: float | None) -> str:
    return f"{_figure(achieved)} / {_figure(peak)}" + (f" ({_figure(sheet)})" if sheet else "")
