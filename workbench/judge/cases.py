"""Derives the shapes and values that a candidate is judged on, cheapest first."""

import functools
import itertools
import math
import random
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from workbench.judge.values import KINDS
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


SMALL = Allowance(flops=3e8, elements=6e5)
LONG = Allowance(flops=1e10, elements=3e6)
STRETCH = Allowance(flops=2e11, elements=2**28)
"""The allowance for interpreting a timed shape, when a kernel has code that no smaller case reaches."""
LONGEST_ROW = 2**16


class Cases:
    def __init__(self, problem: Problem, seed: int) -> None:
        self.problem, self._random = problem, random.Random(seed)
        self._outline = functools.cache(lambda sizes: outline(problem, dict(sizes)))
        self.timed_sizes = {axis: max(shape[axis] for shape in problem.shapes) for axis in problem.shapes[0]}
        self._free = sorted(
            (axis for axis in self.timed_sizes if axis not in problem.fixed), key=self.timed_sizes.__getitem__
        )
        # One timed shape for each combination of the fixed axes' values.
        self._bases = list({tuple(shape[axis] for axis in problem.fixed): shape for shape in problem.shapes}.values())
        self.small = self._distinct(self._small())
        self.long = [case for case in self._distinct(self._long()) if case not in self.small]
        self.beyond = self._distinct(self._beyond(1, ("outliers", "rising", "far below")))
        """Cases larger than the timed sizes. A kernel may fail to compile there, but must not be silently wrong."""
        self.far_beyond = self._distinct(self._beyond(5, ("positive",)))
        """Still larger cases, for a kernel with its own path for long rows, so that most of a sum takes that path."""
        self.one_per_shape = list({case.sizes: case for case in self.small if case.values == "given"}.values())

    def outline(self, shape: Shape) -> Outline:
        return self._outline(tuple(shape.items()))

    def affordable(self, shape: Shape, allowance: Allowance) -> bool:
        sketch = self.outline(shape)
        return sketch.counted_flops <= allowance.flops and sketch.elements <= allowance.elements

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
            if all(size > 0 for size in sizes.values()) and self.problem.allows(shape | sizes):
                return shape | sizes
        return None

    @functools.cached_property
    def _nudges(self) -> list[tuple[int, ...]]:
        reach = min(128, int(20_000 ** (1 / max(len(self._free), 1)) / 2)) if self.problem.valid else 0
        nudges = itertools.product(range(-reach, reach + 1), repeat=len(self._free))
        return sorted(nudges, key=lambda each: sum(map(abs, each)))

    def _fit(self, base: Shape, wanted: Shape, allowance: Allowance, spare: str | None = None) -> Shape | None:
        """Shrinks a shape until it is legal and affordable: the axes with small timed sizes first, `spare` last."""
        wanted = {axis: wanted.get(axis, size) for axis, size in base.items()}
        others = [axis for axis in self._free if axis != spare]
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
        for base in self._bases:
            fit = functools.partial(self._fit, base, allowance=SMALL)
            # A kind named twice is drawn twice: new values at the same addresses.
            yield fit(few), ("given", *KINDS)
            yield fit(dict.fromkeys(self._free, 1)), ("given", "redrawn", "huge", "below")
            for axis in self._free:
                yield fit(few | {axis: 1}), ("given", "redrawn")
            yield fit(dict.fromkeys(self._free, 2)), ("given", "redrawn")
            yield fit(some), ("given", "redrawn", "huge", "below", "rising", "outliers")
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
        for base in self._bases:
            others = {axis: 5 + 2 * place for place, axis in enumerate(self._free)}
            for axis in self._free:
                fit = functools.partial(self._fit, base, allowance=LONG, spare=axis)
                longest = fit(others | {axis: self.timed_sizes[axis]})
                if longest:
                    yield fit(others | {axis: int(longest[axis] * 0.3) | 1}), ("outliers", "rising")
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

    @staticmethod
    def _distinct(plan: Iterator[tuple[Shape | None, tuple[str, ...]]]) -> list[Case]:
        cases = (
            Case(tuple(shape.items()), kind, kinds[:place].count(kind))
            for shape, kinds in plan
            for place, kind in enumerate(kinds)
            if shape
        )
        return list(dict.fromkeys(cases))
