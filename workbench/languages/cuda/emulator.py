"""Emulates a CUDA launch on the CPU by running the kernel's PTX, translated to C++, on the tensors' own memory."""

import ctypes
import functools
import math
import re
from dataclasses import dataclass, field

import numpy as np
import torch

from workbench.languages.cuda import host_compiler, ptx, structs, tensor_map
from workbench.languages.cuda.nvrtc import Compiled
from workbench.languages.cuda.request import CudaRequest
from workbench.languages.cuda.signature import Argument
from workbench.languages.cuda.translate import DYNAMIC_SHARED, Translation
from workbench.languages.faults import Unsupported
from workbench.languages.launch import Buffer, Buffers
from workbench.languages.schedule import POISON_BYTES, Schedule

UNBOUNDED = 2**62
AS_IT_IS = 256
"""The `racy_byte` with which a racing read gives what is in memory."""
MAX_STEPS_ON_GARBAGE = 2**26  # A loop whose bound comes from a racing read might not end.
_RACES = (structs.FaultKind.race, structs.FaultKind.race_of_blocks, structs.FaultKind.in_flight)
WINDOW_BITS = 40
FIRST_WINDOW = 2**16  # This puts emulated global addresses above every host address.


class Program:
    """A kernel that has been translated to C++ and compiled for the CPU."""

    def __init__(self, kernel: Compiled) -> None:
        self.module = ptx.parse(kernel.ptx, kernel.symbol)
        translation = Translation(self.module, kernel.source)
        self.sites, self.variables = translation.sites, translation.variables
        self.statics = {name: _initial(each) for name, each in self.variables.items() if _is_static(each)}
        self.library = host_compiler.load(translation.text)
        self.library.run.restype = ctypes.c_bool
        self.blocks = self.module.blocks
        self.grain_bytes = min((op.access_bytes for op in self.sites if op.stores or op.is_copy), default=1)
        # Blocks that pass data to each other on purpose need a fence, so without one such an exchange is a race.
        self.has_fence = any(
            op.name in ("membar", "fence") or {"acquire", "release", "acq_rel"} & set(op.modifiers)
            for op in self.module.ops
            if "cta" not in op.modifiers
        )


program_of = functools.cache(Program)


@dataclass
class Area:
    """A region of emulated memory: a tensor's storage, or one of the kernel's variables."""

    name: str
    space: str
    size_bytes: int
    data: int
    """The address of the region's bytes in this process."""
    buffer: Buffer | None = None


@dataclass
class Emulation:
    """The counts, address traces and fault that one run of the emulator recorded."""

    visits: np.ndarray
    """How often each thread entered each basic block, indexed [thread, basic block]."""
    hits: np.ndarray
    """How often each thread ran each memory instruction, indexed [site, thread]. It is empty without a trace."""
    trace: np.ndarray
    """The addresses of each memory instruction's first few accesses, or 0, indexed [site, hit, thread]."""
    undefined: np.ndarray
    """Whether each instruction produced an undefined value, indexed [site]."""
    was_cut: bool = False
    fault: structs.Fault = field(default_factory=structs.Fault)
    read: list[Area] = field(default_factory=list)


class Emulator:
    def __init__(self, request: CudaRequest, buffers: Buffers, stand_ins: dict[int, np.ndarray] | None = None) -> None:
        """`stand_ins` maps the address of each buffer to an array that the kernel accesses in its place."""
        self.request, self.program = request, program_of(request.kernel)
        self._held = [*(stand_ins or {}).values()]
        self.areas = [Area("", "global", 0, 0), *(self._variable(*each) for each in self.program.variables.items())]
        names = {tensor.untyped_storage().data_ptr(): f"`{name}`" for name, tensor in reversed(request.tensors)}
        origins = {}
        for address, buffer in buffers.items():  # A kernel can reach any of them through a table of addresses.
            data = stand_ins[address].ctypes.data if stand_ins else address
            origins[address] = origin(len(self.areas), "global")
            self.areas.append(Area(names.get(address, buffer.name), "global", buffer.size_bytes, data, buffer))

        def as_bytes(value: Argument) -> bytes:
            if not isinstance(value, torch.Tensor):
                return value if isinstance(value, bytes) else bytes(tensor_map.SIZE_BYTES)
            address = origins.get(value.untyped_storage().data_ptr(), 0) + int(value.storage_offset()) * value.itemsize
            return address.to_bytes(8, "little")

        arguments = [np.frombuffer(as_bytes(value), np.uint8).copy() for value in request.arguments]
        self._held += arguments
        self._arguments = np.array([each.ctypes.data for each in arguments], np.uint64)
        self.areas += [  # A kernel may take the address of a structure that is __grid_constant__.
            Area(f"`{parameter.name}`", "const", len(data), data.ctypes.data)
            for parameter, data in zip(request.kernel.parameters, arguments, strict=True)
            if parameter.is_structure
        ]

    def _variable(self, symbol: str, variable: ptx.Variable) -> Area:
        size = (
            self.request.dynamic_shared_bytes if variable.length is None else variable.length * variable.element_bytes
        )
        copies = self.request.threads if variable.space == "local" else 1
        self._held.append(self.program.statics[symbol] if _is_static(variable) else np.empty(size * copies, np.uint8))
        return Area(_describe(symbol, variable), variable.space, size, self._held[-1].ctypes.data)

    def run_checked(self, schedule: Schedule) -> tuple[Emulation, structs.Fault | None]:
        """Runs the grid. Also returns a racing read that was no fault, since no value of it changes what is written."""
        before = self._save()
        run, unused = self._run_past_unused_races(schedule, before)
        if not run.fault.kind and run.undefined.any():
            # A read of unwritten memory may only have come before its write. The opposite order shows that as a race.
            after = self._save()
            self._restore(before)
            opposite = schedule.model_copy(update={"order": "forward" if schedule.order == "reverse" else "reverse"})
            other, _ = self._run_past_unused_races(opposite, before)
            self._restore(after)
            run = other if other.fault.kind in (structs.FaultKind.race, structs.FaultKind.in_flight) else run
        return run, unused

    def _save(self) -> dict[int, bytes]:
        return {
            each.data: ctypes.string_at(each.data, each.size_bytes) for each in self.areas if each.space == "global"
        }

    def _restore(self, saved: dict[int, bytes]) -> None:
        for address, data in saved.items():
            ctypes.memmove(address, data, len(data))

    def _run_past_unused_races(
        self, schedule: Schedule, before: dict[int, bytes]
    ) -> tuple[Emulation, structs.Fault | None]:
        strict = self.run(schedule)
        is_race = strict.fault.kind in _RACES
        op = self.program.sites[strict.fault.site] if is_race else None
        if op is None or not op.loads or op.is_copy:
            return strict, None
        results = []
        for byte in (AS_IT_IS, 0, *POISON_BYTES):
            self._restore(before)
            run = self.run(schedule, racy_byte=byte, steps=MAX_STEPS_ON_GARBAGE)
            results.append(self._save())
            if run.fault.kind or run.was_cut or results[-1] != results[0]:
                return strict, None
        return run, strict.fault

    def run(
        self,
        schedule: Schedule,
        *,
        only: int | None = None,
        steps: int = UNBOUNDED,
        trace_depth: int = 0,
        racy_byte: int = -1,
    ) -> Emulation:
        """Runs the whole grid, or just the block numbered `only`. Each thread stops after `steps` instructions.

        A read that races with a write is a fault, unless `racy_byte` says what it gives.
        """
        request, program = self.request, self.program
        traced_sites = len(program.sites) if trace_depth else 0
        run = Emulation(
            visits=np.zeros((request.threads, len(program.blocks)), np.uint32),
            hits=np.zeros((traced_sites, request.threads), np.uint32),
            trace=np.zeros((traced_sites, trace_depth, request.threads), np.int64),
            undefined=np.zeros(len(program.sites), np.uint8),
        )
        regions = (structs.MemoryRegion * len(self.areas))(*(_region(*each) for each in enumerate(self.areas)))
        launch = structs.NativeLaunch(
            grid=request.grid,
            block=request.block,
            first_block=only or 0,
            blocks=math.prod(request.grid) if only is None else 1,
            reverse=schedule.order == "reverse",
            arguments=self._arguments.ctypes.data,
            regions=ctypes.addressof(regions),
            region_count=len(regions),
            poison=schedule.undefined_byte,
            grain_bits=program.grain_bytes.bit_length() - 1,
            blocks_apart=schedule.order != "serial" and not program.has_fence,
            steps=steps,
            racy_byte=racy_byte,
            basic_blocks=len(program.blocks),
            trace_depth=trace_depth,
            **{name: getattr(run, name).ctypes.data for name in ("visits", "undefined", "hits", "trace")},
        )
        if not program.library.run(ctypes.byref(launch), program.library.kernel):
            raise MemoryError("there is no address space for the stacks of the emulator's threads")
        run.was_cut, run.fault = bool(launch.was_cut), launch.fault
        run.read = [area for area, region in zip(self.areas, regions, strict=True) if region.was_read]
        return run


def origin(number: int, space: str) -> int:
    """Returns a region's address: mid-window, so that no overrun hits a neighbour, and 32-bit where PTX needs it."""
    if space == "global":
        return (2 * (FIRST_WINDOW + number) + 1) << (WINDOW_BITS - 1)
    return (2 * number + 1) << 21


def area_numbers(addresses: np.ndarray) -> np.ndarray:
    return np.where(addresses >> 32, (addresses >> WINDOW_BITS) - FIRST_WINDOW, addresses >> 22)


def _region(number: int, area: Area) -> structs.MemoryRegion:
    host_address = area.buffer.address if area.buffer else area.data * (area.space == "const")
    space = structs.SPACES.index(area.space)
    return structs.MemoryRegion(origin(number, area.space), area.size_bytes, area.data, host_address, space)


def _is_static(variable: ptx.Variable) -> bool:
    return variable.space in ("global", "const")


def _initial(variable: ptx.Variable) -> np.ndarray:
    values = np.zeros(variable.length or 0, f"u{variable.element_bytes}")
    try:
        numbers = [int(re.sub("^0[fd]", "0x", each), 0) for each in ptx.items(variable.initial)]
    except ValueError:
        raise Unsupported("only a GPU can run a kernel with a __device__ variable that holds an address") from None
    values[: len(numbers)] = [number % 256**variable.element_bytes for number in numbers]
    return values


def _describe(symbol: str, variable: ptx.Variable) -> str:
    if symbol == DYNAMIC_SHARED:
        return "the dynamic shared memory (shared_bytes)"
    if variable.space == "local":
        return "the thread's local arrays"
    mangled = re.search(r"^_ZZ.*E\d+([A-Za-z_]\w*?)(_\d)?$", symbol)
    return f"the {'shared ' if variable.space == 'shared' else ''}variable `{mangled[1] if mangled else symbol}`"
