"""Turns a trace into a region that holds for other batch sizes and lengths, and says how a site calls its kernel.

Three layouts are tried, the most general first: the leading axes flattened into rows, each leading axis free, and all
sizes fixed. One is taken only if its text gives what the model's own statements give, at sizes that were not traced.
"""

import contextlib
import keyword
import re
from collections.abc import Callable
from typing import Any

import networkx
import torch

from workbench.optimizing.regions import Argument, Region, name_for
from workbench.optimizing.runtime.kernels import Kernel
from workbench.optimizing.runtime.sites import Use
from workbench.optimizing.tracing import Source, Trace, Untraceable

Axes = list[list[str | int]]
"""For each source, the axis of each of its dimensions, in the model's order."""
Slot = tuple[int, int]
_UNLIKELY_SIZE = 10_007
_POSITIVE = "torch.rand({}) + 0.5"


def generalised(trace: Trace, chain: Callable[..., tuple], values: tuple, names: list[str]) -> tuple[Region, dict]:
    """Returns the region, and the parts of a Use's spec that say how its tensors are laid out. Raises Untraceable."""
    arguments = _argument_names(trace, names)
    for layout in (_rows, _free_axes, _fixed_axes):
        with contextlib.suppress(RuntimeError, IndexError, ValueError, AssertionError), torch.no_grad():
            axes, fixed = layout(trace, arguments)
            return _checked(trace, chain, values, arguments, axes, fixed, is_flattened=layout is _rows)
    raise Untraceable("its operators, written down, do not give what it gives")


def _argument_names(trace: Trace, names: list[str]) -> list[str]:
    found: list[str] = []
    for source in trace.sources:
        name = next((each for each in reversed(source.path) if isinstance(each, str)), names[source.value]).strip("_")
        is_taken = re.fullmatch(r"v\d+|eps(_\d+)?|torch|rows|batch|cols(_\d+)?", name) or keyword.iskeyword(name)
        name = "x" if is_taken or not (name.isidentifier() and name.isascii()) else name
        found.append(f"{name}{len(found) + 1}" if name in found else name)
    return found


def _order(tensor: torch.Tensor) -> list[int]:
    """Returns a tensor's dimensions in the order in which they lie in memory."""
    if 0 in tensor.stride() or (tensor.dim() and tensor.stride(-1) != 1 and tensor.shape[-1] == 1):
        return list(range(tensor.dim()))
    return sorted(range(tensor.dim()), key=lambda dim: -tensor.stride()[dim])


def _named(size: int, fixed: dict[str, int]) -> str | int:
    """Returns the fixed axis of this size, which is added if it is new."""
    if size != 1 and size not in fixed.values():
        fixed[f"cols_{len(fixed) + 1}" if fixed else "cols"] = size
    return next((axis for axis, each in fixed.items() if each == size), 1)


def _rows(trace: Trace, names: list[str]) -> tuple[Axes, dict[str, int]]:
    axes: Axes = []
    fixed, first = dict[str, int](), trace.sources[0].tensor
    for each in trace.sources:
        tensor = each.tensor
        is_alike = tensor.shape[:-1] == first.shape[:-1] and _order(tensor) == list(range(tensor.dim()))
        if not (tensor.dim() < 2 if each.is_weight else tensor.dim() > 1 and is_alike):
            raise ValueError("The tensors have no common rows.")
        leading = [f"leading_{dim}" for dim in range(tensor.dim() - 1)]
        axes.append([*leading, *(_named(size, fixed) for size in tensor.shape[-1:])])
    return axes, fixed


def _fixed_axes(trace: Trace, names: list[str]) -> tuple[Axes, dict[str, int]]:
    fixed: dict[str, int] = {}
    return [[_named(size, fixed) for size in each.tensor.shape] for each in trace.sources], fixed


def _free_axes(trace: Trace, names: list[str]) -> tuple[Axes, dict[str, int]]:
    """Two dimensions are one axis if they reach the same dimension of some value. Sizes alone could match by chance."""
    sizes = {
        (at, dim): size for at, each in enumerate(trace.sources) for dim, size in enumerate(each.tensor.shape[:-1])
    }
    graph = networkx.Graph()
    for slot, size in sizes.items():
        reached, broadcasts = _reached(trace, slot)
        if not broadcasts and len(reached) == 1:  # It goes straight into a concatenation.
            reached += [other for other in sizes if (other[1], sizes[other]) == (slot[1], size)]
        graph.add_edges_from((slot, each) for each in reached)
    axis_of: dict[Slot, str] = {}
    for group in networkx.connected_components(graph):
        slots = sorted(group & sizes.keys())
        largest = max(sizes[each] for each in slots)
        whole = [each for each in slots if sizes[each] == largest]
        if whole := [each for each in whole if largest > 1 or not trace.sources[each[0]].is_weight]:
            at, dim = whole[0]
            name = "batch" if (at, dim) == (0, 0) else f"{names[at]}_{_order(trace.sources[at].tensor).index(dim)}"
            axis_of |= {} if any(trace.sources[at].is_weight for at, _ in whole) else dict.fromkeys(whole, name)
    fixed: dict[str, int] = {}
    shapes = enumerate(each.tensor.shape for each in trace.sources)
    return [[axis_of.get((at, dim)) or _named(n, fixed) for dim, n in enumerate(shape)] for at, shape in shapes], fixed


def _reached(trace: Trace, slot: Slot) -> tuple[list[tuple], bool]:
    """Returns the dimensions of values that get their size from this one, and whether all the lines could be run."""
    names: dict[str, Any] = {"torch": torch, **dict(zip(trace.number_names, trace.numbers, strict=True))}
    for at, each in enumerate(trace.sources):
        leading = [_UNLIKELY_SIZE if (at, dim) == slot else 1 for dim in range(each.tensor.dim() - 1)]
        names[f"v0{at}"] = torch.empty([*leading, *each.tensor.shape[-1:]], dtype=each.tensor.dtype, device="meta")
    ran = 0
    for line in trace.lines:
        with contextlib.suppress(RuntimeError, NameError):
            exec(line.format(*(f"v0{at}" for at in range(len(trace.sources)))), names)
            ran += 1
    shapes = {name: value.shape for name, value in names.items() if isinstance(value, torch.Tensor)}
    found = [(name, dim) for name, shape in shapes.items() for dim, size in enumerate(shape) if size == _UNLIKELY_SIZE]
    return found, ran == len(trace.lines)


def _checked(
    trace: Trace,
    chain: Callable[..., tuple],
    values: tuple,
    names: list[str],
    axes: Axes,
    fixed: dict[str, int],
    *,
    is_flattened: bool,
) -> tuple[Region, dict]:
    free = list(dict.fromkeys(each for own in axes for each in own if isinstance(each, str) and each not in fixed))
    other = _resized(trace.sources, values, axes, fixed | {axis: 2 + at for at, axis in enumerate(free)})
    expected = chain(*other)
    results = [expected[trace.returns.index(place)] for place in range(len(trace.results))]
    lines, arguments, sources = list(trace.lines), [], []
    for at, (source, own) in enumerate(zip(trace.sources, axes, strict=True)):
        order, is_rows = _order(source.tensor), is_flattened and not source.is_weight
        laid_out: list[str | int] = ["rows", own[-1]] if is_rows else [own[dim] for dim in order]
        arguments.append(Argument(names[at], source.tensor.dtype, laid_out))
        lines[:0] = [f"{{{at}}} = {{{at}}}{_permuted(_inverse(order))}"] * (order != sorted(order))
        # A table for a batch of one may come with a larger batch as it is, or with one row for each sequence.
        broadcasts = 0 if at and laid_out[:1] == ["batch"] and len(source.tensor) == 1 else None
        where = {"value": source.value, "path": source.path}
        sources.append(where | {"order": order, "is_flattened": is_rows, "broadcasts": broadcasts})
    orders = list(map(_order, results))
    lines.append(
        "return " + ", ".join(name + _permuted(each) for name, each in zip(trace.results, orders, strict=True))
    )
    name = name_for(trace.operators, sum(not each.is_weight for each in trace.sources))
    region = Region(name, arguments, lines, dict(zip(trace.number_names, trace.numbers, strict=True)), fixed)
    region.results = _result_forms(region, ["rows"] if is_flattened else free)
    spec = {"sources": sources, "returns": trace.returns}
    spec["orders"] = [None if is_flattened else _inverse(each) for each in orders]  # type: ignore[misc]
    use = use_of(region, spec)
    tensors, leading, reason = use.arguments(other)
    if reason or not all(map(_agree, use.values(region.results_for(tensors), leading), expected)):
        raise ValueError("The text differs from the statements.")
    small = region.examples(dict.fromkeys(["rows", *free], 4), "cpu")
    if not all(each.isfinite().all() for each in region.results_for(small)):  # It takes a root or a logarithm.
        for argument in arguments:
            argument.drawn = _POSITIVE
    return region, spec


def use_of(region: Region, spec: dict) -> Use:
    """Returns the runtime's Use with no kernel behind it, for laying out a site's values."""
    learning = [each | {"learns": True} for each in region.spec["arguments"]]
    kernel = Kernel(region.spec | {"arguments": learning}, lambda: region.reference, on_cpu=True)
    return Use({"constants": [], "modules": []} | spec | {"autocast": None}, kernel)


def _resized(sources: list[Source], values: tuple, axes: Axes, sizes: dict[str, int]) -> tuple:
    """A tensor that is no source may lend the chain its dtype, but not its sizes, so it gets others."""
    read = {id(each.tensor) for each in sources}

    def changed(value: Any) -> Any:
        is_unread = torch.is_tensor(value) and id(value) not in read
        return value.new_ones([2 + (size == 2) for size in value.shape]) if is_unread else value

    other = [[*map(changed, each)] if isinstance(each, tuple | list) else changed(each) for each in values]
    for source, own in zip(sources, axes, strict=True):
        if not source.is_weight:
            like, order = source.tensor, _order(source.tensor)
            shape = [sizes.get(own[dim], 1) for dim in order]  # type: ignore[arg-type]
            made = (torch.rand(shape, dtype=like.dtype, device=like.device) + 0.5).permute(_inverse(order))
            if source.path:
                other[source.value][int(source.path[0])] = made
            other = [made if each is like else each for each in other]
    return tuple(other)


def _result_forms(region: Region, free: list[str]) -> list[tuple[list[str | int], torch.dtype]]:
    shape = {axis: _UNLIKELY_SIZE + at for at, axis in enumerate(free)}
    axis_of = {size: axis for axis, size in shape.items()}
    large, small = (region.results_for(region.examples(each, "meta")) for each in (shape, dict.fromkeys(free, 2)))
    forms = []
    for one, other in zip(large, small, strict=True):
        if any(size != fewer and size not in axis_of for size, fewer in zip(one.shape, other.shape, strict=True)):
            raise ValueError("A result's size is computed from a free axis.")
        forms.append(([axis_of.get(size, size) for size in one.shape], one.dtype))
    return forms


def _agree(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return False
    error, size = ((each.double().nan_to_num(0, 0, 0)).norm() for each in (ours - theirs, theirs))
    return bool(error <= 8 * torch.finfo(ours.dtype).eps * size)


def _inverse(order: list[int]) -> list[int]:
    return [order.index(dim) for dim in range(len(order))]


def _permuted(order: list[int]) -> str:
    return f".permute({', '.join(map(str, order))})" * (order != sorted(order))
