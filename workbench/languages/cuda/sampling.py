"""Emulates a few blocks of a launch at its timed shape, and counts what their warps do."""

import ctypes
import math
import mmap
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from workbench.hardware.gpus import SECTOR_BYTES
from workbench.languages.cuda import dependence, ptx, reasons
from workbench.languages.cuda.emulator import Emulation, Emulator, area_numbers
from workbench.languages.cuda.request import CudaRequest
from workbench.languages.launch import Buffer, Buffers
from workbench.languages.schedule import Schedule

MAX_BLOCKS, MIN_BLOCKS = 12, 4
STEPS_PER_BLOCK = 2**31
STEPS_IN_ALL = 2**28
"""The budget of emulated instructions. Once it is spent, sampling stops as soon as MIN_BLOCKS are done."""
TRACE_DEPTH = 4
BANKS = 32
_GOLDEN = (5**0.5 - 1) / 2


@dataclass
class Accesses:
    """The memory traffic of one instruction, summed over all the sampled blocks."""

    asked_bytes: float = 0.0
    sector_bytes: dict[int, float] = field(default_factory=lambda: defaultdict(float))
    """The bytes of the 32-byte global memory sectors that it touches, by the index of the Area."""
    fetched_bytes: float = 0.0
    """The part of those that goes to L2. A sector that a block loads several times is in L1 after the first."""
    bank_bytes: float = 0.0
    """Its traffic in shared memory or L1, at 128 bytes for each pass, so that conflicts and scattered lines count."""


class Sample:
    """The counts from a few emulated blocks. A block's fault is raised, unless missing data may have caused it."""

    def __init__(self, request: CudaRequest, buffers: Buffers) -> None:
        emulator = Emulator(request, buffers, {address: _stand_in(buffer) for address, buffer in buffers.items()})
        self.program, self.areas = emulator.program, emulator.areas
        self.traffic: dict[ptx.PtxInstruction, Accesses] = defaultdict(Accesses)
        self.written_bytes: list[int] = []
        """The bytes that each sampled block wrote to global memory."""
        self.guessed = False
        self._unknown: set[ptx.PtxInstruction] = set()
        sizes, steps, visits = np.array([len(block.ops) for block in self.program.blocks]), 0, []
        for number in _spread(blocks := math.prod(request.grid)):
            run = emulator.run(
                Schedule(), only=number, steps=STEPS_PER_BLOCK // request.threads, trace_depth=TRACE_DEPTH
            )
            # The last block is often a partial one. In a large grid it is checked, and would weigh too much if counted.
            is_counted = blocks <= MAX_BLOCKS or number < blocks - 1 or run.was_cut
            self._count(run, is_counted)
            if run.fault.kind and not run.was_cut and not self._is_steered(by_floats=False):
                raise reasons.explain(emulator, run.fault)
            self.guessed |= run.was_cut or bool(run.fault.kind)
            if not is_counted:
                continue
            # A warp goes through a basic block as often as its busiest lane does.
            visits.append(_by_warp(run.visits.T).max(axis=-1).mean(axis=-1))
            steps += int(run.visits.sum(axis=0) @ sizes)
            if run.was_cut or (steps > STEPS_IN_ALL and len(visits) >= MIN_BLOCKS):
                break
        self.visits = dict(zip(self.program.blocks, np.array(visits).T, strict=True))
        """The visits to each basic block: one value for each sampled thread block, the mean over its warps."""
        self.guessed |= self._is_steered(by_floats=True)

    def _is_steered(self, *, by_floats: bool) -> bool:
        return dependence.is_steered(self.program.module, self._unknown, by_floats=by_floats)

    def _count(self, run: Emulation, is_counted: bool) -> None:
        self.written_bytes.append(0)
        for op, hits, trace in zip(self.program.sites, run.hits, run.trace, strict=True):
            if not hits.any():
                continue
            number = int(area_numbers(trace.max()))
            area, traffic, size = self.areas[number], self.traffic[op] if is_counted else Accesses(), op.access_bytes
            accesses = _by_warp(trace).reshape(-1, 32)
            accesses = accesses[accesses.any(axis=1)]
            scale = int(hits.sum()) / np.count_nonzero(accesses)
            if area.space == "shared":
                traffic.bank_bytes += scale * 4 * BANKS * _passes(accesses, size)
            elif area.space == "global":
                traffic.asked_bytes += scale * size * _distinct(accesses).sum()
                traffic.sector_bytes[number] += scale * SECTOR_BYTES * _distinct(accesses // SECTOR_BYTES).sum()
                together = accesses.reshape(1, -1) if op.loads and not op.is_copy else accesses
                traffic.fetched_bytes += scale * SECTOR_BYTES * _distinct(together // SECTOR_BYTES).sum()
                traffic.bank_bytes += scale * 4 * BANKS * _distinct(accesses // (4 * BANKS)).sum()
                self.written_bytes[-1] += int(hits.sum()) * size * (not op.loads)
                if not op.stores and not (area.buffer and area.buffer.has_data):
                    self._unknown.add(op)


def _stand_in(buffer: Buffer) -> np.ndarray:
    """Returns zero pages, or a copy if the buffer has data, so that sampling leaves the candidate's memory alone."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | getattr(mmap, "MAP_NORESERVE", 0x4000)
    memory = np.frombuffer(mmap.mmap(-1, buffer.size_bytes + 1, flags), np.uint8)
    if buffer.has_data:
        ctypes.memmove(memory.ctypes.data, buffer.address, buffer.size_bytes)
    return memory


def _spread(blocks: int) -> list[int]:
    """Picks the last and first blocks, where overruns happen, then others at golden-ratio steps to avoid aliasing."""
    if blocks <= MAX_BLOCKS:
        return list(reversed(range(blocks)))
    return list(dict.fromkeys([blocks - 1, *(int(step * _GOLDEN % 1 * blocks) for step in range(MAX_BLOCKS - 1))]))


def _by_warp(values: np.ndarray) -> np.ndarray:
    """Splits the last axis, which indexes threads, into warps and lanes."""
    return np.pad(values, [(0, 0), (0, -values.shape[1] % 32)]).reshape(len(values), -1, 32)


def _distinct(rows: np.ndarray) -> np.ndarray:
    """Sorts each row, and returns a mask of the first occurrence of each nonzero value."""
    return np.diff(np.sort(rows, axis=1), axis=1, prepend=0) > 0


def _passes(accesses: np.ndarray, size_bytes: int) -> int:
    """Counts shared memory passes, with bank conflicts. A bank broadcasts one word per pass to any number of lanes."""
    unit = max(size_bytes, 4)
    groups, units = 4 * BANKS // unit, np.sort(accesses // unit, axis=1)
    in_group = (units[..., None] % groups == np.arange(groups)) & _distinct(units)[..., None]
    return int(in_group.sum(axis=1).max(axis=1).sum())
