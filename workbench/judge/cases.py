"""Derives the shapes and values that a candidate is judged on, cheapest first."""

import functools
import itertools
import math
import random
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from workbench.judge import masks
from workbench.judge.values import KINDS, MASKED
from workbench.problems.outline import Outline, outline
from workbench.problems.problem import Problem
from workbench.records import Shape
from workbench.text import format_shape


@dataclass(frozen=True)
class Case:
    sizes: tuple[tuple[str, int], ...]
    values: str = "given"
    draw: int = 0

    @property
    def shape(self) -> Shape:
        return dict(self.sizes)

    def at(self, shape: Shape) -> "Case":
        return replace(self, sizes=tuple(shape.items()))

    def __str__(self) -> str:
        return f"{format_shape(self.shape)}, {KINDS[self.values].description}"


@dataclass(frozen=True)
class Allowance:
    """The limit on one case's work. It is counted, not timed, so that a verdict does not depend on the machine."""

    flops: float
    elements: float

    def above(self, least: "Allowance") -> "Allowance":
        """Returns this allowance, widened where the smallest case leaves it no room for other sizes."""
        return Allowance(max(self.flops, 8 * least.flops), max(self.elements, 1.1 * least.elements + self.elements / 4))


SMALL = Allowance(flops=3e8, elements=6e5)
LONG = Allowance(flops=1e10, elements=3e6)
WIDE = Allowance(flops=1e10, elements=1.2e7)
STRETCH = Allowance(flops=2e11, elements=2**28)
"""The allowance for interpreting a timed shape, when a kernel has code that no smaller case reaches."""
IN_ALL = Allowance(flops=4e11, elements=2e8)
"""The allowance for all cases together. It matters where fixed sizes make even the smallest case large."""
FEWEST_CASES = 3
LONGEST_ROW = 2**16


class Outlines:
    """A problem's outline at any shape, which is all that compiling needs."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self._outline = functools.cache(lambda sizes: outline(problem, dict(sizes)))

    def outline(self, shape: Shape) -> Outline:
        return self._outline(tuple(shape.items()))


class Cases(Outlines):
    def __init__(self, problem: Problem, seed: int) -> None:
        super().__init__(problem)
        self._random = random.Random(seed)
        self.timed_sizes = {axis: max(shape[axis] for shape in problem.shapes) for axis in problem.shapes[0]}
        self._free = sorted(
            (axis for axis in self.timed_sizes if axis not in problem.fixed), key=self.timed_sizes.__getitem__
        )
        self._large_bases: list[Shape] = []
        self._bases, self._least = self._find_bases()
        probed = self._fit(self._bases[0], self._ragged(0.35), SMALL) if self._bases else None
        self.maskable = masks.maskable(problem, probed) if probed and self.affordable(probed, LONG) else []
        """The positions of the arguments in which masks of -inf are tried."""
        self.small = self._distinct(self._small())
        self.long = [case for case in self._distinct(self._long()) if case not in self.small]
        self.beyond = self._distinct(self._beyond(1, ("outliers", "rising", "far below", MASKED)))
        """Cases larger than the timed sizes. A kernel may fail to compile there, but must not be silently wrong."""
        self.far_beyond = self._distinct(self._beyond(5, ("positive",)))
        """Still larger cases, for a kernel with its own path for long rows, so that most of a sum takes that path."""
        self.left_out = self._thin()
        """The number of cases that are not tried, because together they would take too long."""
        self.one_per_shape = list({case.sizes: case for case in self.small if case.values == "given"}.values())

    @functools.cached_property
    def wide(self) -> Case | None:
        """A case with as many results as can be afforded, in which a persistent program takes a second tile."""
        shapes = []
        for base, dropped in itertools.product(self._bases[:1], self._free):
            longest = [axis for axis in self._free if axis != dropped][-1:]
            shapes.append(self._fit(base, base | {axis: 32 * base[axis] for axis in longest} | {dropped: 1}, WIDE))
        sizes = {
            tuple(shape.items()): sum(each.numel() for each in self.outline(shape).outputs or [])
            for shape in shapes
            if shape and self.affordable(shape, WIDE)
        }
        return Case(max(sizes, key=sizes.__getitem__)) if sizes else None

    def affordable(self, shape: Shape, allowance: Allowance) -> bool:
        sketch = self.outline(shape)
        return sketch.counted_flops <= allowance.flops and sketch.elements <= allowance.elements

    def is_small(self, shape: Shape) -> bool:
        """Whether a shape is small, or not much larger than the smallest that the problem has."""
        return self.affordable(shape, SMALL.above(self._least))

    def _find_bases(self) -> tuple[list[Shape], Allowance]:
        """Returns a shape for each combination of the fixed axes' values, and the work of the smallest legal shape.

        Combinations that are too large to run are left to the checks at timed shapes, if there are any others.
        """
        problem = self.problem
        listed = (*problem.check_shapes, *problem.shapes)
        bases = list({tuple(shape[axis] for axis in problem.fixed): shape for shape in listed}.values())
        work = {}
        for place, base in enumerate(bases):
            if least := self.legal(base | dict.fromkeys(self._free, 1)):
                work[place] = Allowance(self.outline(least).counted_flops, self.outline(least).elements)
        if not work:
            return bases, Allowance(0, 0)
        least_work = min(work.values(), key=lambda each: each.elements + each.flops / 500)
        room = SMALL.above(least_work)
        fitting = [place for place, each in work.items() if each.flops <= room.flops and each.elements <= room.elements]
        self._large_bases = [base for place, base in enumerate(bases) if place not in fitting]
        return [bases[place] for place in fitting], least_work

    def _thin(self) -> int:
        """Keeps evenly spaced cases, as many as IN_ALL has room for. Returns how many it leaves out."""
        every = [*self.small, *self.long, *self.beyond]
        ours = [case for case in every if case.shape not in self.problem.check_shapes or case in self.small]
        sketches = [self.outline(case.shape) for case in ours]
        excess = max(
            sum(each.counted_flops for each in sketches) / IN_ALL.flops,
            sum(each.elements for each in sketches) / IN_ALL.elements,
        )
        if excess <= 1 or len(ours) <= FEWEST_CASES:
            return 0
        count = max(FEWEST_CASES, int(len(ours) / excess))
        # The first two show stale results, since they have new values at the same addresses.
        kept = {*ours[:2], *(ours[len(ours) * step // (count - 1)] for step in range(1, count - 1))}
        self.small, self.long, self.beyond = (
            [case for case in each if case in kept or case not in ours] for each in (self.small, self.long, self.beyond)
        )
        self.far_beyond = []
        return len(ours) - len(kept)

    def legal(self, shape: Shape) -> Shape | None:
        """Returns the nearest shape that the problem allows, or None if there is none nearby."""
        units = [self.problem.multiple_of.get(axis, 1) for axis in self._free]
        wanted = [max(shape[axis], self.problem.at_least.get(axis, 1)) for axis in self._free]
        steps = [math.ceil(size / unit) for size, unit in zip(wanted, units, strict=True)]
        for nudges in self._nudges:
            sizes = {
                axis: (step + nudge) * unit
                for axis, step, nudge, unit in zip(self._free, steps, nudges, units, strict=True)
            }
            sizes = self._within_bounds(shape | sizes)
            if all(size > 0 for size in sizes.values()) and self.problem.allows(shape | sizes):
                return shape | sizes
        return None

    def _within_bounds(self, shape: Shape) -> Shape:
        """Meets `at_most`, by raising the axis that bounds another if it is free, and else by lowering the other."""
        for axis, bound in self.problem.at_most.items():
            if isinstance(bound, str) and bound in self._free:
                unit = self.problem.multiple_of.get(bound, 1)
                shape[bound] = max(shape[bound], math.ceil(shape[axis] / unit) * unit)
            elif axis in self._free:
                unit = self.problem.multiple_of.get(axis, 1)
                shape[axis] = min(shape[axis], self.problem.most(axis, shape) // unit * unit)
        return shape

    @functools.cached_property
    def _nudges(self) -> list[tuple[int, ...]]:
        reach = min(128, int(20_000 ** (1 / max(len(self._free), 1)) / 2)) if self.problem.valid else 0
        nudges = itertools.product(range(-reach, reach + 1), repeat=len(self._free))
        return sorted(nudges, key=lambda each: sum(map(abs, each)))

    def _fit(self, base: Shape, wanted: Shape, allowance: Allowance, spare: str | None = None) -> Shape | None:
        """Shrinks a shape until it is legal and affordable: the axes with small timed sizes first, `spare` last."""
        wanted = {axis: wanted.get(axis, size) for axis, size in base.items()}
        others, allowance = [axis for axis in self._free if axis != spare], allowance.above(self._least)
        while (shape := self.legal(self._above_the_least(wanted))) is None or not self.affordable(shape, allowance):
            order = [(axis, 3) for axis in others] + [(axis, 1) for axis in (*others, spare) if axis]
            axis = next((axis for axis, least in order if wanted[axis] > least), None)
            if axis is None:
                return shape
            wanted[axis] = wanted[axis] // 2 | wanted[axis] % 2 if wanted[axis] > 3 else wanted[axis] - 1
        return shape

    def _above_the_least(self, shape: Shape) -> Shape:
        """Offsets small sizes by `at_least`, so that a sliding window's output length varies as the sizes would."""
        least = {axis: self.problem.at_least.get(axis, 1) for axis in self._free}
        return shape | {
            axis: max(shape[axis], min(shape[axis] + least[axis] - 1, self.timed_sizes[axis])) for axis in self._free
        }

    def _ragged(self, power: float, *, reverse: bool = False) -> Shape:
        """Returns odd sizes, all different, each near its timed size raised to `power`."""
        sizes: Shape = {}
        for axis in reversed(self._free) if reverse else self._free:
            size = max(3, int(self.timed_sizes[axis] ** power) | 1)
            while size in sizes.values():
                size += 2 + size // 8 * 2
            sizes[axis] = size
        return sizes

    def _small(self) -> Iterator[tuple[Shape | None, tuple[str, ...]]]:
        few, some = self._ragged(0.35), self._ragged(0.62, reverse=True)
        # Small sizes would all be rounded up to one unit of a large `multiple_of`, such as one channel in each group.
        units = {axis: min(3 * self.problem.multiple_of.get(axis, 1), self.timed_sizes[axis]) for axis in some}
        some = {axis: max(size, units[axis]) for axis, size in some.items()}
        for base in self._bases:
            fit = functools.partial(self._fit, base, allowance=SMALL)
            # A kind named twice is drawn twice: new values at the same addresses.
            yield fit(few), ("given", *KINDS)
            yield fit(dict.fromkeys(self._free, 1)), ("given", "redrawn", "huge", "below")
            for axis in self._free:
                yield fit(few | {axis: 1}), ("given", "redrawn")
            yield fit(dict.fromkeys(self._free, 2)), ("given", "redrawn")
            yield fit(some), ("given", "redrawn", "huge", "below", "rising", "outliers", MASKED)
            yield fit({axis: 2 ** math.ceil(math.log2(size)) for axis, size in some.items()}), ("given", "redrawn")
            for _ in range(3):
                sizes = {
                    axis: round(self.timed_sizes[axis] ** self._random.uniform(0.2, 0.8)) + 1 for axis in self._free
                }
                yield fit(sizes), ("given", "redrawn")

    def _long(self) -> Iterator[tuple[Shape | None, tuple[str, ...]]]:
        # A 16-bit output's budget has room for float32 errors that add up. A correct float32 sum would exceed its own.
        summed = "alike" if self.problem.dtype.itemsize == 2 else "positive"
        for shape in self.problem.check_shapes:
            yield shape, ("given", "redrawn")
        for base in self._large_bases:
            least = self._fit(base, self._ragged(0.35), LONG)
            yield least if least and self.affordable(least, LONG.above(self._least)) else None, ("given", "redrawn")
        for base in self._bases:
            others = {axis: 5 + 2 * place for place, axis in enumerate(self._free)}
            for axis in self._free:
                fit = functools.partial(self._fit, base, allowance=LONG, spare=axis)
                longest = fit(others | {axis: self.timed_sizes[axis]})
                if longest:
                    yield fit(others | {axis: int(longest[axis] * 0.3) | 1}), ("outliers", "rising", MASKED)
                    yield longest, ("given", summed)
                    yield fit(longest | {axis: longest[axis] + 1}), ("small",)
        for shape in self.problem.shapes:
            if self.affordable(shape, LONG):
                yield shape, ("given",)

    def _beyond(self, times: int, kinds: tuple[str, ...]) -> Iterator[tuple[Shape | None, tuple[str, ...]]]:
        """Yields rows far longer than the timed ones, which take a kernel's path for rows that do not fit on chip."""
        for base in self._bases:
            few = self.legal(base | dict.fromkeys(self._free, 3))
            for axis in self._free if few else []:
                timed = self.timed_sizes[axis]
                ragged = int(1.13 * times * max(2 * timed, min(8 * timed, LONGEST_ROW))) | 1
                one_in_the_last_tile = 2 ** int(math.log2(ragged)) + 1
                for size, values in ((ragged, kinds), (one_in_the_last_tile, ("outliers",))):
                    shape = few and self.legal(few | {axis: size})
                    if few and shape and self._widths(shape) != self._widths(few) and self.affordable(shape, LONG):
                        yield shape, values

    def _widths(self, shape: Shape) -> list[int]:
        tensors = [each for each in self.outline(shape).inputs if isinstance(each, torch.Tensor)]
        return [each.shape[-1] for each in tensors if each.is_floating_point() and each.dim() > 1]

    def _distinct(self, plan: Iterator[tuple[Shape | None, tuple[str, ...]]]) -> list[Case]:
        cases = (
            Case(tuple(shape.items()), kind, kinds[:place].count(kind))
            for shape, kinds in plan
            for place, kind in enumerate(kinds)
            if shape and (kind != MASKED or self.maskable)
        )
        return list(dict.fromkeys(cases))
