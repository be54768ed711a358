"""Compares the cost model with the times in ../shared/timings, by class and GPU, and draws docs/estimates.svg.

    python benchmarks/estimates.py [KERNELBENCH STARTS]

KERNELBENCH is the folder of that project's levels, at the commit that the timings name. TorchInductor's starts for its
tasks are kept in the folder STARTS, since writing them takes most of the time.
"""

import itertools
import sys
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pandas as pd
import recordings
from recordings import Recording

from workbench.costmodel.whole_call import STOPWATCH_US
from workbench.evaluation.inductor_start import Inductor
from workbench.evaluation.inspection_cache import InspectionCache
from workbench.evaluation.machine import Machine
from workbench.hardware import gpus, roofline
from workbench.hardware.detect import choose_target
from workbench.harness.fork_server import ForkServer
from workbench.harness.gpu_lock import GpuLock
from workbench.judge.cases import Cases, Outlines
from workbench.pages import chart
from workbench.problems.load import load_file
from workbench.problems.overrides import Overrides

CHART = Path(__file__).resolve().parents[1] / "docs" / "estimates.svg"
TIMEOUT_S = 1800
CLASSES = dict.fromkeys(["flash_attention", "paged_attention"], "attention") | {"gluon_matmul": "Gluon matmul"}
CLASSES |= dict.fromkeys(["sums", "dedispersion", "plain_matmul"], "CUDA")


def class_of(each: Recording, source: str) -> str:
    if not each.level:
        return CLASSES.get(each.operator, "rows and gathers")
    library = "convolution" if "convolution(" in source else "product" if "mm(" in source else None
    return f"task with a {library}" if library else "task without a library"


def compare(every: list[Recording], server: ForkServer, tasks: Path, starts: Path) -> Iterator[dict]:
    def setting(each: Recording) -> tuple:
        return each.operator, each.level, each.gpu, each.dtype or ""

    with closing(Inductor()) as inductor:
        for (operator, level, gpu, dtype), group in itertools.groupby(sorted(every, key=setting), setting):
            machine, name = Machine(server, choose_target(gpu), GpuLock(None)), Path(f"level{level}", f"{operator}.py")
            kernel = starts / name if level else recordings.KERNELS / name.name
            problem = Overrides(dtype=dtype or None).apply(load_file(tasks / name if level else kernel))
            if not kernel.exists():
                kernel.parent.mkdir(parents=True, exist_ok=True)
                kernel.write_text(inductor.write(machine, problem, Cases(problem, 0), TIMEOUT_S)[0] or "")
            source = kernel.read_text()
            if "convolution(" in source:  # The recordings have PyTorch's default, which gives cuDNN TF32.
                problem = replace(problem, tf32=True)
            with machine.processes(problem, source, TIMEOUT_S, None) as processes:
                inspections = InspectionCache(processes, outlines := Outlines(problem))
                for each in group if source else []:
                    found = inspections.inspect(shape := each.shape or problem.shapes[0], each.config)
                    found_us, (low, high) = (
                        (found.if_split.time_us, found.if_split.range_us)
                        if level
                        else (found.estimate_us, found.range_us)
                    )
                    time_us = each.time_us + STOPWATCH_US * each.in_graph
                    yield {
                        "class": class_of(each, source),
                        "gpu": "H100" if gpu == "h100" else gpus.named(gpu).name.partition("-")[0],
                        "operator": operator,
                        "aside": each.is_set_aside,
                        "time_us": time_us,
                        "estimate_us": found_us,
                        "error": abs(found_us / time_us - 1),
                        "inside": low <= time_us <= high,
                        "under": roofline.place(machine.target.gpu, outlines.outline(shape).work, found_us).share > 1,
                    }


def figures(rows: pd.DataFrame) -> str:
    if rows.empty:
        return "| | |"
    return f"{len(rows)} | {rows.error.median():.0%} | {rows.error.max():.0%} | {rows.inside.mean():.0%}"


def draw(rows: pd.DataFrame) -> None:
    ends = [chart.Point(time_us, time_us) for time_us in (rows.time_us.min(), rows.time_us.max())]
    series = [chart.Series("", ends, "grey", "dashed", None)]
    kinds = rows["class"].replace("task with.* (library|product)", "other tasks", regex=True)
    for number, (name, group) in enumerate(rows.groupby(kinds)):
        points = [chart.Point(each.time_us, each.estimate_us) for each in group.itertuples()]
        series.append(chart.Series(str(name), points, f"c{number}", marker="ring"))
    axes = chart.Axis("recorded time (us)", log=True), chart.Axis("estimate (us)", log=True)
    CHART.write_text(chart.svg("Estimates against recorded times", *axes, series, inline=False) + "\n")


def main(folders: list[Path]) -> int:
    if not recordings.TIMINGS.is_dir() or len(folders) not in (0, 2):
        print(f"{__doc__}\nIt needs ../shared/timings.", file=sys.stderr)
        return 2
    every = recordings.kernels() + (recordings.tasks() if folders else [])
    with closing(ForkServer()) as server:
        rows = pd.DataFrame(compare(every, server, *(folders or [Path(), Path()])))
    print("| class | GPU | times | median error | worst | in range | set aside | median error | worst | in range |")
    for (name, gpu), group in rows.groupby(["class", "gpu"]):
        print(f"| {name} | {gpu} | {figures(group)} | {figures(group[group.aside])} |")
    h100, is_task = rows[rows.gpu == "H100"], rows["class"].str.startswith("task")
    totals = {
        "Triton and Gluon": ~is_task & (rows["class"] != "CUDA"),
        "tasks with a library": rows["class"].str.contains("with a "),
    }
    for name, group in {**{name: h100.loc[chosen] for name, chosen in totals.items()}, "all": h100}.items():
        print(f"| **{name}** | H100 | {figures(group)} | {figures(group[group.aside])} |")
    print(
        f"| **all** | all | {figures(rows)} | {figures(rows[rows.aside])} |\n\nUnder the roofline: {rows.under.sum()}"
    )
    if folders:
        draw(rows)
    return int(rows.under.any())


if __name__ == "__main__":
    sys.exit(main([Path(each) for each in sys.argv[1:]]))
