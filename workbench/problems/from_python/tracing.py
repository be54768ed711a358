"""Writes source text for an nn.Module, or for a callable that has no source, by tracing it with torch.fx.

torch.fx records calls as they were written, with sizes and dtypes left symbolic, so the text also holds for the other
inputs that an export falls back on. Where the code branches on a size, the text asserts the branch that it took.
"""

import builtins
import contextlib
import functools
import math
import operator
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch.overrides import TorchFunctionMode, is_tensor_method_or_property
from torch.utils._pytree import tree_leaves

from workbench.problems.from_python.source import FunctionSource, NoSource
from workbench.problems.problem import to_meta

_IN_PLACE = ("iadd", "isub", "imul", "itruediv", "ifloordiv", "ipow", "iand", "ior", "ixor", "setitem")
_REFUSE_PROXIES = {
    (module, name): getattr(module, name)
    for module, names in ((torch, "finfo iinfo empty zeros ones full"), (math, "sqrt log log2 pow"))
    for name in names.split()
}


class _Proxy(fx.Proxy):
    tracer: "_Tracer"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return _Attribute(self, name)

    def __bool__(self) -> bool:
        return self.tracer.pin(self, bool)

    def __index__(self) -> int:
        return self.tracer.pin(self, operator.index)

    def __int__(self) -> int:
        return int(self.__float__())

    def __float__(self) -> float:
        return float(self.tracer.pin(self, lambda value: value + 0))

    def __len__(self) -> int:
        return self.tracer.pin(self.tracer.record(len, self), operator.index)

    def __iter__(self) -> Iterator[Any]:
        return (self.tracer.record(operator.getitem, self, place) for place in range(len(self)))


class _Attribute(fx.proxy.Attribute, _Proxy):
    pass


for _name in _IN_PLACE:  # Without these, `x += y` would be recorded as `x + y`.
    setattr(_Proxy, f"__{_name}__", lambda *args, name=_name: args[0].tracer.record(getattr(operator, name), *args))


class _Tracer(fx.proxy.GraphAppendingTracer):
    def __init__(self, examples: Sequence[Any]) -> None:
        super().__init__(fx.Graph())
        self.examples, self.recording = examples, False

    def proxy(self, node: fx.Node) -> _Proxy:
        return _Proxy(node, self)

    def create_arg(self, a: Any) -> Any:
        if isinstance(a, torch.Tensor):
            raise NoSource(f"it uses a tensor of the sizes {list(a.shape)} from outside. Pass that as an argument")
        return super().create_arg(a)

    def record(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if is_tensor_method_or_property(function):
            return self.create_proxy("call_method", function.__name__, args, kwargs)
        return self.create_proxy("call_function", function, args, kwargs)

    @contextlib.contextmanager
    def switched(self, *, on: bool) -> Iterator[None]:
        def switch(on: bool) -> None:
            self.recording = on
            for (module, name), function in _REFUSE_PROXIES.items():
                setattr(module, name, functools.partial(self._record_if_symbolic, function) if on else function)

        try:
            switch(on)
            yield
        finally:
            switch(not on)

    def _record_if_symbolic(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        symbolic = any(isinstance(each, fx.Proxy) for each in tree_leaves(args))
        return self.record(function, *args, **kwargs) if symbolic else function(*args, **kwargs)

    def pin(self, proxy: Any, convert: Callable[[Any], Any]) -> Any:
        """Returns the example's value where Python needs a concrete one, and records an assertion that it holds."""
        node, interpreter = proxy.node, fx.Interpreter(torch.nn.Module(), False, self.graph)
        interpreter.extra_traceback = False
        with self.switched(on=False), torch.device("meta"), torch.no_grad():
            interpreter.run(*map(to_meta, self.examples), enable_io_processing=False)
            if isinstance(found := interpreter.env[node], torch.Tensor):
                raise NoSource("it branches on the values in a tensor. Use torch.where")
        value = convert(found)
        self.demand(proxy if convert is bool and value else proxy == (found if convert is bool else value))
        return value

    def demand(self, condition: Any) -> None:
        self.record(torch._assert, condition, "as in the example inputs")


class _Recording(TorchFunctionMode):
    """Records the PyTorch calls that torch.fx would miss because no argument is a proxy, such as torch.arange(64)."""

    def __init__(self, tracer: _Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if not self._tracer.recording or func.__name__ in ("device", "_set_grad_enabled", "__get__"):
            return func(*args, **(kwargs or {}))
        return self._tracer.record(func, *args, **(kwargs or {}))


def trace(call: Callable[..., Any], examples: dict[str, Any], optional: list[str], source: FunctionSource) -> list[str]:
    """Adds the function `reference` to `source`. Returns its argument names: the examples less unused `optional`."""
    tracer = _Tracer(list(examples.values()))
    proxies = {name: tracer.create_proxy("placeholder", name, (), {}) for name in examples}
    arguments = []
    for name, value in examples.items():
        symbolic = isinstance(value, torch.Tensor) or type(value) in (int, float)
        if not symbolic:
            tracer.demand(tracer.record(operator.is_ if value is None else operator.eq, proxies[name], value))
        arguments.append(proxies[name] if symbolic else value)

    eager = torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else contextlib.nullcontext()
    is_tensor_method_or_property(torch.add)  # This call fills a cache, which must hold the unpatched functions.
    with eager, _Recording(tracer), tracer.switched(on=True):
        result = call(*arguments)
    tracer.graph.output(tracer.create_arg(result))
    for name in optional:
        if not proxies[name].node.users:
            tracer.graph.erase_node(proxies.pop(name).node)

    code = tracer.graph.python_code("self")
    text = re.sub(r";  (\w+ = )+None$", "", code.src, flags=re.MULTILINE)
    text = text.replace("def forward(self, ", "def reference(")
    text = re.sub(r"torch\._C\._nn\.(\w+)", _by_its_public_name, text)
    for name in set(re.findall(r"(?<![.\w])\w+\b(?! =)", text)) & code.globals.keys() - {*examples, *vars(builtins)}:
        source.bind(name, code.globals[name])
    source.add(text.rstrip())
    return list(proxies)


def _by_its_public_name(found: re.Match[str]) -> str:
    is_public = getattr(torch.nn.functional, found[1], None) is getattr(torch._C._nn, found[1])
    return f"torch.nn.functional.{found[1]}" if is_public else found[0]
