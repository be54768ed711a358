"""Imports a candidate and calls it under the OpGuard. A subclass decides how its kernel launches are executed."""

import contextlib
import importlib.util
import inspect
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from workbench import bundle
from workbench.fault_attribution import on_behalf
from workbench.hardware.gpus import Gpu
from workbench.harness import wire
from workbench.harness.child.allocations import AllocationTracker, Violation
from workbench.harness.child.failures import HELPERS, Invalid, failure_of
from workbench.harness.child.foreign import refuse_foreign
from workbench.harness.child.op_guard import OpGuard
from workbench.harness.child.patch_detector import PatchDetector
from workbench.harness.replies import Autotuned, Called, Done, Handled, Loaded
from workbench.harness.requests import Age, Call, ListAutotuned, Load, Request
from workbench.languages import faults, registry
from workbench.languages.language import Purpose
from workbench.languages.launch import Launch
from workbench.languages.schedule import Schedule
from workbench.languages.triton import hooks
from workbench.problems import gradients
from workbench.problems.task_format import formats
from workbench.records import AUTOTUNE, Config, Failure

FILE_NAME = "kernel.py"
MAX_AGEING_STEPS = 4000
"""The launches after which ageing ends, to keep a deep model quick. PyTorch's operators count for several."""
_COMPILES = re.compile(r"^[^#\n]*(@|= *)torch\.compile\b", re.MULTILINE)
_RUNS_EAGERLY = "torch.compile has no effect inside a candidate, so its code is judged and timed as it runs eagerly."


class Candidate:
    def __init__(self, allocations: AllocationTracker, gpu: Gpu, purpose: Purpose, folder: Path) -> None:
        self.allocations, self.guard = allocations, OpGuard(allocations)
        self.schedule = Schedule()
        self.source = self._file = ""
        self.launches: list[Launch] = []
        """The launches of the latest call, without those of the autotuner's trial run."""
        self.arguments: list[Any] = []
        self._run: Callable[..., Any] | None = None
        self._fault: Exception | None = None
        self._rehearsing = self.is_dry = False
        """While `is_dry` is set, launches are not executed, so there is nothing to audit."""
        self._held: dict[str, list[Any]] = {}
        self._stream = torch.cuda.current_stream().cuda_stream
        self._folder, self._rules = folder, Load(source="")
        self._spoils_saved = False
        for language in registry.languages().values():
            language.intercept(self._on_launch, self.guard.paused, gpu, purpose)
        self.autotune = hooks.steer_autotuners(self._rehearsal)
        self._patches = PatchDetector()

    def execute(self, launch: Launch) -> None:
        raise NotImplementedError

    def handle(self, request: Request, values: list[Any]) -> Handled:
        match request:
            case Load():
                return self.load(request), []
            case ListAutotuned():
                return Autotuned(configs=self.autotune.most, distinct=sorted(self.autotune.distinct)), []
            case Call():
                return self.call(request, values)
            case Age():
                self.age(request, values)
                return Done(), []
        raise NotImplementedError(request)

    def load(self, request: Load) -> Loaded:
        self._rules, self.guard.allow = request, request.allow
        os.environ["TORCHDYNAMO_DISABLE"] = "1"  # What torch.compile would launch cannot be watched.
        self.guard.calls.set_precision(tf32=request.tf32)
        self.source, helpers = bundle.part(request.source)
        path = Path(tempfile.mkdtemp(dir=self._folder)) / FILE_NAME  # @triton.jit reads the source from a real file.
        self._file = str(path)
        path.write_text(self.source, encoding="utf-8")
        for name, text in (helpers | (request.task.modules if request.task else {})).items():
            (helper := path.parent / HELPERS / name).parent.mkdir(parents=True, exist_ok=True)
            helper.write_text(text, encoding="utf-8")
        sys.path.insert(0, str(path.parent / HELPERS))
        spec = importlib.util.spec_from_file_location("candidate", path)
        assert spec is not None
        module = sys.modules["candidate"] = importlib.util.module_from_spec(spec)
        for file in (path, *(path.parent / HELPERS / name for name in helpers)):
            refuse_foreign(file)
        self._guarded(lambda: on_behalf(exec, compile(self.source, path, "exec"), vars(module)), importing=True)
        if request.task:
            task_format = formats()[request.task.format]
            if solution := getattr(module, name := task_format.solution_name, None):
                if (adapted := task_format.as_run(solution, request.task, self.guard.paused)) is not solution:
                    self._run = adapted
                    return Loaded(space={}, defaults={}, winners=[])
            elif not hasattr(module, "run") and name != "run":
                kind = "class" if name[0].isupper() else "function"
                raise Invalid(
                    f"the file defines no {kind} `{name}` and no function `run`. A solution needs one of them"
                )
        loaded, self._run = _describe(vars(module)), module.run
        if request.backward:
            options: dict = {"overwrites": "overwrite" in request.allow, "watch": self._watch_backward}
            self._run = gradients.forward_and_backward(module.run, request.mutates, **options)
        return loaded

    def call(self, request: Call, values: list[Any]) -> tuple[Called, list[Any]]:
        self.schedule, config, mutates = request.schedule, request.config, request.mutates
        self.allocations.empty_byte, self.autotune.rehearse = self.schedule.empty_byte, self.schedule.rehearse
        arguments, self._spoils_saved = self.place(values), False
        outputs = self.invoke(arguments, config)
        self.allocations.check_guards()
        for tensor in outputs:
            self.allocations.audit(self._entry(tensor, "an output"))
        overwrites = []
        for position, (given, held) in enumerate(zip(values, arguments, strict=True)):
            if isinstance(given, torch.Tensor) and position not in (*mutates, *self._rules.buffers):
                same_layout = (given.shape, given.stride()) == (held.shape, held.stride())
                if not same_layout or not torch.equal(wire.bytes_of(given), self._entry(held, "an input").body.cpu()):
                    overwrites.append(position)
        if "overwrite" not in self._rules.allow and (overwrites or self._spoils_saved):
            raise Violation(f"{self._what_is_overwritten(overwrites, values)} --allow overwrite would admit it.")
        results = [tensor.detach().clone(memory_format=torch.contiguous_format) for tensor in outputs]
        reply = Called(
            outputs=len(outputs),
            is_own=self.reaches(outputs),
            overwrites=overwrites,
            spoils_saved=self._spoils_saved,
            warnings=[_RUNS_EAGERLY] if _COMPILES.search(self.source) else [],
        )
        return reply, results + [arguments[position] for position in mutates]

    def reaches(self, outputs: list[torch.Tensor]) -> bool:
        """Whether what one of the candidate's own kernels wrote has reached a result."""
        results = [*outputs, *(self.arguments[position] for position in self._rules.mutates)]
        return any(self._entry(each, "an output").is_own for each in results)

    def _what_is_overwritten(self, positions: list[int], values: list[Any]) -> str:
        if not positions:
            return (
                "its backward pass writes over a tensor that the forward pass saved, so a second pass, as under "
                "retain_graph=True, is silently wrong. Give the gradient a tensor of its own."
            )
        if self._rules.backward and positions[0] >= len(gradients.arguments_of(values)):
            return (
                "its backward pass writes over the incoming gradient, which another branch of a model may share. "
                "Give the result a tensor of its own."
            )
        return f"it changes its input, argument {positions[0]}. Write the result to a new tensor."

    def _watch_backward(self, backward: gradients.BackwardPass) -> gradients.Gradients:
        """Runs the backward pass. If it changes what the forward pass left, a second shows whether that matters."""
        if self.guard.timing or self.is_dry or not self.allocations.holds_data:
            return backward(False)
        left = [(entry, entry.changes) for entry in self.allocations.entries.values() if entry.role != "input"]
        given = [(entry, entry.changes) for entry in self.allocations.entries.values() if entry.role == "input"]
        first = backward(True)
        is_spoiled, is_input_spoiled = (any(entry.changes != count for entry, count in each) for each in (left, given))
        if is_spoiled and (is_input_spoiled or "overwrite" in self._rules.allow):
            self._spoils_saved = True
        elif is_spoiled:
            with self.guard.paused():
                copies = [each if each is None else each.double().nan_to_num() for each in first]
            launches, second = list(self.launches), backward(False)
            with self.guard.paused():
                self.launches, self._spoils_saved = launches, not all(map(_agree, copies, second))
            return second
        return first

    def age(self, request: Age, values: list[Any]) -> None:
        arguments = self.place(values)
        steps = 0.0
        for _ in range(request.calls):
            self.invoke(arguments, request.config, sealed=False)
            steps += len(self.launches) + sum(
                4 * bool(self._rules.allow) + work.dram_bytes / 2**15 for work in self.guard.calls.work
            )
            if steps > MAX_AGEING_STEPS:
                break

    def place(self, values: list[Any]) -> list[Any]:
        """Copies the arguments to the device. If the layouts have not changed, the last call's tensors are refilled."""
        tensors = [value for value in values if isinstance(value, torch.Tensor)]
        layout = repr(
            [(t.dtype, t.shape, t.stride(), t.storage_offset(), t.untyped_storage().nbytes()) for t in tensors]
        )
        if layout not in self._held:
            self._held = {layout: [self.allocations.allocate(tensor, "input", copy=True) for tensor in tensors]}
        for given, held in zip(tensors, self._held[layout], strict=True):
            entry = self._entry(held, "an input")
            if entry.has_data:
                entry.body.copy_(wire.bytes_of(given))
                self.allocations.accept(entry)
        held = iter(self._held[layout])
        self.arguments = [next(held) if isinstance(value, torch.Tensor) else value for value in values]
        return self.arguments

    def invoke(self, arguments: list[Any], config: Config, *, sealed: bool = True) -> list[torch.Tensor]:
        run = self._run
        assert run is not None
        self.allocations.begin_call()
        self.launches = []
        keywords = dict(config)
        self.autotune.choice = keywords.pop(AUTOTUNE, 0)
        result = self._guarded(lambda: on_behalf(run, *arguments, **keywords), sealed=sealed)
        outputs = [] if result is None else list(result) if type(result) in (tuple, list) else [result]
        for output in outputs:
            if type(output) is not torch.Tensor:
                raise Violation(
                    f"it returns an object of type {type(output).__name__}, not a plain torch.Tensor that is "
                    "already computed"
                )
            entry = self._entry(output, "the output")
            if entry.role != "input" and entry.call != self.allocations.call:
                raise Violation(
                    "it returns a tensor cached from an earlier call. Allocate and compute the output in every call."
                )
        return outputs

    def _entry(self, tensor: torch.Tensor, name: str) -> Any:
        entry = self.allocations.find(tensor)
        if entry is None:
            raise self.guard.refuse(f"{name} is memory that PyTorch did not allocate for it, such as a NumPy array")
        if not entry.on_device:
            raise faults.DeviceFault(f"{name} is on the CPU. Allocate it with device= that of an input.")
        return entry

    def _guarded(self, action: Callable[[], Any], *, importing: bool = False, sealed: bool = True) -> Any:
        self._fault = None
        try:
            with self.guard.enforcing(importing=importing):
                result = action()
        finally:
            if sealed:
                self.check_patches()
        if swallowed := self.guard.violation or self._fault:
            raise swallowed
        return result

    def check_patches(self) -> None:
        if broken := self._patches.broken():
            raise Violation(f"it replaces {', '.join(broken[:5])}. Leave library functions as they are.")

    @contextlib.contextmanager
    def _rehearsal(self) -> Iterator[None]:
        """Pauses the OpGuard for the autotuner's trial run, which may copy arguments to save and restore them."""
        self._rehearsing = True
        try:
            with self.guard.paused():
                yield
        finally:
            self._rehearsing = False
        with self.guard.paused():
            for entry in self.allocations.entries.values():
                self.allocations.accept(entry)

    def _on_launch(self, launch: Launch) -> None:
        with self.guard.paused(), torch._C.DisableTorchFunction():
            try:
                self._launch(launch)
            except Exception as error:
                self._fault = self._fault or error
                raise

    def _launch(self, launch: Launch) -> None:
        if launch.stream != self._stream:
            raise Violation("it launches on a side stream, whose work would escape the timing. Use the current stream.")
        given = []
        for name, tensor in launch.tensors:
            if tensor.numel():
                given.append(entry := self._entry(tensor, f"the argument `{name}`"))
                entry.name = f"`{name}`"
                entry.role = "input" if entry.role == "input" else "allocated"
        reachable = list(self.allocations.entries.values()) if _may_hold_addresses(launch) else given
        audited = [] if self.guard.timing or self.is_dry else reachable
        for entry in audited if not self._rehearsing else []:
            self.allocations.audit(entry)
        self.execute(launch)
        for entry in audited:
            entry.is_own |= self.allocations.accept_a_write(entry)
        if not self._rehearsing:
            self.launches.append(launch)

    def has_caused(self, error: BaseException) -> bool:
        """Whether an exception is the candidate's fault, even if the workbench's own code raised it."""
        return isinstance(error, Invalid | MemoryError | RecursionError | torch.OutOfMemoryError)

    def failure(self, error: BaseException) -> Failure:
        return failure_of(self.guard.violation or error, self._file, self.has_caused, is_loaded=bool(self._run))


def _agree(first: torch.Tensor | None, second: torch.Tensor | None) -> bool:
    """Whether two gradients differ by no more than the order of atomic additions explains."""
    if first is None or second is None:
        return first is second
    return bool((second.double().nan_to_num() - first).norm() <= torch.finfo(second.dtype).eps ** 0.5 * first.norm())


def _may_hold_addresses(launch: Launch) -> bool:
    """Whether a kernel could reach tensors that it is not given, through addresses that are passed as integers."""
    numbers = (int.from_bytes(each, "little") if isinstance(each, bytes) else each for each in launch.plain_arguments)
    wide = any(tensor.dtype in (torch.int64, torch.uint64) for _, tensor in launch.tensors)
    return wide or any(isinstance(number, int) and number >= 2**32 for number in numbers)


def _describe(names: dict[str, Any]) -> Loaded:
    if not callable(names.get("run")):
        raise Invalid("the file defines no function `run`, which must take the problem's inputs and return its outputs")
    parameters = on_behalf(inspect.signature, names["run"]).parameters
    space = names.get("SPACE", {})
    try:
        space = {key: list(values) for key, values in space.items()}
        defaults = {
            key: each.default for key, each in parameters.items() if key in space and each.default is not each.empty
        }
        loaded = Loaded(space=space, defaults=defaults, winners=[each["config"] for each in names.get("WINNERS", [])])
    except (TypeError, ValueError, AttributeError, KeyError):
        raise Invalid(
            'SPACE must map names to lists of numbers, booleans or strings, as in {"BLOCK": [64, 128]}'
        ) from None
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    for key, values in space.items():
        if not values or (key not in defaults and (key in parameters or not takes_any)):
            raise Invalid(f"SPACE names {key}, which needs at least one value and a keyword with a default in `run`")
    return loaded
