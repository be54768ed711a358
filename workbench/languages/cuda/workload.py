"""Turns the counts of the sampled blocks into the cost model's Workload, with one Section for each loop."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from workbench.costmodel.cost_model import LineWork, Section, Traffic, Workload
from workbench.costmodel.machine_code import Classifier, Instruction, MachineCode, split_loops
from workbench.languages.cuda import arithmetic, matrices, ptx
from workbench.languages.cuda.request import CudaRequest
from workbench.languages.cuda.sampling import Sample

MAX_LISTED_PROGRAMS = 2**16
# The counts are of PTX, whose basic blocks the emulator sees. Most of it becomes one machine instruction each.
_kind = Classifier(
    {
        "matrix": r"mma|wmma\.mma",
        "async_load": r"cp\.async\.c[ag]",
        "double": r"(add|sub|mul|fma|mad|setp|min|max).*f64",
        "fma": r"(add|sub|mul|fma|mad)\..*f(16|32)",
        "special": r"ex2|lg2|sin|cos|tanh|rsqrt|rcp|sqrt|div|rem|popc|clz|bfind|brev|cvt\.r.i|cvt.*64",
        "mask": r"selp|setp.*[sub]\d+$|.*pred$",
        "address": r"add|sub|mul|mad|sh[lrf]|and|or|xor|not|bf[ei]|lop3",
        "alu": r"cvt|min|max|set|prmt",
        "shared": r"shfl|(ld|st|mov)matrix|(ld|st|atom|red|wmma).*shared",
        "global": r"ld|st|atom|red\.|wmma",
        "barrier": r"bar(rier)?\.(?!warp)",
    }
)
_FREE = ("mov", "cvta", "neg", "abs")
"""The PTX instructions that cost nothing, because ptxas folds them into their users."""
_HELPERS = {"rn.f32": ("fma", 7), "f64": ("double", 8), "32": ("address", 16), "64": ("address", 60)}
"""The kind and number of instructions that ptxas adds for an exact division or square root, by opcode suffix."""
Spills = dict[ptx.BasicBlock, list[tuple[int, int]]]
"""The line and the bytes per thread of each local memory access, by basic block."""


@dataclass(frozen=True)
class _Marker(Instruction):
    """A pseudo-instruction that stands for a whole basic block in the search for loops."""

    block: ptx.BasicBlock | None = None


def build(request: CudaRequest, sample: Sample, code: MachineCode, blocks_per_sm: int) -> Workload:
    programs, count = math.prod(request.grid), len(next(iter(sample.visits.values())))
    spills = _spills(code, sample)
    parts = [part for function in sample.program.module.functions for part in _parts(function)]
    live = [part for part in parts if any(sample.visits[block].any() for block in part)]
    # Asynchronous copies are waited for in the busiest part that has a wait, wherever they are started.
    waiter = max(
        live, key=lambda part: sum(sample.visits[block].sum() for block in part if any(map(_waits, block.ops)))
    )
    sections = [_section(part, _trips(part, sample, code), sample, spills, request, part is waiter) for part in live]
    line_of = request.kernel.source.python_line
    moved = [
        Traffic(line_of(op.line), area, op.loads, size * programs / count, number)
        for number, part in enumerate(live)
        for op in (op for block in part for op in block.ops if op in sample.traffic)
        for area, size in sample.traffic[op].sector_bytes.items()
    ]
    # An access waits for its last sector, so uncoalesced bytes add time even where latency hides the useful ones.
    unused = {op: max(each.fetched_bytes - each.asked_bytes, 0.0) for op, each in sample.traffic.items()}
    waste = [LineWork(line_of(op.line), "waste", amount=size / count) for op, size in unused.items()]
    sections.append(Section.of(np.ones_like(sections[0].trips), waste))
    wasted = sum(sum(each.sector_bytes.values()) - each.asked_bytes for each in sample.traffic.values())
    work = Workload(programs, request.warps, blocks_per_sm, 0.0, sections, wasted * programs / count)
    return work.moving(moved, lambda area: sample.areas[area].size_bytes, code.stack_bytes * request.threads)


def _parts(function: ptx.Function) -> list[list[ptx.BasicBlock]]:
    """Returns lists of basic blocks: first those outside all loops, then one list for each loop."""

    def stream() -> Iterator[Instruction | str]:
        for block in function.blocks:
            yield block.label
            for last in block.ops[-1:]:
                targets = tuple(last.operands[last.name == "brx" :]) if last.name in ("bra", "brx") else ()
                goes_on = bool(last.guard) or not (targets or last.name in ("ret", "exit"))
                yield _Marker("", "other", 0, jumps_to=targets, falls_through=goes_on, block=block)

    straight, loops = split_loops(stream())
    return [[each.block for each in part if isinstance(each, _Marker) and each.block] for part in (straight, *loops)]


def _machine_instructions(op: ptx.PtxInstruction) -> Iterator[tuple[str, int]]:
    text = str(op)
    widens = op.name == "cvt" and not any(map(arithmetic.is_float, op.types))
    if op.name in _FREE or widens or {"param", "local", "const"} & set(op.modifiers):
        return
    yield _kind(text), 2 if not op.accesses_memory and text.endswith(("s64", "u64", "b64")) else 1
    if op.name in ("div", "rem", "sqrt", "rcp") and not {"approx", "full"} & set(op.modifiers):
        yield next((cost for end, cost in _HELPERS.items() if text.endswith(end)), _HELPERS["32"])


def _spills(code: MachineCode, sample: Sample) -> Spills:
    """Returns the local memory accesses. Only the SASS shows which remain."""
    spilling = [each for each in code.instructions if each.kind == "spill"]
    lines, of_arrays = {each.line for each in spilling}, set()
    spills: Spills = defaultdict(list)
    work: dict[int, dict[ptx.BasicBlock, float]] = defaultdict(lambda: defaultdict(float))
    for block, visits in sample.visits.items():
        for op in block.ops:
            work[op.line][block] += visits.sum()
            if op.accesses_memory and "local" in op.modifiers and op.line in lines:
                spills[block].append((op.line, op.access_bytes))
                of_arrays.add(op.line)
    # The rest are register spills. Each is charged to the basic block that runs most instructions of its line.
    for each in spilling:
        if each.line not in of_arrays and (blocks := work.get(each.line)):
            spills[max(blocks, key=blocks.__getitem__)].append((each.line, each.thread_bytes))
    return spills


def _trips(blocks: list[ptx.BasicBlock], sample: Sample, code: MachineCode) -> np.ndarray:
    """Counts a trip for each wait for memory. Loads share a wait, except across a barrier or an aliasing store."""
    trips = np.max([sample.visits[block] for block in blocks], axis=0)
    loads: list[ptx.PtxInstruction] = []
    waits, stored, synchronised = 0, False, False
    for op in (op for block in blocks for op in block.ops):
        synchronised |= _kind(str(op)) == "barrier"
        if op in sample.traffic and sample.traffic[op].sector_bytes and not op.is_copy:
            if not op.loads:
                stored = True
                continue
            if not loads or synchronised or (stored and "nc" not in op.modifiers):
                waits, stored, synchronised = waits + 1, False, False
            loads.append(op)
    if waits != 1 or synchronised or (stored and "nc" not in loads[0].modifiers):
        return trips * max(waits, 1)
    # ptxas may unroll the loop further, and so put more loads in flight.
    lines = {op.line for op in loads}
    issued = [sum(each.name == "LDG" and each.line in lines for each in loop) for loop in code.loops]
    return np.maximum(trips / max([1, *(count / len(loads) for count in issued)]), np.minimum(trips, 1))


def _section(
    blocks: list[ptx.BasicBlock],
    trips: np.ndarray,
    sample: Sample,
    spills: Spills,
    request: CudaRequest,
    waits_for_copies: bool,
) -> Section:
    total, line_of = trips.sum(), request.kernel.source.python_line
    by_line = []
    for block in blocks:
        share = sample.visits[block].sum() / total
        for op in block.ops:
            line = line_of(op.line)
            moved = share * request.threads * (op.access_bytes if op.is_copy else 4 * (op.name == "shfl"))
            by_line += [
                LineWork(line, kind, op.name, count * share, moved) for kind, count in _machine_instructions(op)
            ]
            if matrices.is_product(op):
                by_line.append(LineWork(line, "product", amount=matrices.flops(op) * share * request.warps))
            if not op.is_copy and (traffic := sample.traffic.get(op)):
                by_line.append(LineWork(line, "shared", amount=traffic.bank_bytes / total))
                by_line.append(
                    LineWork(
                        line,
                        "load" if op.loads else "store",
                        amount=min(traffic.asked_bytes, traffic.fetched_bytes) / total,
                    )
                )
        by_line += [
            LineWork(line_of(line), "spill", "", share, size * share * request.threads)
            for line, size in spills.get(block, [])
        ]
    copies = {op: each for op, each in sample.traffic.items() if op.is_copy and waits_for_copies}
    by_line += [LineWork(line_of(op.line), "load", amount=each.asked_bytes / total) for op, each in copies.items()]
    ops = [op for block in blocks for op in block.ops]
    return Section.of(
        np.resize(trips, min(math.prod(request.grid), MAX_LISTED_PROGRAMS)),
        by_line,
        matrix_bits=max((ptx.bits(matrices.elements(op)[1]) for op in ops if matrices.is_product(op)), default=16),
        newest_mma=False,
        prefetch_trips=_groups_ahead(ops) if copies else 0,
    )


def _waits(op: ptx.PtxInstruction) -> bool:
    return op.name == "cp" and op.modifiers[1].startswith("wait")


def _groups_ahead(ops: list[ptx.PtxInstruction]) -> int:
    """Returns the groups of copies in flight during a trip's work: those that its wait leaves, and any newer one."""
    place = next((at for at, op in enumerate(ops) if _waits(op)), None)
    if place is None:
        return 0
    then = [op for op in ops[place:] + ops[:place] if op.is_copy or (op.loads and _kind(str(op)) == "shared")]
    first_copy = next((at for at, op in enumerate(then) if op.is_copy), len(then))
    return int(next(iter(ops[place].operands), "0"), 0) + any(not op.is_copy for op in then[first_copy:])
