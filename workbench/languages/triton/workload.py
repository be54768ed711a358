"""Combines a launch's machine code with its traced counts into the cost model's Workload."""

from collections import Counter as Tally
from collections import defaultdict
from dataclasses import dataclass, field
from statistics import fmean, mode

import numpy as np

from workbench.costmodel.cost_model import LineWork, Section, Traffic, Workload
from workbench.costmodel.machine_code import Instruction, MachineCode, overlapped, refills_early, serialised
from workbench.languages.triton import access, formats, ir
from workbench.languages.triton.ir import Block, Op
from workbench.languages.triton.tracing import Counter, Probe

_NEWEST_MMA = ("GMMA", "UTC")
_DISPATCH = ("BRX", "USETMAXREG")
Stages = int | dict[Op, int]
"""The depth of the compiler's pipelines, or of each load that a kernel pipelines itself."""


@dataclass(eq=False)
class _Scope:
    """A loop or a partition of the IR, or the kernel itself."""

    trips: np.ndarray
    parent: "_Scope | None" = None
    partition: int = 0
    warps: int = 0
    is_loop: bool = False
    stages: int = 0
    """The loop's own `num_stages`, if it has one."""
    ops: dict[Op, float] = field(default_factory=dict)
    """The ops of this scope outside its inner loops, and how often each runs in the whole launch."""
    code: list[Instruction] = field(default_factory=list)

    @property
    def lines(self) -> set[int]:
        return {op.line for op in self.ops}

    @property
    def multiplies(self) -> bool:
        return any(op.name in ir.DOTS for op in self.ops)

    def likeness(self, loop: list[Instruction]) -> tuple[float, float]:
        """Returns how much of their lines this scope and a machine loop share: with their callers, and without."""
        theirs = {(each.line, each.caller) for each in loop if each.line}
        ours = {(op.line, op.caller) for op in self.ops}
        lines = {line for line, _ in theirs}
        return len(ours & theirs) / len(ours | theirs or {0}), len(self.lines & lines) / len(self.lines | lines or {0})


def build(
    code: MachineCode, counter: Counter, probe: Probe, *, warps: int, lanes: int, blocks_per_sm: int, stages: Stages
) -> Workload:
    entry = counter.module.entry
    scopes = [_Scope(counter.counts[entry.body], warps=counter.module.warps or warps)]
    _gather(entry.regions, scopes[0], scopes, counter)
    _assign(code, scopes)
    live = [scope for scope in scopes if (scope.code or (scope.partition and not scope.is_loop)) and scope.trips.any()]
    launch = counter.launch
    per_program = launch.programs / max(len(counter.programs), 1)
    traffic = []
    wasted_bytes = 0.0
    for scope in live:
        for op, count in scope.ops.items():
            if op.name in access.ACCESSES:
                address, asked, moved = _moved(op, probe)
                traffic.append(Traffic(op.line, address, op.name in access.LOADS, count * per_program * moved, scope))
                wasted_bytes += count * per_program * (moved - asked)
    sizes = {buffer.address: buffer.size_bytes for buffer in launch.memory.buffers.values()}
    # Traffic to an unknown buffer is capped at the size of the buffers that no other access is known to touch.
    unclaimed = sum(size for address, size in sizes.items() if address not in {each.buffer for each in traffic})
    sections = [_section(scope, probe, lanes, stages) for scope in live]
    work = Workload(launch.programs, warps, blocks_per_sm, 0.0, sections, wasted_bytes)
    return work.moving(traffic, lambda address: sizes.get(address, unclaimed), code.stack_bytes * warps * lanes)


def most_bytes_written(counter: Counter) -> float:
    """Returns the bytes written if no lane of any store is masked, plus a margin if the grid was only sampled."""
    per_program = counter.launch.programs / max(len(counter.programs), 1)
    per_program *= 1.1 if per_program > 1 else 1
    stores = [
        (op, n) for block, n in counter.counts.items() for op in block.ops if op.name in access.STORES + access.ATOMICS
    ]
    return sum(float(count.sum()) * per_program * _tile_bytes(op) for op, count in stores)


def _gather(regions: list[list[Block]], scope: _Scope, scopes: list[_Scope], counter: Counter) -> None:
    for block in (block for region in regions for block in region):
        for op in block.ops:
            scope.ops[op] = float(counter.counts[block].sum())
            if op.name in ("scf.for", "scf.while"):
                trips = counter.counts[op.regions[-1][0]]
                scopes.append(
                    _Scope(trips, scope, scope.partition, scope.warps, True, int(op.attribute("num_stages") or 0))
                )
                _gather(op.regions, scopes[-1], scopes, counter)
            elif op.name == ir.WARP_SPECIALIZE:
                for number, region in enumerate(op.regions, 1):
                    scopes.append(_Scope(counter.counts[region[0]], scope, number, region[0].warps or scope.warps))
                    _gather([region], scopes[-1], scopes, counter)
            elif op.name == "scf.if":
                _gather(op.regions, scope, scopes, counter)
            elif op.name == "tt.call":
                _gather(counter.module.functions[ir.symbol(op)].regions, scope, scopes, counter)


def _assign(code: MachineCode, scopes: list[_Scope]) -> None:
    """Gives each loop of the machine code to the loop of the IR whose source lines it shares."""
    loops, partitions = code.loops, [scope for scope in scopes if scope.partition and not scope.is_loop]
    _share_out(code.straight, scopes[0], [scope for scope in partitions if scope.partition == 1])
    if partitions:  # The workers' code lies in a loop, in which they wait to be given a partition.
        dispatch = [loop for loop in loops if len(loop) > 8 and any(each.name in _DISPATCH for each in loop)]
        loops = [loop for loop in loops if not any(loop is each for each in dispatch)]
        workers = [scope for scope in partitions if scope.partition > 1]
        _share_out([each for loop in dispatch for each in loop], _Scope(scopes[0].trips), workers)
    # Go longest first, so that an unrolled loop wins over its remainder loop. Spin-wait loops are shorter still.
    for loop in sorted(loops, key=len, reverse=True):
        lines = {instruction.line for instruction in loop} - {0}
        multiplies = any(instruction.kind == "matrix" for instruction in loop)
        likeness = {scope: scope.likeness(loop) for scope in scopes if scope.is_loop}
        # The compiler may fuse a loop with its parent, or split off its loads. The products tell which is which.
        if multiplies and any(scope.multiplies and any(each) for scope, each in likeness.items()):
            likeness = {scope: each for scope, each in likeness.items() if scope.multiplies}
        elif any(each.name.endswith("GMMA") for each in code.instructions):
            likeness = {scope: each for scope, each in likeness.items() if not scope.multiplies}
        best = max(likeness, key=lambda scope: (likeness[scope], not scope.code), default=None)
        waits = all(instruction.kind in ("other", "mask", "address", "alu") for instruction in loop) and len(loop) < 8
        if best and (any(likeness[best]) or not lines) and not best.code and not waits:
            best.code = loop
    # A loop may have been fused with the one inside it. Otherwise, with no machine loop of its own, it was unrolled.
    for scope in reversed(scopes[1:]):
        inner = (each for each in scopes if each.parent is scope and each.code and _holds_code_of(each, scope))
        fused = next((each for each in inner if not scope.code or each.multiplies), None)
        if scope.is_loop and (fused or not scope.code):
            heir = fused or scope.parent
            assert heir is not None
            heir.ops, scope.code = heir.ops | scope.ops, []


def _share_out(code: list[Instruction], rest: _Scope, partitions: list[_Scope]) -> None:
    """Gives each instruction to the partitions that have its line, in turn, and the others to `rest`."""
    owners = defaultdict[int, list[_Scope]](list)
    for scope in partitions:
        for line in scope.lines - {0}:
            owners[line].append(scope)
    for number, each in enumerate(code):
        takers = owners.get(each.line, [rest])
        takers[number % len(takers)].code.append(each)


def _holds_code_of(inner: _Scope, outer: _Scope) -> bool:
    own = {op.line for op in outer.ops if op.name in access.ACCESSES} - inner.lines
    return any(instruction.line in own for instruction in inner.code)


def _tile_bytes(op: Op) -> int:
    return access.tile(op).size * formats.dtype(access.tile(op).element).itemsize


def _moved(op: Op, probe: Probe) -> tuple[int, float, float]:
    """Returns the address of the buffer that an access touches, and the mean bytes that it requests and moves."""
    samples = probe.moved.get(op)
    if not samples:
        return 0, _tile_bytes(op), _tile_bytes(op)
    addresses, asked, moved = zip(*samples, strict=True)
    return mode([address for address in addresses if address] or [0]), fmean(asked), fmean(moved)


def _unrolling(scope: _Scope, threads: int) -> int:
    """Returns a loop's unroll factor, from the bytes that one trip accesses in the machine code and in the IR."""
    accesses = [op for op in scope.ops if op.name in ("tt.load", "tt.store", access.ASYNC_LOAD)]
    if not scope.is_loop or not accesses:
        return 1
    expected = sum(_tile_bytes(op) / min(access.tile(op).size, threads) for op in accesses)
    by_threads = [each for each in scope.code if not each.name.startswith("UTMA")]  # Descriptors are not counted above.
    found = sum(each.thread_bytes for each in by_threads if each.kind in ("global", "async_load"))
    return max(1, round(found / expected))


def _section(scope: _Scope, probe: Probe, lanes: int, stages: Stages) -> Section:
    total, warps = float(scope.trips.sum()), scope.warps
    per_trip = {op: count / total for op, count in scope.ops.items()}
    # Code under a branch runs on only some trips.
    share: dict[int, float] = defaultdict(float)
    for op, runs in per_trip.items():
        share[op.line] = max(share[op.line], min(runs, 1.0))
    unrolling = _unrolling(scope, warps * lanes)
    usual = [each for each in scope.code if share.get(each.line, 1.0) > 0.5]
    by_line = []
    for instruction, copies in Tally(scope.code).items():
        weight = copies * (share.get(instruction.line, 1.0) if instruction.line else 1.0) / unrolling
        size = instruction.matrix_shared_bytes if instruction.kind == "matrix" else lanes * instruction.thread_bytes
        by_line.append(LineWork(instruction.line, instruction.kind, instruction.name, weight, weight * warps * size))
    matrix = [each.name for each in scope.code if each.kind == "matrix"]
    dots = {op: runs for op, runs in per_trip.items() if op.name in ir.DOTS} if matrix else {}
    # NVIDIA's pipelines use asynchronous copies. AMD's, with 64 lanes, go through registers, and only around a tl.dot.
    staged = any(each.kind == "async_load" and each.instructions for each in by_line) or (lanes == 64 and dots)
    staged = staged or (dots and any(map(access.has_descriptor, per_trip)))  # Other warps may start the copies.

    by_line += [LineWork(op.line, "product", amount=runs * _dot_flops(op)) for op, runs in dots.items()]
    by_line += [
        LineWork(op.line, "load" if op.name in access.LOADS else "store", amount=runs * _moved(op, probe)[2])
        for op, runs in per_trip.items()
        if op.name in access.ACCESSES
    ]

    chain = _longest_chain(scope)
    if isinstance(stages, dict):
        ahead = min((stages[op] for op in per_trip if op in stages), default=1) - (not scope.partition)
    else:  # The compiler shares the stages out among the loads of a chain.
        ahead = ((scope.stages or stages) - 1) // chain
    return Section.of(
        scope.trips,
        by_line,
        matrix_bits=max((8 * formats.dtype(op.types[0].element).itemsize for op in dots), default=16),
        newest_mma=any(mark in name for name in matrix for mark in _NEWEST_MMA),
        prefetch_trips=max(ahead, 0) if scope.is_loop and staged else 0,
        chained_loads=chain,
        refills_early=refills_early(usual),
        products=max(len(dots), 1),
        overlapped=overlapped(usual, repeats=scope.is_loop),
        is_serialised=bool(serialised(usual)),
        partition=scope.partition,
        warps=warps,
    )


def _longest_chain(scope: _Scope) -> int:
    """Returns the most loads of one trip of which each needs the one before for its address."""
    depths: dict[str, int] = {}
    for op in scope.ops:
        depth = max((depths.get(name, 0) for name in op.operands), default=0) + (op.name in access.LOADS)
        depths |= dict.fromkeys(op.results, depth)
    return max([1, *depths.values()])


def _dot_flops(op: Op) -> float:
    passes = {"tf32x3": 3, "bf16x3": 1.5, "bf16x6": 3}.get(op.attribute("inputPrecision") or "", 1)
    return 2 * op.types[-1].size * op.types[0].shape[-1] * passes
