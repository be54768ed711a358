"""Shares a launch's estimated time among its source lines.

Each kind of work gets a share in proportion to the time that the cost model saves without it. That share goes to the
lines in proportion to how much of the work they do. Work that hides behind other work therefore gets little.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np

from workbench.costmodel import cost_model
from workbench.costmodel.cost_model import LineWork, Section, Workload
from workbench.hardware.gpus import Gpu
from workbench.records import HotLine

MOST_LINES = 12
LEAST_SHARE = 0.005
_CAUSES = {
    "matrix": "tensor-core products",
    "product": "tensor-core products",
    "fma": "floating-point arithmetic",
    "double": "float64 arithmetic",
    "special": "special functions and conversions",
    "mask": "comparisons and selects",
    "address": "index arithmetic",
    "alu": "maxima, conversions and moves",
    "shared": "shared memory and shuffles",
    "barrier": "barriers",
    "spill": "spills",
    "global": "issuing accesses",
    "async_load": "issuing copies",
    "load": "waiting for its loads",
    "store": "its stores",
    "waste": "unused parts of sectors",
    "other": "control",
}
Cost = tuple[LineWork, str, float]
"""A line's work, the name of its cause, and its part of the time."""


def is_unpacking(work: Workload, each: LineWork) -> bool:
    return each.kind in ("address", "alu", "special") and each.line in work.features.get("unpacking", ())


def evened(work: Workload) -> Workload:
    """Returns the workload with every program as long as the average one, which is much quicker to estimate."""
    return replace(work, sections=[replace(each, trips=np.full(1, each.trips.mean())) for each in work.sections])


def saved_us(gpu: Gpu, work: Workload, is_chosen: Callable[[Section, LineWork], bool]) -> float:
    """Returns the time that is saved without some work.

    Instructions compete for the issue slots and shared memory, and removing one kind may only expose the next. So each
    kind is also given its part, by count, of what removing them all would save.
    """

    def without(is_removed: Callable[[Section, LineWork], bool]) -> float:
        sections = [section.without(functools.partial(is_removed, section)) for section in work.sections]
        return cost_model.estimate(gpu, replace(work, sections=sections)).time_us

    def count(is_counted: Callable[[Section, LineWork], bool]) -> float:
        return sum(
            each.instructions * float(section.trips.mean())
            for section in work.sections
            for each in section.by_line
            if _competes(section, each) and is_counted(section, each)
        )

    now_us, ours = cost_model.estimate(gpu, work).time_us, count(is_chosen)
    part_us = (now_us - without(_competes)) * ours / count(_competes) if ours else 0.0
    return max(now_us - without(is_chosen), part_us, 0.0)


def _competes(section: Section, work: LineWork) -> bool:
    return work.kind not in ("matrix", "product", "load", "store", "waste", "spill", "barrier")


def of_a_launch(gpu: Gpu, work: Workload, share: float) -> list[HotLine]:
    """Returns a launch's lines, whose shares add up to `share` at most."""
    costs = list(_costs(gpu, evened(work)))
    total = sum(cost for _, _, cost in costs)
    causes: dict[int, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    opcodes: dict[tuple[int, str], dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for each, cause, cost in costs:
        if each.line and cost:
            causes[each.line][cause] += share * cost / total
        if each.name:
            opcodes[each.line, cause][each.name] += each.instructions

    def why(line: int) -> str:
        ranked = sorted(causes[line].items(), key=lambda pair: -pair[1])
        named = [
            (cause, Counter(opcodes[line, cause]).most_common(2))
            for cause, cost in ranked[:2]
            if cost > ranked[0][1] / 4
        ]
        return "; ".join(cause + f" ({', '.join(name for name, _ in most)})" * bool(most) for cause, most in named)

    return [HotLine(line=line, share=sum(causes[line].values()), why=why(line)) for line in causes]


def merged(weighted: Iterable[tuple[list[HotLine], float]]) -> list[HotLine]:
    """Adds up the weighted shares of each line, and returns the costliest lines. Each keeps its main cause."""
    parts: dict[tuple[str, int], list[tuple[float, HotLine]]] = defaultdict(list)
    for lines, weight in weighted:
        for each in lines:
            parts[each.file, each.line].append((each.share * weight, each))
    summed = [
        max(found, key=lambda pair: pair[0])[1].model_copy(update={"share": round(sum(pair[0] for pair in found), 4)})
        for found in parts.values()
    ]
    return sorted((each for each in summed if each.share >= LEAST_SHARE), key=lambda each: -each.share)[:MOST_LINES]


def _costs(gpu: Gpu, work: Workload) -> Iterator[Cost]:
    def shared_out(time_us: float, weights: list[Cost]) -> Iterator[Cost]:
        total = sum(weight for _, _, weight in weights)
        return ((each, cause, time_us * weight / total) for each, cause, weight in weights if total)

    def is_among(section: Section, members: set[LineWork], its: Section, each: LineWork) -> bool:
        return its is section and each in members

    for section in work.sections:
        for cause, members in _by_cause(work, section).items():
            # Bytes and FLOPs are a better guide than instructions, where a cause has them.
            measured = [(each, cause, each.amount) for each in members if not each.instructions]
            weights = measured or [(each, cause, each.instructions) for each in members]
            time_us = saved_us(gpu, work, functools.partial(is_among, section, set(members)))
            if cause == _CAUSES["product"]:  # Even where loads hide them, the products need their time at the peak.
                flops = section.matrix_flops * float(section.trips.mean()) * work.programs
                time_us = max(time_us, flops / gpu.matrix_tflops(section.matrix_bits) / 1e6)
            yield from shared_out(time_us, weights)
    accesses = [
        (LineWork(line, "load"), "moving its bytes through DRAM", size) for line, size in work.dram_by_line.items()
    ]
    now_us, less_us = (cost_model.estimate(gpu, each).time_us for each in (work, replace(work, dram_bytes=0.0)))
    yield from shared_out(now_us - less_us, accesses)


def _by_cause(work: Workload, section: Section) -> dict[str, list[LineWork]]:
    found = defaultdict(list)
    for each in section.by_line:
        found["unpacking the data's bits" if is_unpacking(work, each) else _CAUSES[each.kind]].append(each)
    return found
