"""Finds a function's axes from one example, by trying other sizes on meta tensors."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from workbench.records import Shape

Slot = tuple[str, int]
"""An argument and one of its dimensions."""
MAX_SLOTS_TO_SPLIT = 10
_UNITS = (1, 2, 3, 4, 8, 12, 16, 32, 64, 128, 256)
_PRIMES = (37, 41, 43, 47, 53, 59, 61, 67)


@dataclass
class InferredAxes:
    of_slot: dict[Slot, str]
    """The axis of each (argument, dimension). A dimension of size 1 has none."""
    sizes: Shape
    fixed: list[str] = field(default_factory=list)
    multiple_of: Shape = field(default_factory=dict)
    at_least: Shape = field(default_factory=dict)


def find_axes(reference: Callable[..., Any], examples: dict[str, Any]) -> InferredAxes:
    tensors = {name: each for name, each in examples.items() if isinstance(each, torch.Tensor)}
    slots = {(name, dim): size for name, each in tensors.items() for dim, size in enumerate(each.shape) if size > 1}

    def runs(changed: dict[Slot, int]) -> bool:
        made = {
            name: each.new_empty([changed.get((name, dim), n) for dim, n in enumerate(each.shape)], device="meta")
            for name, each in tensors.items()
        }
        try:
            with torch.device("meta"), torch.no_grad():
                reference(*(examples | made).values())
        except Exception:
            return False
        return True

    probed = runs({})  # A function that needs real values is assumed to allow any size.
    alike = [[slot for slot in slots if slots[slot] == size] for size in dict.fromkeys(slots.values())]
    parts = [part for group in alike for part in (_split(group, slots[group[0]], runs) if probed else [group])]
    groups = {
        "{}_{}".format(*group[0]): group for group in sorted(parts, key=lambda group: list(slots).index(group[0]))
    }
    axes = InferredAxes({slot: axis for axis, group in groups.items() for slot in group}, {})
    axes.sizes = {axis: slots[group[0]] for axis, group in groups.items()}

    # Earlier axes keep odd sizes while later ones are tried, so that a product does not hide one axis's `multiple_of`.
    changed: dict[Slot, int] = {}

    def takes(group: list[Slot], other: int) -> bool:
        return runs(changed | dict.fromkeys(group, other))

    for (axis, group), prime in zip(groups.items() if probed else [], itertools.cycle(_PRIMES)):
        size = axes.sizes[axis]
        units = (unit for unit in _UNITS if size % unit == 0)
        unit = next((unit for unit in units if takes(group, prime * unit) and takes(group, 16 * size + unit)), None)
        if unit is None:
            axes.fixed.append(axis)
            continue
        least = next(other for other in itertools.count(unit, unit) if takes(group, other))
        axes.multiple_of |= {axis: unit} if unit > 1 else {}
        axes.at_least |= {axis: min(least, size)} if least > unit else {}
        changed.update(dict.fromkeys(group, prime * unit))
    return axes


def _split(group: list[Slot], size: int, runs: Callable[[dict[Slot, int]], bool]) -> Iterator[list[Slot]]:
    """Splits equal sizes into several axes if a tensor has that size twice: a square example need not stay square."""
    while len({name for name, _ in group}) < len(group) <= MAX_SLOTS_TO_SPLIT:
        subsets = (each for count in range(1, len(group)) for each in itertools.combinations(group, count))
        part = next((each for each in subsets if runs(dict.fromkeys(each, 2 * size))), None)
        if part is None:
            break
        yield list(part)
        group = [slot for slot in group if slot not in part]
    yield group
