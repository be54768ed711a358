"""Calls a region's kernel, in eager mode and as a custom op under torch.compile, and counts the calls."""

import contextlib
import contextvars
import itertools
import math
import os
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch

from workbench.packaging.runtime.interpreter import interpreting

Tensors = list[torch.Tensor]
ALIGNMENT_BYTES = 16
_NAMESPACE = __name__.replace(".", "_")
_known: "weakref.WeakValueDictionary[int, Kernel]" = weakref.WeakValueDictionary()
_numbers = itertools.count()
_graphs: "weakref.WeakKeyDictionary[Any, tuple[Tensors, Tensors]]" = weakref.WeakKeyDictionary()
"""What a compiled forward pass has saved, for as long as the storage of its token lives."""


class Kernel:
    def __init__(
        self, spec: dict[str, Any], load: Callable[[], Callable[..., Any]], *, on_cpu: bool | None = None
    ) -> None:
        self.spec, self._load, self.number = spec, load, next(_numbers)
        self.on_cpu = os.environ.get("TRITON_INTERPRET") == "1" if on_cpu is None else on_cpu
        self.calls, self.reasons = 0, Counter[str]()
        self.failure = ""
        self._run: Callable[..., Any] | None = None
        _known[self.number] = self

    def why_not(self, tensors: Tensors) -> str:
        """Returns why the kernel cannot take these tensors, or nothing. torch.compile can trace this."""
        for tensor, argument in zip(tensors, self.spec["arguments"], strict=True):
            if tensor.device != tensors[0].device or not (tensor.is_cuda or (self.on_cpu and tensor.is_cpu)):
                return "the tensors are not on one GPU"
            if not 0 < tensor.numel() < 2**31:
                return "a tensor is empty, or needs 64-bit offsets"
            if tensor.requires_grad and torch.is_grad_enabled() and not argument["learns"]:
                return "a gradient is needed that the kernel does not compute"
        return self.failure

    def decline(self, reason: str) -> None:
        if not torch.compiler.is_compiling():
            self.reasons[reason] += 1

    def __call__(self, tensors: Tensors) -> Tensors | None:
        """Returns the results, or None if the kernel fails, as it may on another GPU."""
        if torch.compiler.is_compiling():
            learns = [each.requires_grad and torch.is_grad_enabled() for each in tensors]
            return _forward(self.number, tensors, learns)[:-1]
        try:
            return self.launch(tensors)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            self.failure = f"the kernel failed ({type(error).__name__}: {error})"
            warnings.warn(f"{self.spec['name']} is left to PyTorch: {self.failure}", stacklevel=2)
            self.decline(self.failure)
            return None

    def launch(self, tensors: Tensors) -> Tensors:
        tensors, device = [_as_judged(each) for each in tensors], tensors[0].device
        size = math.log(tensors[0].numel())
        config = min(self.spec["configs"], key=lambda each: abs(math.log(math.prod(each["sizes"])) - size))["config"]
        place = torch.cuda.device(device) if device.type == "cuda" else interpreting()
        with place, torch.autocast(device.type, enabled=False):
            run = self._run = self._run or self._load()
            context = contextvars.copy_context()  # Triton's allocator is a context variable; keep the caller's own.
            context.run(self._lend_scratch, device)
            result = context.run(run, *tensors, *self.spec["numbers"], **config)
        self.calls += 1
        results = list(result) if isinstance(result, tuple | list) else [result]
        for node in {each.grad_fn for each in results} - {None}:
            self._surround(node, device)
        return results

    def _lend_scratch(self, device: torch.device) -> None:
        if self.spec["allocator"]:
            import triton

            triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device=device))

    def _surround(self, node: Any, device: torch.device) -> None:
        """Gives the kernel's backward pass what it had when it was judged."""
        entered = contextlib.ExitStack()

        def before(gradients: Sequence[torch.Tensor | None]) -> tuple:
            if torch.is_grad_enabled():
                raise RuntimeError(
                    f"{self.spec['name']} has no second derivative. Call remove() for create_graph=True."
                )
            self._lend_scratch(device)
            if device.type == "cpu":
                entered.enter_context(interpreting())
            return tuple(each if each is None else _as_judged(each) for each in gradients)

        node.register_prehook(before)
        if device.type == "cpu":
            node.register_hook(lambda *_: entered.close())


def _as_judged(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_contiguous() and tensor.data_ptr() % ALIGNMENT_BYTES == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


@torch.library.custom_op(f"{_NAMESPACE}::forward", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def _forward(number: int, tensors: list[torch.Tensor], learns: list[bool]) -> list[torch.Tensor]:
    """Returns the results and a token. The kernel's own autograd graph waits beside the token for the backward pass."""
    # Inside an op the dispatcher has switched autograd off, and this is the public way to switch it on.
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(_detached, _detached),
    ):
        leaves = [each.detach().requires_grad_(learn) for each, learn in zip(tensors, learns, strict=True)]
        results = _known[number].launch(leaves)
    token = tensors[0].new_empty(1)
    if any(learns):
        _graphs[token.untyped_storage()] = [each for each in leaves if each.requires_grad], results
    return [*(_as_judged(each.detach()) for each in results), token]


def _detached(tensor: torch.Tensor) -> torch.Tensor:
    """Keeps the caller's hooks, such as a checkpoint's, away from what the kernel saves."""
    return tensor.detach()


@_forward.register_fake
def _(number: int, tensors: Tensors, learns: list[bool]) -> Tensors:
    spec = _known[number].spec
    pairs = zip(spec["arguments"], tensors, strict=True)
    sizes = {
        axis: size
        for each, tensor in pairs
        for axis, size in zip(each["sizes"], tensor.shape, strict=True)
        if isinstance(axis, str)
    }
    shapes = (([sizes.get(axis, axis) for axis in each["sizes"]], each["dtype"]) for each in spec["results"])
    return [
        *(tensors[0].new_empty(shape, dtype=getattr(torch, dtype)) for shape, dtype in shapes),
        tensors[0].new_empty(1),
    ]


@torch.library.custom_op(f"{_NAMESPACE}::backward", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def _backward(gradients: list[torch.Tensor], held: list[torch.Tensor], learns: list[bool]) -> list[torch.Tensor]:
    """`held` is the arguments, the results and the token. Naming them keeps the compiler from reusing their memory."""
    leaves, results = _graphs[held[-1].untyped_storage()]
    pairs = [pair for pair in zip(results, gradients, strict=True) if pair[0].requires_grad]
    with torch.inference_mode(False):
        ends, upstream = zip(*pairs, strict=True)
        found = torch.autograd.grad(ends, leaves, upstream, retain_graph=True, materialize_grads=True)
    taken, owned = {each.untyped_storage().data_ptr() for each in (*gradients, *held)}, []
    for each in map(_as_judged, found):  # An op's results may share no memory.
        owned.append(each.clone() if each.untyped_storage().data_ptr() in taken else each)
        taken.add(each.untyped_storage().data_ptr())
    return owned


@_backward.register_fake
def _(gradients: Tensors, held: Tensors, learns: list[bool]) -> Tensors:
    return [each.new_empty(each.shape) for each, learn in zip(held, learns, strict=False) if learn]


def _keep(ctx: Any, inputs: tuple, output: Tensors) -> None:
    ctx.learns = inputs[2]
    ctx.save_for_backward(*inputs[1], *output)


def _gradients(ctx: Any, gradients: Tensors) -> tuple:
    found = iter(_backward(gradients[:-1], list(ctx.saved_tensors), ctx.learns))
    return None, [next(found) if learn else None for learn in ctx.learns], None


_forward.register_autograd(_gradients, setup_context=_keep)
