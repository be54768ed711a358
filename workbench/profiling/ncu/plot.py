"""Plots a profile's kernels on the roofline, above a bar chart of each kernel's utilization of the GPU's units."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from workbench.errors import UserError
from workbench.profiling.kernel_names import short_name
from workbench.profiling.ncu import analysis
from workbench.profiling.ncu.analysis import Kernel, NcuAnalysis
from workbench.profiling.ncu.roofline import RooflinePoint

KERNELS_DRAWN = 10
FORMATS = (".png", ".svg", ".pdf")
_MARKER = {"boxstyle": "circle", "facecolor": "white"}
_UNITS = {
    "SM": analysis.SM_BUSY,
    "tensor pipe": analysis.TENSOR_BUSY,
    "L1/TEX": analysis.L1_BUSY,
    "L2": analysis.L2_BUSY,
    "DRAM": analysis.DRAM_BUSY,
}


def draw(result: NcuAnalysis, path: Path) -> None:
    if path.suffix.lower() not in FORMATS:
        raise UserError(f"Cannot draw {path}: its format is unknown. End the name in one of {', '.join(FORMATS)}.")
    kernels = dict(enumerate(result.kernels[:KERNELS_DRAWN], 1))
    points = {number: kernel.roofline for number, kernel in kernels.items() if kernel.roofline.flops_per_byte}
    loaded = any(counter in kernel.counters for kernel in kernels.values() for counter in _UNITS.values())
    if not points and not loaded:
        raise UserError("The profile has no FLOP counts or throughputs to draw. Profile with `ncu --set full`.")
    heights = [5.0 if points else 0.8, 1.2 + 0.5 * len(kernels)]
    figure = Figure(figsize=(10, sum(heights)), layout="constrained")
    grid = figure.add_gridspec(2, 1, height_ratios=heights)
    above, below = (figure.add_subfigure(part).subplots() for part in (grid[0], grid[1]))
    above.set_title(f"DRAM roofline{': ' if result.gpus else ''}{', '.join(result.gpus)}", parse_math=False)
    if points:
        _roofline(above, points)
    else:
        above.set_axis_off()
        why = "No kernel has FLOPs and DRAM traffic here. The report or raw page of `ncu --set roofline` has both."
        above.text(0.5, 0.5, why, ha="center", va="center", color="dimgray")
    _load(below, kernels)
    figure.savefig(path, dpi=130)


def _roofs(points: list[RooflinePoint]) -> dict[str, tuple[float, float, str]]:
    """Returns each roof's TFLOP/s, GB/s and line style by label. Clocks vary, so the longest kernel's are used."""
    roofs: dict[tuple, tuple[str, tuple[float, float, str]]] = {}
    for point in points:
        for source, tflops, gbps, style in (
            ("this report", point.peak_tflops, point.peak_bandwidth_gbps, "-"),
            ("data sheet", point.sheet_tflops, point.sheet_bandwidth_gbps, "--"),
        ):
            if tflops and gbps:
                label = f"{point.ceiling}, {source}: {tflops:.4g} TFLOP/s, {gbps:.0f} GB/s"
                roofs.setdefault((point.ceiling, source), (label, (tflops, gbps, style)))
    return dict(roofs.values())


def _roofline(axes: Axes, points: dict[int, RooflinePoint]) -> None:
    roofs = _roofs(list(points.values()))
    placed = {number: (point.flops_per_byte or 0, point.tflops or 0) for number, point in points.items()}
    ridges = [1000 * tflops / gbps for tflops, gbps, _ in roofs.values()]
    marks = [*ridges, *(intensity for intensity, _ in placed.values())]
    intensities = np.array(sorted([min(marks) / 4, *ridges, max(marks) * 4]))
    for label, (tflops, gbps, style) in roofs.items():
        axes.plot(intensities, np.minimum(tflops, intensities * gbps / 1000), style, label=label)
    for number, place in reversed(placed.items()):  # The longest kernel ends up on top.
        axes.update_datalim([place])
        axes.annotate(str(number), place, ha="center", va="center", fontsize=8, bbox=_MARKER)
    axes.set(xscale="log", yscale="log", xlabel="FLOPs per byte of DRAM traffic", ylabel="TFLOP/s")
    axes.autoscale_view()
    axes.grid(which="both", alpha=0.2)
    if roofs:
        axes.legend(loc="lower right")


def _load(axes: Axes, kernels: dict[int, Kernel]) -> None:
    for place, (unit, counter) in enumerate(_UNITS.items()):
        known = {number: kernel.counters[counter] for number, kernel in kernels.items() if counter in kernel.counters}
        if known:
            rows = [number + 0.16 * (place - 2) for number in known]
            axes.barh(rows, list(known.values()), height=0.16, label=unit, color=f"C{place}")
    names = [f"{number}. {short_name(kernel.name)}" for number, kernel in kernels.items()]
    axes.set_yticks(list(kernels), names, fontsize=8, parse_math=False)
    axes.set(xlim=(0, 100), ylim=(len(kernels) + 0.5, 0.5), xlabel="% of peak, longest kernel first")
    axes.grid(axis="x", alpha=0.2)
    if axes.containers:
        axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=len(_UNITS), frameon=False, fontsize=8)
