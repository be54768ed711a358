"""Gives a module another `forward`, after checking that its code and its settings are those that were tuned."""

import ast
import functools
import hashlib
import inspect
import operator
import textwrap
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch

SIMPLE = (type(None), bool, int, float, str, torch.dtype)


def forward_of(module: torch.nn.Module) -> Any:
    """Returns the function that a module's class defines as `forward`, without its decorators."""
    return inspect.unwrap(type(module).forward)


def role_of(path: str) -> str:
    """Returns the name under which a module's parent holds it, which is the same in every layer."""
    return next((name for name in reversed(path.split(".")) if not name.isdigit()), "")


@functools.cache
def digest(function: Any, *, is_host: bool = False) -> str:
    """Returns a hash of a function's code and of the functions of its own file that it calls.

    Comments do not count. PyTorch's functions count by their names, but for a forward that is itself rewritten.
    """
    texts, left = {}, [function]
    while left:
        each = left.pop()
        is_read = is_host and each is function
        if not inspect.isfunction(each) or (str(each.__module__).partition(".")[0] == "torch" and not is_read):
            texts[each] = getattr(each, "__qualname__", type(each).__qualname__)
        elif each not in texts:
            try:
                texts[each] = ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(each))))
            except (OSError, SyntaxError):
                texts[each] = each.__code__.co_code.hex()
            named = (
                inspect.unwrap(found)
                for name in each.__code__.co_names
                if callable(found := each.__globals__.get(name))
            )
            left += [found for found in named if inspect.isfunction(found) and found.__module__ == each.__module__]
    return hashlib.sha256(repr(sorted(texts.values())).encode()).hexdigest()[:16]


def fingerprint(module: torch.nn.Module, paths: Sequence[str]) -> str:
    """Returns a hash of what these attributes of a module hold, but for the values of tensors."""

    within = set[torch.nn.Module]()

    def described(value: Any) -> Any:
        if isinstance(value, torch.nn.Module):
            within.add(value)
            settings = {
                name: each
                for name, each in vars(value).items()
                if name[0] != "_" and name not in ("training", "forward")
            }
            parts = settings | dict(value.named_children()) | dict(value.named_parameters(recurse=False))
            return digest(forward_of(value)), sorted((name, described(each)) for name, each in parts.items())
        if isinstance(value, tuple | list):
            return list(map(described, value))
        if isinstance(value, functools.partial):
            return described([value.func, value.args, sorted(value.keywords.items())])
        if inspect.isroutine(value):
            owner = getattr(value, "__self__", None)  # A method may read any of its module's settings.
            is_method = isinstance(owner, torch.nn.Module) and owner not in within
            return digest(getattr(value, "__func__", value)), is_method and described(owner)
        return repr(value) if isinstance(value, SIMPLE) else "tensor" if torch.is_tensor(value) else ""

    found = []
    for path in paths:
        try:
            found.append(described(operator.attrgetter(path)(module)))
        except AttributeError:
            found.append("absent")
    return hashlib.sha256(repr(found).encode()).hexdigest()[:16]


def rewritten(module: torch.nn.Module, source: str, file: str, sites: Sequence[Any]) -> Callable[..., Any]:
    """Returns the `forward` that `source` makes, with the original's globals, defaults and decorators."""
    original = forward_of(module)
    (code,) = (each for each in compile(source, file, "exec").co_consts if isinstance(each, types.CodeType))
    enclosed = [cell.cell_contents for cell in original.__closure__ or ()]
    new = types.FunctionType(code, original.__globals__)(tuple(sites), *enclosed)
    new.__defaults__, new.__kwdefaults__ = original.__defaults__, original.__kwdefaults__
    new.__annotations__, new.__doc__ = original.__annotations__, original.__doc__
    return _decorated_like(type(module).forward, new)


def _decorated_like(wrapper: Any, innermost: Any) -> Any:
    if not hasattr(wrapper, "__wrapped__"):
        return innermost
    inner, cells = _decorated_like(wrapper.__wrapped__, innermost), getattr(wrapper, "__closure__", None) or ()
    if not any(cell.cell_contents is wrapper.__wrapped__ for cell in cells):
        raise LookupError("its forward has a decorator that cannot be put on another function")
    closure = tuple(types.CellType(inner) if cell.cell_contents is wrapper.__wrapped__ else cell for cell in cells)
    copy = types.FunctionType(wrapper.__code__, wrapper.__globals__, None, wrapper.__defaults__, closure)
    copy.__kwdefaults__ = wrapper.__kwdefaults__
    functools.update_wrapper(copy, wrapper).__wrapped__ = inner
    return copy


class Patches:
    """The modules that have been given a forward of their own. Their classes and their tensors are not touched."""

    def __init__(self) -> None:
        self._patched: list[tuple[torch.nn.Module, Any]] = []

    def __len__(self) -> int:
        return len(self._patched)

    def put(self, module: torch.nn.Module, forward: Callable[..., Any]) -> None:
        if "forward" in vars(module):
            raise LookupError("something else has already replaced its forward")
        module.forward = types.MethodType(forward, module)
        self._patched.append((module, module.forward))

    def remove(self) -> None:
        while self._patched:
            module, forward = self._patched.pop()
            if vars(module).get("forward") is forward:
                del module.forward
