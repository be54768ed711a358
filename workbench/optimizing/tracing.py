"""Runs a chain once, and writes down its operators as lines of PyTorch, with autocast's casts spelt out."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, is_tensor_method_or_property, resolve_name

from workbench.optimizing import operators
from workbench.optimizing.runtime.patching import SIMPLE
from workbench.optimizing.steps import tensors_in

LARGEST_EPSILON = 1e-3
_CASTS = ("to", "float", "half", "bfloat16", "type", "type_as")


class Untraceable(Exception):
    """No problem can be written for a chain. The message says why."""


@dataclass
class Source:
    """A tensor that a chain reads: which of the site's values holds it, and under which attributes or indices."""

    value: int
    path: list[str | int]
    tensor: torch.Tensor

    @property
    def is_weight(self) -> bool:
        return isinstance(self.tensor, torch.nn.Parameter) or any(isinstance(each, str) for each in self.path)


@dataclass
class Trace:
    sources: list[Source] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)
    """Assignments to `v1`, `v2` and so on. `{0}` stands for the first source."""
    operators: list[str] = field(default_factory=list)
    """The names of the operators that launch a kernel."""
    numbers: list[float] = field(default_factory=list)
    """The epsilons, which become arguments, so that one kernel serves every model's."""
    results: list[str] = field(default_factory=list)
    returns: list[int] = field(default_factory=list)
    """The place in `results` of each value that the chain assigns."""

    @property
    def number_names(self) -> list[str]:
        return [f"eps_{place + 1}" if place else "eps" for place in range(len(self.numbers))]


class _OperatorWriter(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.trace, self.names, self.made = Trace(), dict[int, str](), list[torch.Tensor]()
        self.outer: list[torch.Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, operators.name_of(func)
        result = func(*args, **kwargs)
        nature = operators.nature(func, args, kwargs, result)
        if nature in ("opaque", "writes"):
            raise Untraceable(f"it calls `{name}`, which a kernel cannot take in")
        given, made = tensors_in((args, kwargs)), tensors_in(result)
        if nature == "nothing" or result is given[0]:
            return result
        if name in _CASTS:
            text = f"{self._text(args[0])}.to({result.dtype})"
        elif name in ("view", "reshape", "expand"):
            text = self._reshaped(name, args[0], result)
        else:
            text = self._call(func, args, kwargs, given, made[0])
        for each in made:
            self.made.append(each)
            self.names[id(each)] = f"v{len(self.made)}"
        targets = ", ".join(self.names[id(each)] for each in made)
        self.trace.lines.append(f"{targets if torch.is_tensor(result) else f'[{targets}]'} = {text}")
        self.trace.operators += [name] * (nature == "fusable")
        return result

    def _reshaped(self, name: str, tensor: torch.Tensor, result: torch.Tensor) -> str:
        """Takes the leading sizes that stay as they are from the tensor, so that the line holds for other batches."""
        pairs = zip(tensor.shape, result.shape, strict=False)
        kept = next((at for at, (old, new) in enumerate(pairs) if old != new), min(tensor.dim(), result.dim()))
        sizes = [f"*{self._text(tensor)}.shape[:{kept}]"] * bool(kept) + [str(each) for each in result.shape[kept:]]
        return f"{self._text(tensor)}.{'expand' if name == 'expand' else 'reshape'}({', '.join(sizes)})"

    def _call(self, func: Any, args: tuple, kwargs: dict, given: list[torch.Tensor], made: torch.Tensor) -> str:
        dtypes = {each.dtype for each in given if each.dim()} or {made.dtype}
        wide = functools.reduce(torch.promote_types, dtypes, made.dtype)
        promotes = len(dtypes) == 1 or "norm" not in func.__name__
        is_implicit = promotes and functools.reduce(torch.promote_types, dtypes) == made.dtype
        cast = None if is_implicit or "dtype" in kwargs else wide
        texts = [self._text(each, cast) for each in args]
        texts += [f"{key}={self._text(each, cast)}" for key, each in kwargs.items() if key not in ("inplace", "out")]
        if func is torch.Tensor.__getitem__:
            return f"{texts[0]}[{texts[1].strip('()')}]"
        if is_tensor_method_or_property(func):
            text = f"{texts[0]}.{func.__name__}({', '.join(texts[1:])})"
        else:
            text = f"{resolve_name(func)}({', '.join(texts)})"
        return text + f".to({made.dtype})" * bool(cast and cast != made.dtype)

    def _text(self, value: Any, cast: torch.dtype | None = None) -> str:
        if isinstance(value, torch.Tensor):
            if id(value) not in self.names:
                self.names[id(value)] = f"{{s{len(self.outer)}}}"
                self.outer.append(value)
            return self.names[id(value)] + f".to({cast})" * bool(cast and value.dtype != cast)
        if isinstance(value, tuple | list):
            return f"({', '.join(self._text(each, cast) for each in value)}{',' * (len(value) == 1)})"
        if isinstance(value, slice):
            parts = (value.start, value.stop, *[value.step] * (value.step is not None))
            return ":".join("" if each is None else self._text(each) for each in parts)
        if isinstance(value, float) and 0 < value <= LARGEST_EPSILON:
            self.trace.numbers += [value] * (value not in self.trace.numbers)
            return self.trace.number_names[self.trace.numbers.index(value)]
        if value is not ... and not isinstance(value, SIMPLE):
            raise Untraceable(f"it gives PyTorch a {type(value).__name__}")
        return "..." if value is ... else {"inf": "torch.inf", "-inf": "-torch.inf"}.get(repr(value), repr(value))


def trace(chain: Callable[..., tuple], values: tuple) -> Trace:
    """Raises Untraceable. Activations come before weights, and among them those with more axes first."""
    with torch.no_grad(), _OperatorWriter() as tracer:
        assigned = chain(*values)
    found, held = tracer.trace, {id(each.tensor): each for each in reversed(list(_held(values)))}
    if any(id(each) not in held for each in tracer.outer):
        raise Untraceable("it reads a tensor that is neither its argument nor its module's")
    results = [each for each in tracer.made if any(each is other for other in assigned)]
    storages = [each.untyped_storage().data_ptr() for each in results]
    is_shared = {each.untyped_storage().data_ptr() for each in tracer.outer}.intersection(storages)
    if len({id(each) for each in assigned}) != len(set(storages)) or is_shared:
        raise Untraceable("one of its results is a view, or no tensor")
    found.sources = sorted((held[id(each)] for each in tracer.outer), key=lambda it: (it.is_weight, -it.tensor.dim()))
    places = {tracer.names[id(each.tensor)].strip("{}"): f"{{{at}}}" for at, each in enumerate(found.sources)}
    found.lines = [line.format(**places) for line in found.lines]
    found.results = [tracer.names[id(each)] for each in results]
    found.returns = [found.results.index(tracer.names[id(each)]) for each in assigned]
    return found


def _held(values: tuple) -> Iterator[Source]:
    for place, value in enumerate(values):
        found: list[tuple[list, Any]] = [([], value)]
        if isinstance(value, tuple | list):
            found = [([index], each) for index, each in enumerate(value)]
        elif isinstance(value, torch.nn.Module):
            found = [
                ([*filter(None, path.split(".")), name], each)
                for path, module in value.named_modules()
                for name, each in (vars(module) | module._buffers | module._parameters).items()
            ]
        yield from (Source(place, path, each) for path, each in found if isinstance(each, torch.Tensor))
