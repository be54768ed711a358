"""Turns the emulator's faults into error messages that say what to fix."""

import numpy as np

from workbench.languages.cuda import matrices, ptx
from workbench.languages.cuda.emulator import Area, Emulator
from workbench.languages.cuda.request import Sizes
from workbench.languages.cuda.structs import Fault, FaultKind
from workbench.languages.faults import BadAccess, DeviceFault, LaunchFault, Unsupported


def explain(emulator: Emulator, fault: Fault) -> LaunchFault:
    request, sites = emulator.request, emulator.program.sites
    source, op, area = request.kernel.source, sites[fault.site], emulator.areas[fault.region]
    who = f"thread {_index(fault.thread, request.block)} of block {_index(fault.block, request.grid)}"
    other, there = f"thread {_index(fault.other_thread, request.block)}", source.describe(sites[fault.other_site].line)
    writes = op.stores or (op.is_copy and area.space == "shared")
    verb = "writes" if writes else "reads" if op.loads else "updates"
    kind: type[LaunchFault] = BadAccess
    match fault.kind:
        case FaultKind.out_of_bounds:
            message = f"{verb} out of bounds{_overrun(emulator, area, op, fault.offset)}"
        case FaultKind.misaligned if op.name in matrices.NAMES:
            message = (
                f"{verb} a row of a matrix at byte {fault.offset} of {area.name}, a misaligned address. The matrix's "
                "address and its stride must be multiples of 16 bytes."
            )
        case FaultKind.misaligned:
            message = (
                f"{verb} {op.access_bytes} bytes at byte {fault.offset} of {area.name}, a misaligned address: it must "
                f"be a multiple of {op.access_bytes}. Keep a scalar path for rows that are not aligned."
            )
        case FaultKind.in_flight:
            message = (
                f"{verb} byte {fault.offset} of {area.name} while the cp.async that {other} started at {there} may "
                "still be writing it: a race. Either the buffer is refilled with no barrier after its last read, or "
                "the copy's group is not committed and waited for, with a barrier after that."
            )
        case FaultKind.race if sites[fault.other_site].is_copy:
            message = (
                f"{verb} byte {fault.offset} of {area.name}, which {other} copies there at {there}, with no barrier "
                "after that thread's wait: a race. A wait covers only the thread's own copies, so put __syncthreads() "
                "after it."
            )
        case FaultKind.race:
            within_warp = ", or __syncwarp() within a warp" if fault.thread // 32 == fault.other_thread // 32 else ""
            message = (
                f"{verb} byte {fault.offset} of {area.name}, which {other} writes at {there} with no barrier in "
                f"between: a race. Put __syncthreads() between the two{within_warp}."
            )
        case FaultKind.race_of_blocks:
            message = (
                f"{verb} byte {fault.offset} of {area.name}, which another block writes at {there}: a race. Give each "
                "block its own elements, or use atomics or a second launch."
            )
        case FaultKind.divergent_barrier:
            kind = DeviceFault
            message = (
                f"waits at this barrier while {other} waits at the one at {there}. All the threads of a block must "
                "reach the same __syncthreads()."
            )
        case FaultKind.deadlock:
            kind = DeviceFault
            message = (
                f"waits here for {other}, which its mask names and which waits at {there}: a deadlock. Every lane in "
                "the mask must make the same call."
            )
        case FaultKind.not_in_mask:
            kind, message = DeviceFault, "calls a warp function with a mask that leaves out its own lane."
        case FaultKind.part_of_warp:
            kind = DeviceFault
            others = (
                f"{other} is at {there}" if fault.other_site != fault.site else "some have returned or do not exist"
            )
            message = f"runs {op.name}, which needs all 32 lanes of its warp, while {others}."
        case FaultKind.barrier_count:
            kind, message = DeviceFault, "waits at a barrier at which too few threads arrive: a deadlock."
        case FaultKind.copy_size:
            kind, message = DeviceFault, f"asks cp.async to read more than the {op.access_bytes} bytes that it copies."
        case FaultKind.trapped:
            kind, message = DeviceFault, "fails an assertion or traps."
        case FaultKind.endless_wait:
            kind, message = DeviceFault, f"waits for ever for a change to {area.name} that no thread makes."
        case _:
            kind, message = Unsupported, "seems to wait for another block, and the emulator runs one block at a time."
    return source.fault(kind, f"{who} {message}", op.line)


def unused_race(emulator: Emulator, fault: Fault) -> str:
    source, sites = emulator.request.kernel.source, emulator.program.sites
    read, write = (source.describe(sites[site].line) for site in (fault.site, fault.other_site))
    return (
        f"The read of {emulator.areas[fault.region].name} at {read} races with the write at {write}. Its value "
        "changed no result in any case, but compute-sanitizer's racecheck may report it."
    )


def _index(number: int, sizes: Sizes) -> str:
    if sizes[1:] == (1, 1):
        return str(number)
    return str(tuple(map(int, np.unravel_index(number, sizes, order="F")))[: 2 if sizes[2] == 1 else 3])


def _overrun(emulator: Emulator, area: Area, op: ptx.PtxInstruction, offset: int) -> str:
    if not area.name:
        return ", through a pointer that is null or belongs to no tensor."
    hint = "A large negative offset is usually a 32-bit overflow: use long long." if offset < -(2**28) else ""
    sizes = [tensor.element_size() for name, tensor in emulator.request.tensors if f"`{name}`" == area.name]
    unit, size = ("element", sizes[0]) if sizes else ("byte", 1)
    first, last = offset // size, (offset + op.access_bytes - 1) // size
    span = f"{unit} {first}" if first == last else f"{unit}s {first} to {last}"
    return f": {span} of {area.name}, which has {area.size_bytes // size}. {hint or 'Check the index and its guard.'}"
