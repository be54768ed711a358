"""Puts the text of the candidate's lines beside what the compiler and the cost model say about them."""

import linecache

from workbench.costmodel import cost_model, hot_lines
from workbench.costmodel.kernel_findings import InspectedLaunch
from workbench.costmodel.listing import Listing
from workbench.hardware.gpus import Gpu
from workbench.languages.launch import Inspection
from workbench.records import HotLine, Ir
from workbench.text import one_line


def listing(seen: Inspection, launch: InspectedLaunch, stage: Ir) -> Listing:
    kernel, rows = seen.kernel, seen.rows(stage)
    loops = launch.work.sections and launch.hottest.trips.max() > 1
    return Listing(
        kernel=kernel.name,
        title=f"{kernel.name}: {kernel.registers} registers, {kernel.shared_bytes} bytes shared",
        rows=rows,
        file=launch.file,
        code={line: _code(seen, line) for line in {line for _, line in rows} - {0}},
        hot=sorted({each.line for each in launch.hottest.by_line} - {0}) if loops else [],
    )


def lines(gpu: Gpu, seen: list[Inspection], launches: list[InspectedLaunch], times_us: list[float]) -> list[HotLine]:
    """Returns the costliest lines of a call. The launches' own overhead, and PyTorch's calls, belong to no line."""
    found = [
        each.model_copy(update={"file": launch.file, "code": _code(inspection, each.line)})
        for inspection, launch, time_us in zip(seen, launches, times_us, strict=False)
        for each in hot_lines.of_a_launch(gpu, launch.work, (time_us - cost_model.LAUNCH_US) / sum(times_us))
    ]
    return hot_lines.merged([(found, 1.0)])


def _code(seen: Inspection, line: int) -> str:
    return one_line(linecache.getline(seen.file, line))
