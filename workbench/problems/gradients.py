"""Turns a differentiable function into one that gives its outputs and then its gradients.

With `backward=True` a problem's values are its arguments, a gradient for each floating-point output, and last a tuple
that says for each argument whether its gradient is wanted. The rest of the workbench treats them as any inputs.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from workbench.fault_attribution import on_behalf


class NotDifferentiable(Exception):
    """The gradients that the problem asks for cannot be taken."""


Gradients = tuple[torch.Tensor | None, ...]
BackwardPass = Callable[[bool], Gradients]
"""Runs the backward pass, and keeps the graph for another if it is given True."""


def with_upstream(
    arguments: list[Any], outputs: list[torch.Tensor], written: list[torch.Tensor], kept: list[int], device: str
) -> list[Any]:
    wanted = tuple(
        isinstance(each, torch.Tensor) and each.is_floating_point() and position not in kept
        for position, each in enumerate(arguments)
    )
    upstream = [torch.randn(each.shape, device=device).to(each.dtype) for each in _ends(outputs, written)]
    return [*arguments, *upstream, wanted]


def _ends(outputs: list[torch.Tensor], written: list[torch.Tensor]) -> list[torch.Tensor]:
    """Returns the tensors that get a gradient from upstream: the outputs, then the arguments written in place."""
    unreturned = [each for each in written if not any(each is output for output in outputs)]
    return [each for each in (*outputs, *unreturned) if each.is_floating_point()]


class _Activation(torch.autograd.Function):
    """Gives a leaf's memory to a tensor that is no leaf, since autograd lets only those be written in place."""

    @staticmethod
    def forward(ctx: Any, leaf: torch.Tensor) -> torch.Tensor:
        return leaf.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        return gradient


def arguments_of(values: Sequence[Any]) -> list[Any]:
    return list(values[: len(values[-1])])


def wanted_of(values: Sequence[Any]) -> list[int]:
    """Returns the positions of the arguments whose gradients follow the outputs."""
    return [position for position, wanted in enumerate(values[-1]) if wanted]


def forward_and_backward(
    function: Callable[..., Any],
    mutates: Sequence[int] = (),
    *,
    overwrites: bool = False,
    watch: Callable[[BackwardPass], Gradients] = lambda backward: backward(False),
) -> Callable[..., Any]:
    """With `overwrites`, any argument may be written in place. `watch` runs the backward pass."""

    def step(*values: Any, **config: Any) -> Any:
        arguments, positions = arguments_of(values), wanted_of(values)
        # A backward pass on this thread is watched, timed and profiled like the forward one.
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            leaves = tuple(arguments[position].detach().requires_grad_() for position in positions)
            for position, leaf in zip(positions, leaves, strict=True):
                arguments[position] = _Activation.apply(leaf) if overwrites or position in mutates else leaf
            result = on_behalf(function, *arguments, **config)
            outputs = [] if result is None else list(result) if isinstance(result, tuple | list) else [result]
            if not all(type(each) is type(leaves[0]) for each in outputs):
                return result  # The caller reports the wrong return type.
            ends = _ends(outputs, [arguments[position] for position in mutates if position in positions])
            pairs = [pair for pair in zip(ends, values[len(arguments) : -1], strict=False) if pair[0].requires_grad]
            if not pairs:
                raise NotDifferentiable("no output has a gradient. Launch kernels from a torch.autograd.Function")
            for output, upstream in pairs:
                if (output.dtype, output.shape) != (upstream.dtype, upstream.shape):
                    ours, theirs = (f"{each.dtype} of shape {tuple(each.shape)}" for each in (output, upstream))
                    raise NotDifferentiable(f"an output is {ours} where the reference gives {theirs}")

            def backward(keep_graph: bool) -> Gradients:
                # torch.autograd.grad would switch off the caller's function mode until the backward pass is over.
                engine, options = torch.autograd.Variable._execution_engine, {"accumulate_grad": False}
                given = (*zip(*pairs, strict=True), keep_graph, False, leaves)
                return on_behalf(engine.run_backward, *given, allow_unreachable=True, **options)

            gradients = watch(backward)
        for position, gradient in zip(positions, gradients, strict=True):
            if gradient is None:
                raise NotDifferentiable(f"argument {position} gets no gradient, and `keep` does not name it")
        return [each.detach() for each in (*outputs, *gradients) if each is not None]

    return step
