"""The findings on one kernel. Each names its source lines, and gives only the advice that applies to them."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from workbench.costmodel import cost_model
from workbench.costmodel.cost_model import LineWork, Section, Workload
from workbench.costmodel.hot_lines import evened, is_unpacking, saved_us
from workbench.hardware.gpus import Gpu
from workbench.hardware.occupancy import occupancy
from workbench.records import Finding, KernelInfo

LINES_NAMED = 3
Chosen = Callable[[LineWork], bool]
Place = tuple[list[int], str]
"""Some source lines, and the name of their file if it is not the candidate's own."""


@dataclass(frozen=True)
class InspectedLaunch:
    kernel: KernelInfo | None
    """None stands for one of PyTorch's own launches."""
    work: Workload
    file: str = ""

    @property
    def is_cuda(self) -> bool:
        return self.kernel is not None and self.kernel.language == "cuda"

    @property
    def is_gluon(self) -> bool:
        return self.kernel is not None and self.kernel.language == "gluon"

    @property
    def hottest(self) -> Section:
        return max(self.work.sections, key=lambda section: section.trips.sum() * sum(section.instructions.values()))

    def place(self, is_chosen: Chosen) -> Place:
        """Returns the few lines that do most of the chosen work."""
        totals: dict[int, float] = defaultdict(float)
        for section in self.work.sections:
            for each in filter(is_chosen, section.by_line):
                totals[each.line] += (each.instructions or each.amount) * float(section.trips.mean())
        totals.pop(0, None)
        ranked = sorted(totals, key=lambda line: -totals[line])[:LINES_NAMED]
        return [line for line in ranked if totals[line] > totals[ranked[0]] / 5], self.file


def finding(name: str, message: str, advice: str, share: float, place: Place = ([], "")) -> Finding:
    lines, file = place
    if lines:
        numbers = " and ".join(filter(None, [", ".join(map(str, lines[:-1])), str(lines[-1])]))
        message += f" See line{'s' * (len(lines) > 1)} {numbers}{f' of {file}' * bool(file)}."
    return Finding(id=name, message=message, advice=advice, share=share, lines=lines)


def _count(section: Section, is_chosen: Chosen) -> float:
    return sum(each.instructions for each in section.by_line if is_chosen(each))


class KernelDiagnosis:
    def __init__(self, gpu: Gpu, launch: InspectedLaunch, total_us: float) -> None:
        assert launch.kernel is not None
        self._gpu, self._launch, self._total_us = gpu, launch, total_us
        self._kernel, self._work, self._hot = launch.kernel, launch.work, launch.hottest
        self._now, self._loops = cost_model.estimate(gpu, launch.work), self._hot.trips.max() > 1

    def findings(self) -> Iterator[Finding]:
        yield from self._arithmetic()
        yield from self._on_chip_moves()
        yield from self._memory()
        yield from self._schedule()

    def _gain(self, better: Workload) -> float:
        return (self._now.time_us - cost_model.estimate(self._gpu, better).time_us) / self._total_us

    def _gain_from(self, change: Callable[[Section], Section]) -> float:
        return self._gain(replace(self._work, sections=[change(section) for section in self._work.sections]))

    def _lines(self, feature: str) -> set[int]:
        return self._work.features.get(feature, set())

    def _is_hot(self, feature: str) -> bool:
        return any(each.line in self._lines(feature) for each in self._hot.by_line)

    def _busiest(self, is_chosen: Chosen) -> Section:
        return max(self._work.sections, key=lambda section: _count(section, is_chosen) * section.trips.sum())

    def _instructions(self, name: str, is_chosen: Chosen, what: str, advice: str) -> Iterator[Finding]:
        """Yields the finding for some instructions, in the section that runs most of them, if there are any."""
        if count := _count(section := self._busiest(is_chosen), is_chosen):
            part = "in a loop of" if section.trips.max() > 1 else "outside the loops of" if self._loops else "of"
            message = f"{count:.0f} of the {sum(section.instructions.values()):.0f} instructions {part} "
            share = saved_us(self._gpu, evened(self._work), lambda _, each: is_chosen(each)) / self._total_us
            yield finding(name, f"{message}{self._kernel.name} {what}.", advice, share, self._launch.place(is_chosen))

    def _arithmetic(self) -> Iterator[Finding]:
        is_cuda, work = self._launch.is_cuda, self._work
        advice = ["Do fewer operations for each element."]
        advice += ["Use exp2f or __expf." if is_cuda else "Use exp2, with log2(e) folded in."] * self._is_hot("exp")
        advice += ["Divide once, and multiply by the reciprocal."] * self._is_hot("division")
        yield from self._instructions(
            "vector_math",
            lambda each: each.kind in ("fma", "special") and not is_unpacking(work, each),
            "are floating-point arithmetic outside the tensor cores",
            " ".join(advice),
        )
        yield from self._instructions(
            "unpacking",
            lambda each: is_unpacking(work, each),
            "unpack loaded data: they shift, mask and convert its bits",
            "The least is about one for each value: load each packed word once, and convert two values at a time "
            "by reading their bits as 16-bit floats. The recipe `dequantisation` shows how.",
        )

        def is_mask(each: LineWork) -> bool:
            return each.kind == "mask"

        masked = self._busiest(is_mask)
        if masked.trips.max() <= 1:
            fix = "Leave the masks out, under a compile-time flag, where the sizes are multiples of the tile."
        elif self._hot.matrix_flops and _count(self._hot, is_mask) < _count(masked, is_mask) / 2:
            fix = "This loop takes the edges. Test only the bound that each edge has, or make the edges narrower."
        else:
            fix = "Mask only the tiles on an edge or a diagonal: under an `if` in the loop, or in a loop of their own."
        yield from self._instructions("masking", is_mask, "are comparisons and selects", fix)

        def is_addressing(each: LineWork) -> bool:  # A TMA copy is as cheap as a copy gets.
            is_descriptor = each.line in self._lines("descriptor")
            return each.kind in ("address", "async_load") and not is_descriptor and not is_unpacking(work, each)

        section = self._busiest(is_addressing)
        if is_cuda:
            fix = "Load 16 bytes per thread, compute offsets once, and advance pointers by a constant step."
        elif self._gpu.arch >= 90 and any(each.name == "LDGSTS" for each in section.by_line):
            fix = "Move tiles with tensor descriptors (TMA), which pays for tiles of several KiB or more."
        elif section.trips.max() > 1:
            fix = "Compute offsets once, outside the loop, in int32, and advance them by a constant step."
        else:
            fix = "Keep offsets within a tile in int32, and do not divide or take remainders for each element."
        yield from self._instructions("addressing", is_addressing, "compute addresses or issue copies", fix)

    def _on_chip_moves(self) -> Iterator[Finding]:
        def on(lines: set[int]) -> Chosen:
            return lambda each: each.kind in ("shared", "barrier") and each.line in lines

        trips = self._lines("round_trip") | self._lines("shared_operand")
        if not self._lines("round_trip"):
            advice = (
                "The tensor cores read their second operand from there. Load it in its final shape, so that it is "
                "copied straight there. If the first operand needs no computing, transpose the product."
            )
        elif self._lines("round_trip") & self._lines("reshape"):
            advice = (
                "The reshape changes which thread holds which element. Build the tile in the product's own shape, or "
                "with tl.join of values that come from one load and constants alone."
            )
        else:
            advice = (
                "To stay in registers, it should be the first operand, and come from one load of the tile's own shape."
            )
        yield from self._instructions(
            "shared_round_trip",
            on(trips),
            "send a computed tile through shared memory on its way to a product",
            advice,
        )
        yield from self._instructions(
            "layout_conversion",
            on(self._lines("conversion") - trips),
            "move a tile between threads, because its layout changes",
            "Give the operands of that line one layout: load vectors as [n] and add the axis afterwards, and avoid "
            "reshapes and transposes of tiles in registers. `convert_layout` in the TTGIR shows both layouts.",
        )
        if serialised := self._lines("serialised"):
            yield finding(
                "serialised_wgmma",
                f"ptxas runs the wgmmas of {self._kernel.name} one at a time, with a wait after each.",
                "Do not read, copy or select an accumulator while its product runs, and keep a product and its wait "
                "on the same side of every branch. Too few registers have the same effect.",
                self._gain_from(lambda section: replace(section, is_serialised=False)),
                (sorted(serialised)[:LINES_NAMED], self._launch.file),
            )
        if self._kernel.spill_bytes:
            yield finding(
                "spills",
                f"{self._kernel.name} spills {self._kernel.spill_bytes} bytes per thread, with "
                f"{self._kernel.registers} registers.",
                "Keep fewer values alive per thread, and index local arrays only with constants, in unrolled loops."
                if self._launch.is_cuda
                else "Use smaller tiles or more warps, and keep fewer tiles alive at once.",
                self._gain_from(lambda section: section.without(lambda each: each.kind == "spill")),
                self._launch.place(lambda each: each.kind == "spill"),
            )

    def _memory(self) -> Iterator[Finding]:
        name, work, is_cuda = self._kernel.name, self._work, self._launch.is_cuda
        loads = self._launch.place(lambda each: each.kind == "load")
        if self._launch.is_gluon or (is_cuda and self._hot.matrix_flops):
            advice = "Copy asynchronously into a ring of buffers, further ahead of the step that is being multiplied."
        elif is_cuda:
            advice = (
                "Keep more bytes in flight: 16-byte loads, several per thread, all issued before the first is used."
            )
        elif self._hot.matrix_flops or self._hot.prefetch_trips:
            advice = "Raise num_stages, or load more per trip, so that loads overlap with the arithmetic."
        else:
            advice = "Load more per trip, or pipeline the loop with tl.range(..., num_stages=3)."
        share = self._gain_from(
            lambda section: replace(section, prefetch_trips=4) if section.trips.max() > 1 else section
        )
        yield finding("latency", f"{name} waits for loads that are issued just before their use.", advice, share, loads)
        moved = sum((s.load_bytes + s.store_bytes) * s.trips.mean() * work.programs for s in work.sections)
        share = self._gain_from(lambda s: replace(s, load_bytes=min(s.load_bytes, 1), store_bytes=0.0))
        if work.wasted_bytes > 0.25 * moved:
            yield finding(
                "uncoalesced",
                f"{work.wasted_bytes / moved:.0%} of the bytes that {name} moves are unused parts of sectors.",
                "Have neighbouring threads touch neighbouring addresses: a warp, not a thread, walks along a row."
                if is_cuda
                else "Make the last axis of each tile the one that is contiguous in memory.",
                share,
                self._launch.place(
                    lambda each: each.kind in ("load", "store") and each.line in self._lines("uncoalesced")
                ),
            )
        elif moved > 1.1 * work.dram_bytes:
            yield finding(
                "cache_traffic",
                f"{name} moves each byte through L2 {moved / max(work.dram_bytes, 1):.1f} times.",
                "Keep what is read again in registers or shared memory."
                if is_cuda
                else "Use larger tiles, or keep on the chip what is read again.",
                share,
                loads,
            )

    def _schedule(self) -> Iterator[Finding]:
        gpu, kernel, work = self._gpu, self._kernel, self._work
        if kernel.occupancy < 1:
            limit = kernel.occupancy_limit
            by_shared = occupancy(gpu, warps=kernel.warps, registers=1, shared_bytes=kernel.shared_bytes)
            if limit == "registers" and by_shared.blocks <= work.blocks_per_sm:
                limit = "both registers and shared memory"
            if "registers" not in limit and "shared" not in limit:
                change = "More warps in each program would fill the SM"
            elif self._launch.is_cuda:
                less = ["fewer registers (__launch_bounds__)"] * ("registers" in limit)
                change = f"With {' and '.join(less + ['less shared memory'] * ('shared' in limit))}, another block fits"
            else:
                stages = "shared" in limit and self._hot.prefetch_trips > 1
                change = f"{'Fewer stages or smaller' if stages else 'Smaller'} tiles would fit another program"
            yield finding(
                "occupancy",
                f"An SM holds {work.blocks_per_sm} of {kernel.name}'s programs ({kernel.occupancy:.0%} of its warps), "
                f"limited by {limit}: {kernel.registers} registers, {kernel.shared_bytes} bytes shared.",
                f"{change}, whose work fills the waits.",
                self._gain(replace(work, blocks_per_sm=work.blocks_per_sm + 1)),
            )
        slots, lengths = gpu.sms * work.blocks_per_sm, self._hot.trips
        if work.programs < gpu.sms:
            advice = "Split the work into more programs: smaller tiles, or the reduction in parts (recipe `split-k`)."
        elif work.programs > slots and lengths[slots:].max(initial=0) > np.median(lengths):
            advice = "Launch the longest programs first."
        elif work.programs <= slots:
            advice = f"Some have more to do. Choose tiles that can be shared evenly among {work.programs} programs."
        else:
            advice = f"Choose tiles whose number is just under a multiple of {gpu.sms}, or make many more of them."
        message = f"The {work.programs} programs of {kernel.name} do not keep all {gpu.sms} SMs busy to the end."
        yield finding("tail", message, advice, (self._now.time_us - self._now.even_us) / self._total_us)
