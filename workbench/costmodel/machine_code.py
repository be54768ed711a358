"""Describes a compiled kernel's instructions, loops and resources, for both NVIDIA and AMD."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import networkx

from workbench.costmodel.listing import Row
from workbench.hardware.gpus import Gpu
from workbench.hardware.occupancy import occupancy
from workbench.records import KernelInfo

Kind = Literal[
    "matrix",
    "fma",
    "special",
    "double",
    "mask",
    "address",
    "alu",
    "spill",
    "shared",
    "async_load",
    "global",
    "barrier",
    "other",
]


@dataclass(frozen=True)
class Instruction:
    name: str
    kind: str
    """The instruction's class, one of the values of `Kind`."""
    line: int
    """The innermost source line in the kernel's own file, or 0 if there is none."""
    thread_bytes: int = 4
    """Bytes that a memory instruction moves per thread."""
    matrix_shared_bytes: int = 0
    """Bytes that one warp's share of a matrix instruction fetches from shared memory."""
    jumps_to: tuple[str, ...] = ()
    falls_through: bool = True
    caller: int = 0
    """The outermost source line, which tells the inlined copies of a function apart. It is 0 if it is unknown."""
    commits: bool = False
    """Whether it closes a group of asynchronous products."""
    leaves: int | None = None
    """For a wait, how many such groups may still be running after it."""


@dataclass
class MachineCode:
    rows: list[Row]
    registers: int
    stack_bytes: int
    straight: list[Instruction]
    """The instructions outside all loops."""
    loops: list[list[Instruction]]
    """Each loop's own instructions, without those of the loops inside it, in the order of the code."""

    @property
    def instructions(self) -> list[Instruction]:
        return [instruction for part in (self.straight, *self.loops) for instruction in part]


class Classifier:
    """Maps an instruction's name to its kind, using a regular expression for the start of the name."""

    def __init__(self, patterns: dict[Kind, str]) -> None:
        self._pattern = re.compile("|".join(f"(?P<{kind}>{pattern})" for kind, pattern in patterns.items()))

    def __call__(self, name: str) -> str:
        found = self._pattern.match(name)
        return (found.lastgroup if found else None) or "other"


def describe(name: str, language: str, code: MachineCode, gpu: Gpu, *, warps: int, shared_bytes: int) -> KernelInfo:
    fit = occupancy(gpu, warps=warps, registers=code.registers, shared_bytes=shared_bytes)
    kinds = {instruction.kind for instruction in code.instructions}
    return KernelInfo(
        name=name,
        language=language,
        registers=code.registers,
        spill_bytes=code.stack_bytes if "spill" in kinds else 0,
        shared_bytes=shared_bytes,
        tensor_cores="matrix" in kinds,
        warps=warps,
        occupancy=fit.fraction,
        occupancy_limit=fit.limit,
        instructions=dict(Counter(each.name for each in code.instructions).most_common()),
    )


def blocks_per_sm(gpu: Gpu, kernel: KernelInfo) -> int:
    return max(
        occupancy(gpu, warps=kernel.warps, registers=kernel.registers, shared_bytes=kernel.shared_bytes).blocks, 1
    )


def overlapped(code: list[Instruction], *, repeats: bool) -> float:
    """Returns the share of the other instructions that a warp issues while one of its own products is running."""
    beside = [is_running for each, is_running in _with_products(code, repeats) if each.kind != "matrix"]
    return sum(beside) / max(len(beside), 1)


def refills_early(code: list[Instruction]) -> bool:
    """Returns whether a loop starts all its copies while one of its own products is running."""
    copies = [is_running for each, is_running in _with_products(code, True) if each.kind == "async_load"]
    return bool(copies) and all(copies)


def _with_products(code: list[Instruction], repeats: bool) -> list[tuple[Instruction, bool]]:
    groups, is_open, found = 0, False, []
    for each in code * (1 + repeats):
        groups = groups + each.commits if each.leaves is None else min(groups, each.leaves)
        is_open = not each.commits and (is_open or each.name.endswith("GMMA"))
        found.append((each, is_open or groups > 0))
    return found[len(code) * repeats :]


def serialised(code: list[Instruction]) -> set[int]:
    """Returns the lines whose wgmmas ptxas runs one by one, with a wait after each, to protect their registers."""
    order = [each for each in code if each.name.endswith("GMMA") or each.leaves is not None]
    alone = Counter((one.line, one.caller) for one, then in pairwise(order) if one.commits and then.leaves == 0)
    chained = {one.line for one in order if one.leaves is None and not one.commits}
    return {line for (line, _), count in alone.items() if count > 1} - chained


def split_loops(stream: Iterable[Instruction | str]) -> tuple[list[Instruction], list[list[Instruction]]]:
    """Splits a stream of instructions and labels into the straight-line code and the body of each loop."""
    blocks, graph = _basic_blocks(stream)
    dominators = {0: 0, **networkx.immediate_dominators(graph, 0)}
    bodies: dict[int, set[int]] = {}
    for tail, head in graph.edges:
        above = tail
        while above in dominators and above not in (head, 0):
            above = dominators[above]
        # A branch back to a dominating block closes a loop. Other backward branches only return from code that the
        # assembler moved out of line.
        if above == head and tail in dominators:
            inside = networkx.ancestors(networkx.restricted_view(graph, [head], []), tail) if tail != head else set()
            bodies.setdefault(head, {head}).update({tail}, inside & dominators.keys())
    owner = {block: head for head in sorted(bodies, key=lambda head: -len(bodies[head])) for block in bodies[head]}
    parts: dict[int | None, list[Instruction]] = {head: [] for head in (None, *sorted(bodies))}
    for block in sorted(dominators):
        parts[owner.get(block)] += blocks[block]
    return parts.pop(None), list(parts.values())


def _basic_blocks(stream: Iterable[Instruction | str]) -> tuple[list[list[Instruction]], networkx.DiGraph]:
    blocks: list[list[Instruction]] = [[]]
    labels: dict[str, int] = {}
    for item in stream:
        if isinstance(item, str):
            labels[item] = len(blocks)
            blocks.append([])
        else:
            blocks[-1].append(item)
            if item.jumps_to or not item.falls_through:
                blocks.append([])
    graph = networkx.DiGraph()
    graph.add_nodes_from(range(len(blocks)))
    for number, block in enumerate(blocks[:-1]):
        graph.add_edges_from(
            (number, labels[label]) for label in (block[-1].jumps_to if block else ()) if label in labels
        )
        if not block or block[-1].falls_through:
            graph.add_edge(number, number + 1)
    return blocks, graph
