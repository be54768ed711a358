"""Registers the custom op, and decides for each call between the kernel and the PyTorch reference."""

import contextvars
import json
import logging
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from . import coverage
from .problem import Problem, as_list

MAX_REMEMBERED = 4096
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_log = logging.getLogger(__name__)
_slower: dict[tuple[str, int | None, str], tuple] = {}


class KernelFailed(UserWarning):
    """Warns that the kernel raised an exception, and that the reference ran in its place."""


@torch.compiler.assume_constant_result
def _slower_sizes(measured_file: str, device: int | None, mode: str) -> tuple:
    """Returns the sizes at which the reference was measured to be faster, on this GPU model or else in the run."""
    key = (measured_file, device, mode)
    if key not in _slower:
        measured = json.loads(Path(measured_file).read_text())
        here = measured["gpus"] and measured["gpus"].get(torch.cuda.get_device_name(device))
        rows = here["rows"] if here else measured["run"]
        slower = (row["sizes"] for row in rows if row["mode"] == mode and row["speedup"] < 1)
        _slower[key] = tuple(tuple(map(tuple, sizes)) for sizes in slower)
    return _slower[key]


def mode_name(compiled: bool, training: bool) -> str:
    return ("compiled" if compiled else "eager") + (", with backward" if training else "")


class Operator:
    def __init__(self, folder: Path, problem: Problem, load_kernel: Callable[[], Callable[..., Any]]) -> None:
        self.spec = spec = json.loads((folder / "operator.json").read_text())
        self.measured_file = str(folder / "measured.json")
        problem.dtype = getattr(torch, spec["dtype"])  # The run's --dtype may differ from the file's.
        self.problem, self.reference = problem, problem.reference
        self.device_type = "cuda"
        self.heeds_measurements = True
        self._load_kernel = load_kernel
        self._run: Callable[..., Any] | None = None
        self._reasons: dict[tuple, str | None] = {}
        self._logged: set[str] = set()
        self._destroyed = [at for at in spec["overwrites"] if at < len(spec["arguments"])] + spec["buffers"]
        self._dtypes = [each["dtype"] and getattr(torch, each["dtype"]) for each in spec["arguments"]]
        self._fresh = [place for place, output in enumerate(spec["outputs"]) if output["argument"] is None]
        self._register()

    def __call__(self, *args: Any) -> Any:
        """Runs the kernel or the reference. It chooses outside the custom op, so torch.compile can fuse a fall-back.

        An eager call that nothing traces also bypasses the op, whose dispatch takes longer than a short kernel.
        """
        needs = self._needs_gradients(args)
        if torch.compiler.is_compiling():
            if self.spec["traceable"] and (self._misfit(args) or self._declined(args, needs, compiled=True)):
                return self.reference(*args)
        elif reason := self._why_not(args, needs):
            self._log(reason)
            return self.reference(*args)
        elif needs:
            _mark_as_changed(args, self._destroyed)
            return self._attempt(args, self._run_with_autograd)
        elif not (is_in_torch_dispatch_mode() or torch.jit.is_tracing()):
            _mark_as_changed(args, self.spec["mutates"] + self._destroyed)
            return self._as_reference(as_list(self._attempt(args, self._run_kernel)))
        fresh = iter(as_list(self.op(*args)))
        places = [each["argument"] for each in self.spec["outputs"]]
        return self._as_reference([next(fresh) if place is None else args[place] for place in places])

    def _log(self, reason: str) -> None:
        if reason not in self._logged and len(self._logged) < MAX_REMEMBERED:
            self._logged.add(reason)
            _log.info("%s uses the reference: %s", self.spec["name"], reason)

    def _as_reference(self, outputs: list[torch.Tensor]) -> Any:
        returns = self.spec["returns"]
        return None if returns == "none" else outputs[0] if returns == "tensor" else tuple(outputs)

    def explain(self, *args: Any) -> str | None:
        """Returns why an eager call with these arguments goes to the reference, or None if it goes to the kernel."""
        return self._why_not(args, self._needs_gradients(args))

    def _why_not(self, args: Sequence[Any], needs: list[int]) -> str | None:
        return self._uncovered(args) or self._declined(args, needs, compiled=False)

    def _needs_gradients(self, args: Sequence[Any]) -> list[int]:
        if not torch.is_grad_enabled():
            return []
        return [position for position, each in enumerate(args) if isinstance(each, torch.Tensor) and each.requires_grad]

    def _declined(self, args: Sequence[Any], needs: list[int], *, compiled: bool) -> str | None:
        if any(position not in self.spec["differentiable"] for position in needs):
            return "a gradient is needed that the kernel does not compute"
        if needs and compiled and self.spec["mutates"]:
            return "a custom op that writes to its arguments cannot have a gradient"
        tensors = [each for each in args if isinstance(each, torch.Tensor)]
        if self.heeds_measurements:
            mode = mode_name(compiled, bool(needs))
            for sizes in _slower_sizes(self.measured_file, tensors[0].device.index, mode):
                if all(each.shape == size for each, size in zip(tensors, sizes, strict=True)):
                    return "PyTorch was measured to be faster at this shape"
        return None

    def _misfit(self, args: Sequence[Any]) -> str | None:
        """Returns why a type, dtype or device does not suit the kernel, or None. torch.compile can trace this."""
        device = None
        for argument, dtype, value in zip(self.spec["arguments"], self._dtypes, args, strict=True):
            if isinstance(value, torch.Tensor) != (dtype is not None):
                return f"`{argument['name']}` is not of the type {argument['type']}"
            if dtype is not None:
                device = device or value.device
                if value.dtype != dtype:
                    return f"`{argument['name']}` is {value.dtype}, and the kernel takes {dtype}"
                if value.device != device or device.type != self.device_type:
                    return f"`{argument['name']}` is on {value.device}, and the kernel needs all tensors on one GPU"
            elif argument["type"] in ("SymInt", "bool") and isinstance(value, float):
                return f"`{argument['name']}` is not an integer"
        return None

    def _key(self, args: Sequence[Any]) -> tuple:
        return tuple(
            (each.device, each.dtype, each.shape, each.stride(), each.data_ptr() % coverage.ALIGNMENT_BYTES)
            if isinstance(each, torch.Tensor)
            else (type(each), None if str(position) in self.spec["drawn"] else repr(each))
            for position, each in enumerate(args)
        )

    def _uncovered(self, args: Sequence[Any]) -> str | None:
        if any(isinstance(each, torch.Tensor) and type(each) not in _PLAIN for each in args):
            return "an argument is a subclass of Tensor"
        try:
            key = self._key(args)
        except RuntimeError:  # Sparse and nested tensors raise this, as do those inside torch.func's transforms.
            return "a tensor has no plain memory"
        reason = self._reasons.get(key, "")
        if reason == "":
            if len(self._reasons) >= MAX_REMEMBERED:
                self._reasons.clear()
            reason = self._reasons[key] = self._misfit(args) or coverage.why_not(self.problem, self.spec, args)
            if reason:
                self._log(reason)
        if reason is None and (written := self.spec["mutates"] + self._destroyed) and coverage.overlap(args, written):
            return "an argument that is written in place overlaps another"
        return reason

    def _attempt(self, args: Sequence[Any], run: Callable[[Sequence[Any]], Any]) -> Any:
        """Runs the kernel, and falls back to the reference if it fails, as it may on another GPU or at a new size."""
        try:
            return run(args)
        except Exception as error:
            if self.spec["mutates"] or self._destroyed or isinstance(error, torch.OutOfMemoryError):
                raise  # Arguments may be half written, or the failure is not the kernel's.
            reason = f"the kernel failed ({type(error).__name__}: {error})"
            warnings.warn(f"{self.spec['name']} uses the reference: {reason}", KernelFailed, stacklevel=2)
            self._reasons[self._key(args)] = reason
        return self.reference(*args)

    def _run_kernel(self, args: Sequence[Any]) -> Any:
        run = self._run = self._run or self._load_kernel()
        device = next(each.device for each in args if isinstance(each, torch.Tensor))
        if device.type == "cuda" and device.index != torch.cuda.current_device():
            with torch.cuda.device(device):
                return self._run_kernel(args)
        if not self.spec["allocator"]:
            return run(*args)
        context = contextvars.copy_context()  # Triton's allocator is a context variable; keep the caller's own.
        context.run(_set_allocator, device)
        return context.run(run, *args)

    def _run_with_autograd(self, args: Sequence[Any]) -> Any:
        """Runs the kernel through its own autograd function, which saves what its backward pass needs."""
        result = self._run_kernel(args)
        ends = [*as_list(result), *(args[at] for at in self.spec["mutates"])]
        nodes = {each.grad_fn for each in ends if each.grad_fn is not None}
        for output in {id(each): each for each in ends if each.grad_fn is not None}.values():
            output.register_hook(self._before_backward)
        for node in nodes if self._destroyed or self.spec["spoils_saved"] else ():
            node.register_hook(_after_destroying([args[at].detach() for at in self._destroyed]))
        return result

    def _before_backward(self, gradient: torch.Tensor | None) -> torch.Tensor | None:
        if torch.is_grad_enabled():
            raise RuntimeError(f"{self.spec['name']} has no second derivative. For create_graph=True, use `reference`.")
        if gradient is None:
            return None
        if self.spec["allocator"]:  # Autograd runs this, and then the kernels, on a thread of its own.
            _set_allocator(gradient.device)
        # The kernel was judged on contiguous gradients, and that of sum() has strides of 0.
        # A kernel that writes over them gets a copy, since PyTorch cannot tell whether another branch shares one.
        is_kept = all(at < len(self.spec["arguments"]) for at in self.spec["overwrites"])
        if is_kept and gradient.is_contiguous() and gradient.data_ptr() % coverage.ALIGNMENT_BYTES == 0:
            return gradient
        return gradient.clone(memory_format=torch.contiguous_format)

    def _register(self) -> None:
        arguments, written = self.spec["arguments"], self.spec["mutates"]
        name = f"{self.spec['package']}::{self.spec['name']}"
        types = [f"Tensor(a{at}!)" if at in written else each["type"] for at, each in enumerate(arguments)]
        declared = ", ".join(f"{kind} {each['name']}" for kind, each in zip(types, arguments, strict=True))
        returns = "Tensor" if len(self._fresh) == 1 else f"({', '.join(['Tensor'] * len(self._fresh))})"
        mutated = [arguments[position]["name"] for position in written]
        self.op = torch.library.custom_op(
            name, self._forward, mutates_args=mutated, schema=f"({declared}) -> {returns}"
        )
        self.op.register_fake(self._fake)
        if not written:  # PyTorch takes no autograd formula for an op that writes to its arguments.
            schema = f"(Tensor[] _gradients, int[] _needs, {declared}) -> Tensor[]"
            self.backward_op = torch.library.custom_op(
                f"{name}_backward", self._backward, mutates_args=(), schema=schema
            )
            self.backward_op.register_fake(lambda _, needs, *args: [args[at].new_empty(args[at].shape) for at in needs])
            self.op.register_autograd(self._gradients, setup_context=_save_arguments)

    def _as_given(self, args: Sequence[Any]) -> list[Any]:
        """Restores the tuple arguments, which PyTorch's dispatcher turns into lists."""
        return [tuple(each) if at in self.spec["tuples"] else each for at, each in enumerate(args)]

    def _spared(self, args: list[Any]) -> list[Any]:
        """Copies the arguments that the kernel destroys, since the custom op does not declare that it writes them."""
        return [each.clone() if at in self._destroyed else each for at, each in enumerate(args)]

    def _returned(self, outputs: list[torch.Tensor]) -> Any:
        return tuple(outputs) if len(outputs) > 1 else outputs[0] if outputs else None

    def _forward(self, *given: Any) -> Any:
        args = self._as_given(given)
        result = self.reference(*args) if self._uncovered(args) else self._attempt(self._spared(args), self._run_kernel)
        outputs = as_list(result)
        return self._returned(_owned([outputs[place] for place in self._fresh], args))

    def _fake(self, *given: Any) -> Any:
        args = self._as_given(given)
        if self.spec["traceable"]:
            # Run on copies, because a fake implementation may not write to its arguments.
            copies = [each.clone() if at in self.spec["mutates"] else each for at, each in enumerate(args)]
            outputs = as_list(self.reference(*copies))
            return self._returned([outputs[place].new_empty(outputs[place].shape) for place in self._fresh])
        numbers, first = coverage.numbers_of(args), next(each for each in args if isinstance(each, torch.Tensor))
        outputs = []
        for output in (self.spec["outputs"][place] for place in self._fresh):
            sizes = [
                torch.library.get_ctx().new_dynamic_size() if rule is None else numbers.get(rule[0], 0) + rule[1]
                for rule in output["sizes"]
            ]
            like = output["dtype_of"]
            dtype = getattr(torch, output["dtype"]) if like is None else args[like].dtype
            outputs.append(first.new_empty(sizes, dtype=dtype))
        return self._returned(outputs)

    def _gradients(self, ctx: Any, *gradients: torch.Tensor) -> tuple:
        tensors = iter(ctx.saved_tensors)
        args = [next(tensors) if at in ctx.tensors else each for at, each in enumerate(ctx.others)]
        needs = [at for at in ctx.tensors if ctx.needs_input_grad[at]]
        floats = [each for each, is_float in zip(gradients, ctx.float_outputs, strict=True) if is_float]
        found = dict(zip(needs, self.backward_op(floats, needs, *args), strict=True))
        return tuple(found.get(position) for position in range(len(args)))

    def _backward(self, gradients: list[torch.Tensor], needs: list[int], *given: Any) -> list[torch.Tensor]:
        """Computes gradients by rerunning the forward pass, since an op cannot pass on the kernel's saved tensors."""
        # Inside an op the dispatcher has switched autograd off, and this is the public way to switch it on.
        with torch.inference_mode(False), torch.enable_grad():
            args = [
                each.detach().requires_grad_(at in needs) if isinstance(each, torch.Tensor) else each
                for at, each in enumerate(self._as_given(given))
            ]
            by_kernel = set(needs) <= set(self.spec["differentiable"]) and not self._uncovered(args)
            result = self._attempt(self._spared(args), self._run_with_autograd) if by_kernel else self.reference(*args)
            outputs = [each for each in as_list(result) if each.is_floating_point()]
            pairs = [pair for pair in zip(outputs, gradients, strict=True) if pair[0].requires_grad]
            found = torch.autograd.grad(
                [output for output, _ in pairs],
                [args[position] for position in needs],
                [gradient for _, gradient in pairs],
                materialize_grads=True,
            )
        return _owned([each.detach() for each in found], [*given, *gradients])


def _mark_as_changed(args: Sequence[Any], positions: Sequence[int]) -> None:
    """Makes autograd raise if a backward pass needs one of these tensors as it was before."""
    for position in positions:
        torch.autograd.graph.increment_version(args[position])


def _after_destroying(destroyed: list[torch.Tensor]) -> Callable[..., None]:
    """Returns the hook for the end of a backward pass that destroys what a second pass would need."""
    passes: list[bool] = []

    def hook(*_: Any) -> None:
        if passes:
            raise RuntimeError("The kernel's backward pass has overwritten what it saved, so it cannot run again.")
        passes.append(True)
        _mark_as_changed(destroyed, range(len(destroyed)))

    return hook


def _save_arguments(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    ctx.tensors = [at for at, each in enumerate(inputs) if isinstance(each, torch.Tensor)]
    ctx.others = [None if at in ctx.tensors else each for at, each in enumerate(inputs)]
    ctx.float_outputs = [each.is_floating_point() for each in as_list(output)]
    ctx.save_for_backward(*(inputs[at] for at in ctx.tensors))


def _owned(outputs: list[torch.Tensor], args: Sequence[Any]) -> list[torch.Tensor]:
    """Clones the outputs that alias another tensor or lack the contiguous layout of the fake implementation."""
    taken = {each.untyped_storage().data_ptr() for each in args if isinstance(each, torch.Tensor)}
    owned = []
    for output in outputs:
        address = output.untyped_storage().data_ptr()
        if address in taken or output.storage_offset() or not output.is_contiguous():
            output = output.clone(memory_format=torch.contiguous_format)
        taken.add(address)
        owned.append(output)
    return owned


def _set_allocator(device: torch.device) -> None:
    """Sets Triton's allocator, because tensor descriptors that are made inside a kernel need scratch memory."""
    import triton

    triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device=device))
