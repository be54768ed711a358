"""Watches the PyTorch calls of one unrecorded step for what a trace lacks: the identity and values of their tensors."""

import contextlib
import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader
from torch.utils.weak import WeakIdKeyDictionary

from workbench.profiling.recording import private
from workbench.profiling.recording.lines import place_of
from workbench.profiling.timeline.events import Notes, Repeat

LEAST_VOCABULARY = 16
"""Fewest rows of a token embedding. Smaller tables embed token types or segments, whose repeats are not padding."""
_NO_COMPUTATION = ("clone", "_like", "new_", "__get__", "__deepcopy__", "grad")


class CallTimer:
    def __init__(self, on_gpu: bool) -> None:
        self._events = [torch.cuda.Event(enable_timing=True) for _ in range(2 * on_gpu)]
        if on_gpu:
            self._events[0].record()
        self.host_ns = -time.perf_counter_ns()

    def stop(self) -> None:
        self.host_ns += time.perf_counter_ns()
        if self._events:
            self._events[1].record()

    @property
    def time_ns(self) -> int:
        """The call's duration. On a GPU it can be read only after a synchronisation."""
        return round(1e6 * self._events[0].elapsed_time(self._events[1])) if self._events else self.host_ns


@dataclass
class Example:
    """The first call of a function or a module with arguments of these shapes."""

    function: Callable[..., Any]
    args: tuple
    kwargs: dict[str, Any]
    location: str
    autocast: torch.dtype | None = None


@dataclass
class OperatorCall:
    name: str
    signature: Hashable
    location: str
    stopwatch: CallTimer
    on_gpu: bool
    is_pure: bool
    """Whether the call draws no random numbers and writes to no argument."""
    is_repeat: bool


@dataclass
class ModuleCall:
    signature: Hashable
    first: int
    last: int = -1
    """End (exclusive) of the module's operator calls in `Observed.calls`. They start at `first`."""


@dataclass
class Observed:
    calls: list[OperatorCall] = field(default_factory=list)
    modules: list[ModuleCall] = field(default_factory=list)
    examples: dict[Hashable, Example] = field(default_factory=dict)
    step_ns: int = 1
    padding: tuple[float, str] = (0.0, "")

    def notes(self) -> Notes:
        again = defaultdict(list)
        for call in self.calls:
            if call.is_repeat:
                again[call.name, call.location].append(call.stopwatch.time_ns)
        repeats = [
            Repeat(operator=name, location=place, calls=len(times), cost_ns=sum(times))
            for (name, place), times in again.items()
        ]
        return Notes(repeats=repeats, padding=self.padding[0], padding_location=self.padding[1] or None)


class Watcher(TorchFunctionMode):
    def __init__(self, keeps_examples: bool, in_optimizer: Callable[[], bool]) -> None:
        super().__init__()
        self._seen, self._keeps_examples = Observed(), keeps_examples
        self._numbers, self._next_number = WeakIdKeyDictionary(), count()
        self._computed: set[Hashable] = set()
        self._open_modules: list[ModuleCall] = []
        self._process = os.getpid()  # A DataLoader's workers inherit the mode.
        self._in_optimizer, self._stack = in_optimizer, contextlib.ExitStack()
        if keeps_examples:
            self._stack.enter_context(register_module_forward_pre_hook(self._before_module))
            self._stack.enter_context(register_module_forward_hook(self._after_module, always_call=True))
        _synchronize()
        self._step_ns = -time.perf_counter_ns()
        self._stack.enter_context(self)

    def finish(self) -> Observed:
        self._stack.close()
        self._open_modules.clear()
        _synchronize()
        self._seen.step_ns = max(
            self._step_ns + time.perf_counter_ns(), sum(c.stopwatch.time_ns for c in self._seen.calls), 1
        )
        return self._seen

    def _before_module(self, module: torch.nn.Module, args: tuple) -> None:
        with private.unwatched():
            forms = _described((args, [*module.parameters()]), _form)
            signature: Any = (type(module), module.extra_repr(), forms)
            self._keep(signature, module, args, {}, None)
        self._open_modules.append(ModuleCall(signature, len(self._seen.calls)))
        self._seen.modules.append(self._open_modules[-1])

    def _after_module(self, *_: Any) -> None:
        if self._open_modules:
            self._open_modules.pop().last = len(self._seen.calls)

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        began_ns, kwargs = time.perf_counter_ns(), kwargs or {}
        if self._process != os.getpid() or self._in_optimizer() or _in_loader():
            return func(*args, **kwargs)
        name, tensors = getattr(func, "__name__", ""), tensors_in((args, kwargs))
        is_plain = tensors and all(map(_is_plain, tensors))
        if not is_plain or any(word in name for word in _NO_COMPUTATION):
            return func(*args, **kwargs)
        on_gpu = any(each.is_cuda for each in tensors)
        identity, state = (func, _described((args, kwargs), self._identity)), _random_state(on_gpu)
        stopwatch = CallTimer(on_gpu)
        result = func(*args, **kwargs)
        stopwatch.stop()

        held = {each.untyped_storage().data_ptr() for each in tensors}
        made = [
            each for each in tensors_in(result) if _is_plain(each) and each.untyped_storage().data_ptr() not in held
        ]
        writes = _writes(name, kwargs)
        if writes and any(each.is_inference() for each in tensors):
            self._computed.clear()
        if made or writes:
            updates_statistics = "batch_norm" in name and kwargs.get("training")
            is_pure = not writes and not updates_statistics and torch.equal(state, _random_state(on_gpu))
            signature, place = (func, _described((args, kwargs), _form)), place_of(sys._getframe())
            is_repeat = is_pure and identity in self._computed
            self._seen.calls.append(OperatorCall(name, signature, place, stopwatch, on_gpu, is_pure, is_repeat))
            self._computed.add(identity)
            self._keep(signature, func, args, kwargs, made[0] if made else None)
        if func is torch.nn.functional.embedding and len(args) > 1 and len(args[1]) >= LEAST_VOCABULARY:
            self._seen.padding = max(self._seen.padding, (_padding(args[0]), place_of(sys._getframe())))
        self._step_ns -= time.perf_counter_ns() - began_ns - stopwatch.host_ns
        return result

    def _identity(self, tensor: torch.Tensor) -> Hashable:
        number = self._numbers.setdefault(private.base_of(tensor), next(self._next_number))
        return number, private.version_of(tensor), tensor.storage_offset(), _form(tensor)

    def _keep(self, signature: Hashable, function: Any, args: tuple, kwargs: dict, result: torch.Tensor | None) -> None:
        if self._keeps_examples and signature not in self._seen.examples:
            is_cast = result is not None and torch.is_autocast_enabled(result.device.type)
            dtype = result.dtype if is_cast and result is not None and result.itemsize == 2 else None
            self._seen.examples[signature] = Example(function, args, kwargs, place_of(sys._getframe()), dtype)


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, tuple | list | dict):
        return [each for part in (value.values() if isinstance(value, dict) else value) for each in tensors_in(part)]
    return [value] if isinstance(value, torch.Tensor) else []


def _in_loader() -> bool:
    frame: Any = sys._getframe()
    while frame and frame.f_globals.get("__name__") != DataLoader.__module__:
        frame = frame.f_back
    return frame is not None


def _described(value: Any, describe: Callable[[torch.Tensor], Hashable]) -> Hashable:
    if isinstance(value, tuple | list | dict):
        return tuple(_described(part, describe) for part in (value.items() if isinstance(value, dict) else value))
    if isinstance(value, torch.Tensor):
        return describe(value) if _is_plain(value) else id(value)
    is_simple = value is None or isinstance(value, int | float | str | slice | torch.dtype | torch.device)
    return repr(value) if is_simple or value is ... else object()  # Any other value never compares equal.


def _form(tensor: torch.Tensor) -> Hashable:
    return tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device


def _is_plain(tensor: torch.Tensor) -> bool:
    ordinary = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return ordinary and not tensor.is_nested and private.has_storage(tensor)


def _writes(name: str, kwargs: dict[str, Any]) -> bool:
    by_name = name.endswith("_") and not name.endswith("__")
    operators = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__", "__ior__", "__iand__")
    return by_name or name in operators or kwargs.get("out") is not None or bool(kwargs.get("inplace"))


def _random_state(on_gpu: bool) -> torch.Tensor:
    return torch.cuda.get_rng_state() if on_gpu else torch.get_rng_state()


def _synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def _padding(tokens: torch.Tensor) -> float:
    """Returns the share of tokens that are padding: runs of the commonest token at the start or the end of rows."""
    if tokens.dim() != 2 or not tokens.numel():
        return 0.0
    is_filler = (tokens := tokens.cpu()) == tokens.flatten().mode().values
    if is_filler.all():
        return 0.0
    return max(side.cumprod(1).float().mean().item() for side in (is_filler, is_filler.flip(1)))
