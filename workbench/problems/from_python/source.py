"""Turns Python objects into source text: a function as it was written, with all that it refers to."""

import ast
import inspect
import math
import site
import symtable
import sys
import sysconfig
import textwrap
import types
from collections.abc import Iterator
from typing import Any

import torch

_FUTURE = "from __future__ import annotations"
_PUBLIC_HOMES = ("torch", "torch.nn.functional", "torch.special", "torch.linalg")
_LIBRARIES = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())


class NoSource(Exception):
    """An object cannot be written as source text. The message says which, and why."""


class FunctionSource:
    """The imports and definitions of a file that is being put together."""

    def __init__(self, *reserved: str) -> None:
        self._imports = {"import torch"}
        self._parts: list[str] = []
        self._bound: dict[str, Any] = {"torch": torch, **dict.fromkeys(reserved, NotImplemented)}

    @property
    def text(self) -> str:
        imports = sorted(self._imports, key=lambda line: (line != _FUTURE, line))
        return "\n\n\n".join(["\n".join(imports) + "\n\nfrom workbench import Problem", *self._parts])

    def add(self, text: str) -> None:
        self._parts.append(text.strip("\n"))

    def bind(self, name: str, value: Any) -> None:
        """Makes `name` mean `value` in the file."""
        if name in self._bound:
            if self._bound[name] is not value:
                raise NoSource(f"the name `{name}` stands for two things")
            return
        self._bound[name] = value
        if isinstance(value, types.ModuleType) and _is_library(value.__name__):
            self._imports.add(f"import {value.__name__}" + (f" as {name}" if name != value.__name__ else ""))
        elif _is_own_function(value) and value.__name__ == name:
            self.add(self._written(value))
        else:
            self.add(f"{name} = {self.expression(value)}")

    def expression(self, value: Any) -> str:
        if type(value) is float and not math.isfinite(value):
            return f'float("{value}")'
        if value is None or type(value) in (bool, int, float, str, torch.dtype):
            return repr(value)
        if type(value) in (list, tuple, torch.Size):
            items = ", ".join(map(self.expression, value))
            return f"[{items}]" if type(value) is list else f"({items}{',' * (len(value) == 1)})"
        if type(value) is dict:
            return "{" + ", ".join(f"{self.expression(k)}: {self.expression(v)}" for k, v in value.items()) + "}"
        if _is_own_function(value):
            if value.__name__ == "<lambda>":
                return f"({self._written(value)})"
            self.bind(value.__name__, value)
            return value.__name__
        name = getattr(value, "__name__", "")
        for home in (*_PUBLIC_HOMES, getattr(value, "__module__", None) or ""):
            if _is_library(home) and vars(sys.modules[home]).get(name, NotImplemented) is value:
                self.bind(top := home.partition(".")[0], sys.modules[top])
                if home not in _PUBLIC_HOMES:
                    self._imports.add(f"import {home}")
                return f"{home}.{name}"
        raise NoSource(f"it refers to a {type(value).__name__}")

    def _written(self, function: types.FunctionType) -> str:
        text = _text_of(function)
        try:
            tree, scope = ast.parse(text), symtable.symtable(f"{_FUTURE}\n{text}", "", "exec")
        except SyntaxError:
            raise NoSource(f"`{function.__name__}` does not stand on its own") from None
        for node in ast.walk(tree):
            if isinstance(node, ast.Import | ast.ImportFrom) and not all(map(_is_library, _imported_by(node))):
                raise NoSource(f"`{function.__name__}` imports a module that is not installed")
        if function.__annotations__:
            self._imports.add(_FUTURE)
        visible = function.__globals__ | dict(inspect.getclosurevars(function).nonlocals)
        for name in dict.fromkeys(_outer_names(scope)):
            if name in visible:
                self.bind(name, visible[name])
        return text


def _is_library(module: str) -> bool:
    """Returns whether a module can be imported wherever the same packages are installed."""
    top = module.partition(".")[0]
    if module not in sys.modules or top == "__main__":
        return False
    file = getattr(sys.modules.get(top), "__file__", None) or ""
    return top in ("torch", *sys.stdlib_module_names) or file.startswith(_LIBRARIES)


def _is_own_function(value: Any) -> bool:
    return isinstance(value, types.FunctionType) and not _is_library(value.__module__ or "")


def _imported_by(node: ast.Import | ast.ImportFrom) -> list[str]:
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    return ["." * node.level + (node.module or "")]


def _outer_names(scope: symtable.SymbolTable) -> Iterator[str]:
    yield from (each.get_name() for each in scope.get_symbols() if each.is_global() and each.is_referenced())
    for child in scope.get_children():
        yield from _outer_names(child)


def _text_of(function: types.FunctionType) -> str:
    """Returns a function's source, after checking it against the code object: the file may have been edited since."""
    code = function.__code__
    try:
        whole = "".join(inspect.findsource(code)[0])
        tree = ast.parse(whole)
        compiled = compile(whole, "", "exec", dont_inherit=True, flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    except (OSError, SyntaxError):
        raise NoSource(f"the source of `{function.__name__}` is not to be found") from None
    places = [(line, column) for line, _, column, end in code.co_positions() if line and column is not None and end]
    nodes = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.Lambda)]
    nodes = [node for node in nodes if node.lineno == code.co_firstlineno]  # Decorated functions start earlier.
    if len(nodes) > 1:
        nodes = [node for node in nodes if places and all(_holds(node, place) for place in places)][-1:]
    if not nodes or hasattr(function, "__wrapped__") or _essence(code) not in map(_essence, _codes_in(compiled)):
        raise NoSource(f"`{function.__name__}` is decorated, or its file has changed")
    if isinstance(nodes[0], ast.Lambda):
        return ast.unparse(nodes[0])
    return textwrap.dedent(ast.get_source_segment(whole, nodes[0], padded=True) or "")


def _holds(node: ast.FunctionDef | ast.Lambda, place: tuple[int, int]) -> bool:
    return (node.lineno, node.col_offset) <= place < (node.end_lineno or 0, node.end_col_offset or 0)


def _codes_in(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes_in(constant)


def _essence(code: types.CodeType) -> tuple:
    """Returns what identifies a code object, without bytecode, which differs when a notebook compiles by statement."""
    constants = [_essence(each) if isinstance(each, types.CodeType) else each for each in code.co_consts]
    return code.co_name, code.co_firstlineno, code.co_names, code.co_varnames, constants
