"""Intercepts a candidate's PyTorch calls. It may allocate, fill and take views, and do what `allow` adds."""

import _thread
import contextlib
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _device as default_device
from torch.utils._pytree import tree_leaves, tree_map_only

from workbench.fault_attribution import on_behalf
from workbench.harness.child.absent_cuda import DEVICE
from workbench.harness.child.allocations import AllocationTracker, Violation
from workbench.harness.child.torch_calls import LIBRARY_FUNCTIONS, MAX_CONSTANT_ELEMENTS, TorchCalls
from workbench.languages.faults import NeedsGpu
from workbench.problems.modes import Mode, WholeRecurrence, is_recurrent

RULE = "PyTorch may only allocate, fill with a constant and take views; the arithmetic belongs in the kernels."
_ALLOCATE = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
_FILLED = {
    "scalar_tensor",
    *(form.format(name) for name in ("zeros", "ones", "full") for form in ("{}", "{}_like", "new_{}")),
}
_VIEWS = {"_unsafe_view", "is_same_size", "is_pinned", "record_stream"}
_ABOUT_DTYPES = {"promote_types", "result_type", "can_cast"}
_READS = {"numpy", "tolist", "item", "__array__", "__dlpack__", "__repr__", "__format__", "__reduce_ex__", "cpu"}
_ON_A_GPU = {"device": DEVICE, "is_cuda": True, "is_cpu": False, "get_device": 0}
_ESCAPES = "it starts a {}, whose work would escape the timing. Launch kernels from `run` itself."
_NEW_PROCESS = ("os.fork", "os.forkpty", "os.posix_spawn", "os.system", "os.exec", "subprocess.Popen")


def _device_name(value: Any) -> str:
    return str(value) if isinstance(value, str | torch.device) else ""


def _is_cuda(value: Any) -> bool:
    return _device_name(value).startswith("cuda") or type(value) is int


def _hint(allow: str) -> str:
    return f"--allow {allow} would admit it."


class OpGuard:
    def __init__(self, allocations: AllocationTracker) -> None:
        self.allocations = allocations
        self.violation: Violation | None = None
        """The first violation. It is kept because the candidate can catch the exception."""
        self.allow: Sequence[str] = ()
        self.calls = TorchCalls(allocations)
        self._library_nodes: list[range] = []
        """The sequence numbers of the autograd nodes that this call's library functions have made."""
        self._in_library = False
        self.timing = False
        self.on = self._importing = self._for_device = False
        sys.addaudithook(self._audit)
        # Python 3.11 has no audit event for a new thread.
        for owner, name in ((threading.Thread, "start"), (_thread, "start_new_thread"), (_thread, "start_new")):
            setattr(owner, name, self._unless_enforcing(getattr(owner, name)))

    @contextlib.contextmanager
    def enforcing(self, *, importing: bool = False) -> Iterator[None]:
        self.on, self._importing, self._library_nodes = True, importing, []
        self.calls.begin_call()
        try:
            with _Functions(self), _Operators(self):
                yield
        finally:
            self.on = False

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        before, self.on = self.on, False
        try:
            yield
        finally:
            self.on = before

    def refuse(self, reason: str) -> Violation:
        violation = Violation(reason)
        self.violation = self.violation or violation
        return violation

    def _audit(self, event: str, _: tuple) -> None:
        # Libraries run programs such as ldconfig when they are imported.
        if self.on and event in _NEW_PROCESS and not self._importing:
            raise self.refuse(_ESCAPES.format("process"))

    def _unless_enforcing(self, start_thread: Callable[..., Any]) -> Callable[..., Any]:
        def guarded(*args: Any, **kwargs: Any) -> Any:
            if self.on:
                raise self.refuse(_ESCAPES.format("thread"))
            return on_behalf(start_thread, *args, **kwargs)

        return guarded

    def _is_constant(self, tensor: torch.Tensor) -> bool:
        entry = self.allocations.find(tensor)
        return entry is not None and entry.role == "constant"

    def _on_device(self, value: Any) -> bool:
        entry = self.allocations.find(value) if isinstance(value, torch.Tensor) else None
        return entry is not None and entry.on_device

    def function(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        name = getattr(func, "__name__", "")
        if name in _READS:
            return self._read(func, name, args, kwargs)
        if LIBRARY_FUNCTIONS.fullmatch(name.partition(".")[0]) and not self._in_library:
            return self._call_library(func, args, kwargs)
        if is_recurrent(func, args) and "torch" in self.allow and not self.allocations.holds_data:
            return self._recur_without_values(func, args)
        if self.allocations.device != "cpu" or func is torch.device or name == "_parse_to":  # These only name a device.
            return on_behalf(func, *args, **kwargs)
        return self._as_if_on_gpu(func, name, args, kwargs)

    def _read(self, func: Any, name: str, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Reads values on the host. Under `torch` a few may be read, which is too few to compute a result there."""
        tensor = args[0]
        if not self._is_constant(tensor):
            if "torch" not in self.allow:
                raise self.refuse(f"it reads a tensor's values on the host, with .{name}(). {RULE} {_hint('torch')}")
            if tensor.numel() > MAX_CONSTANT_ELEMENTS:
                raise self.refuse(f"it reads {tensor.numel()} values on the host, with .{name}(). Compute on the GPU.")
            with self.paused(), torch._C._DisableTorchDispatch():
                entry = self.allocations.find(tensor)
                is_known = entry is None or entry.has_data or self.allocations.holds_data
                self.calls.guessed |= not is_known
                tensor = tensor.detach().to("cpu", copy=True) if is_known else torch.ones_like(tensor)
                self._for_device = False
                tensor = self._constant(tensor)
        with self.paused():
            return on_behalf(func, tensor, *args[1:], **kwargs)

    def _call_library(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        if self.allocations.device == "cpu" and torch.is_autocast_enabled("cuda"):
            raise NeedsGpu("it calls a library under autocast, which picks the precision on a GPU alone")
        first, self._in_library = torch.autograd._get_sequence_nr(), True
        try:
            return self.function(func, args, kwargs)
        finally:
            self._in_library = False
            self._library_nodes.append(range(first, torch.autograd._get_sequence_nr()))

    def _recur_without_values(self, func: Any, args: tuple) -> Any:
        """Costs a recurrent layer as one library call, which it is on a GPU."""
        with self.paused(), torch._C._DisableTorchDispatch():
            with WholeRecurrence():
                shaped = func(*tree_map_only(torch.Tensor, lambda each: each.detach().to("meta"), args))
            return self.calls.stand_for_recurrence(args, shaped)

    def _is_for_the_library(self) -> bool:
        node = torch._C._current_autograd_node()
        return self._in_library or (
            node is not None and any(node._sequence_nr() in each for each in self._library_nodes)
        )

    def _as_if_on_gpu(self, func: Any, name: str, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Makes a call on CPU tensors that report being on a GPU, as a candidate's launch code expects."""
        first = args[0] if args else kwargs.get("input")
        attribute = getattr(func.__self__, "__name__", "") if name == "__get__" else name
        if attribute in _ON_A_GPU and self._on_device(first):
            return _ON_A_GPU[attribute]
        if name == "type" and len(args) == 1 and not kwargs and self._on_device(first):
            return func(first).replace("torch.", "torch.cuda.")
        if name == "to" and self._on_device(first) and "cpu" in map(_device_name, (*args[1:2], kwargs.get("device"))):
            dtype = next((each for each in (*args, *kwargs.values()) if isinstance(each, torch.dtype)), args[0].dtype)
            return self._read(torch.Tensor.cpu, "to", args[:1], {}).to(dtype)
        if name == "pin_memory":
            return first
        if moves_to := self._moves_to_the_device(name, args, kwargs):
            func, args, kwargs = torch.Tensor.to, args[:1], moves_to
        kwargs = {key: value for key, value in kwargs.items() if key != "pin_memory"}
        device = kwargs.get("device")
        if device is None and func in default_device._device_constructors():
            device = default_device.CURRENT_DEVICE
        self._for_device = self._on_device(first) if device is None else _is_cuda(device)
        return on_behalf(func, *args, **(kwargs | {"device": "cpu"} if _is_cuda(device) else kwargs))

    def _moves_to_the_device(self, name: str, args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
        """Returns the keywords of Tensor.to that do the same, if this call moves a tensor to the GPU."""
        target = args[1] if len(args) > 1 else kwargs.get("device", kwargs.get("other"))
        if name != "cuda" and not (name in ("to", "type_as") and (_is_cuda(target) or self._on_device(target))):
            return {}
        dtypes = (each for each in (*args, *kwargs.values()) if isinstance(each, torch.dtype))
        dtype = next(dtypes, getattr(target, "dtype", args[0].dtype))
        return {"device": "cuda", "dtype": dtype, "copy": not self._on_device(args[0])}

    def operator(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        name = func.overloadpacket.__name__
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        if name in _ALLOCATE or name in _FILLED:
            kwargs = kwargs if self.allocations.holds_data else {**kwargs, "device": torch.device("meta")}
            made = on_behalf(func, *args, **kwargs)
            if name in _FILLED:
                self.calls.note_fill(made.nbytes)
            return self._adopt(made, "allocated", copy=name in _FILLED)
        if name == "lift_fresh":
            return self._constant(args[0])
        if func.is_view or name in _VIEWS | _ABOUT_DTYPES or torch.Tag.inplace_view in func.tags:
            return on_behalf(func, *args, **kwargs)
        if name in ("fill_", "zero_", "copy_") and all(map(self._is_constant, tensors[1:])):
            return self._fill(func, args, kwargs)
        needed = "library" if self._is_for_the_library() else "torch"
        is_allowed = needed in self.allow or "torch" in self.allow
        if tensors and all(map(self._is_constant, tensors)):
            result = on_behalf(func, *args, **kwargs)
            return self._constant(result) if isinstance(result, torch.Tensor) else result
        if is_allowed:
            return self._run(func, args, kwargs, tensors)
        if name in ("clone", "_to_copy", "copy_") and needed == "torch":
            advice = "Pass strides, and cast in the kernel."
            raise self.refuse(f"PyTorch copies or converts a tensor (aten.{name}). {RULE} {advice} {_hint(needed)}")
        raise self.refuse(f"PyTorch does the computing (aten.{name}). {RULE} {_hint(needed)}")

    def _run(self, func: Any, args: tuple, kwargs: dict[str, Any], tensors: list[torch.Tensor]) -> Any:
        on_cpu = kwargs["device"].type == "cpu" if self.allocations.device != "cpu" and kwargs.get("device") else False
        if on_cpu or (self.allocations.device == "cpu" and not tensors and not (self._for_device or self._in_library)):
            made = on_behalf(func, *args, **kwargs)  # Such as a table from torch.arange, made on the host.
            return self._constant(made) if isinstance(made, torch.Tensor) else made
        is_moved = "device" in kwargs and (self._for_device or self.allocations.device != "cpu")
        to_device = not tensors or is_moved or any(map(self._on_device, tensors))
        try:
            return self.calls.run(func, args, kwargs, timing=self.timing, on_device=to_device)
        except Violation as violation:
            raise self.refuse(str(violation)) from None

    def _adopt(self, made: torch.Tensor, role: Any, *, copy: bool) -> torch.Tensor:
        if self.timing:
            self.allocations.note(made, role)
            return made
        on_device = self._for_device if self.allocations.device == "cpu" else made.is_cuda
        return self.allocations.allocate(made, role, copy=copy, on_device=on_device)

    def _constant(self, made: torch.Tensor) -> torch.Tensor:
        """Tracks a small tensor made from Python numbers, such as sizes or pointers. A large one is refused."""
        if made.numel() > MAX_CONSTANT_ELEMENTS:
            raise self.refuse(f"it makes a tensor of {made.numel()} values that Python or NumPy computed. {RULE}")
        return self._adopt(made, "constant", copy=True)

    def _fill(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> torch.Tensor:
        self.calls.note_fill(args[0].nbytes)
        entry = self.allocations.find(args[0])
        if entry is None or self.timing:
            return on_behalf(func, *args, **kwargs)
        if entry.has_data:
            self.allocations.audit(entry)
            on_behalf(func, *args, **kwargs)
            self.allocations.accept_a_write(entry)
        entry.is_own &= args[0].nbytes < entry.body.numel()
        return args[0]


class _Functions(TorchFunctionMode):
    def __init__(self, guard: OpGuard) -> None:
        super().__init__()
        self._guard = guard

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        return self._guard.function(func, args, kwargs or {}) if self._guard.on else func(*args, **(kwargs or {}))


class _Operators(Mode):
    def __init__(self, guard: OpGuard) -> None:
        super().__init__()
        self._guard = guard

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if not self._guard.on:
            return func(*args, **(kwargs or {}))
        with self._guard.paused():
            return self._guard.operator(func, args, kwargs or {})
