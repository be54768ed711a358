"""Names what a language can tell the findings about a kernel's source lines, and finds the lines that unpack data."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

import networkx

Feature = Literal[
    "exp",  # A natural exponential, which is an exp2 and more.
    "division",  # A floating-point division.
    "unpacking",  # Integer arithmetic on loaded data, as in dequantisation.
    "conversion",  # A tile moves between threads, because its layout changes.
    "round_trip",  # A computed tile goes to shared memory and back, to get a product's layout.
    "shared_operand",  # A computed tile goes to shared memory, where the tensor cores read it.
    "reshape",  # A tile is reshaped or transposed.
    "uncoalesced",  # An access that uses only part of its sectors.
    "scratch",  # An access to a buffer that the launch both writes and reads.
    "descriptor",  # An access through a tensor descriptor.
    "serialised",  # A wgmma whose parts ptxas runs one by one.
    "narrow",  # An access of less than 16 bytes for each thread.
]


class DataflowOp(NamedTuple):
    line: int
    results: Sequence[str]
    operands: Sequence[str]
    addresses: Sequence[str] = ()
    """The operands that decide where a memory access goes."""
    is_load: bool = False
    is_bitwise: bool = False


def by_feature(found: Iterable[tuple[Feature, int]]) -> dict[str, set[int]]:
    lines: dict[str, set[int]] = defaultdict(set)
    for feature, line in found:
        lines[feature].add(line)
    return dict(lines)


def unpacking(ops: Sequence[DataflowOp]) -> list[tuple[Feature, int]]:
    """Returns the lines that shift or mask loaded data, other than to make an address of it."""
    graph = _graph(ops)
    data = networkx.descendants(graph, "memory") - networkx.ancestors(graph, "address")
    return [("unpacking", op.line) for op in ops if op.is_bitwise and data.intersection(op.results)]


def scratch(ops: Sequence[DataflowOp], pointers: Sequence[str]) -> Iterator[tuple[Feature, int]]:
    """Yields the accesses through each of the pointer arguments that is used both to load and to store."""
    graph = _graph(ops)
    for pointer in filter(graph.has_node, pointers):
        reached = {pointer, *networkx.descendants(graph, pointer)}
        accesses = [op for op in ops if op.addresses and op.addresses[0] in reached]
        if len({op.is_load for op in accesses}) == 2:
            yield from (("scratch", op.line) for op in accesses)


def _graph(ops: Sequence[DataflowOp]) -> networkx.DiGraph:
    graph = networkx.DiGraph()
    graph.add_nodes_from(["memory", "address"])
    for op in ops:
        sources = ["memory"] if op.is_load else op.operands
        graph.add_edges_from((source, result) for source in sources for result in op.results)
        graph.add_edges_from((operand, "address") for operand in op.addresses)
    return graph
