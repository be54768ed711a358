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


def with_upstream(arguments: list[Any], outputs: list[torch.Tensor], kept: list[int], device: str) -> list[Any]:
    wanted = tuple(
        isinstance(each, torch.Tensor) and each.is_floating_point() and position not in kept
        for position, each in enumerate(arguments)
    )
    floats = [each for each in outputs if each.is_floating_point()]
    return [*arguments, *(torch.randn(each.shape, device=device).to(each.dtype) for each in floats), wanted]


def arguments_of(values: Sequence[Any]) -> list[Any]:
    return list(values[: len(values[-1])])


def wanted_of(values: Sequence[Any]) -> list[int]:
    """Returns the positions of the arguments whose gradients follow the outputs."""
    return [position for position, wanted in enumerate(values[-1]) if wanted]


def forward_and_backward(function: Callable[..., Any]) -> Callable[..., Any]:
    def step(*values: Any, **config: Any) -> Any:
        arguments, positions = arguments_of(values), wanted_of(values)
        # A backward pass on this thread is watched, timed and profiled like the forward one.
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            for position in positions:
                arguments[position] = arguments[position].detach().requires_grad_()
            result = on_behalf(function, *arguments, **config)
            outputs = list(result) if isinstance(result, tuple | list) else [result]
            if not all(type(each) is type(arguments[positions[0]]) for each in outputs):
                return result  # The caller reports the wrong return type.
            floats = [each for each in outputs if each.is_floating_point()]
            pairs = [pair for pair in zip(floats, values[len(arguments) : -1], strict=False) if pair[0].requires_grad]
            if not pairs:
                raise NotDifferentiable("no output has a gradient. Launch kernels from a torch.autograd.Function")
            for output, upstream in pairs:
                if (output.dtype, output.shape) != (upstream.dtype, upstream.shape):
                    ours, theirs = (f"{each.dtype} of shape {tuple(each.shape)}" for each in (output, upstream))
                    raise NotDifferentiable(f"an output is {ours} where the reference gives {theirs}")
            # torch.autograd.grad would switch off the caller's function mode until the backward pass is over.
            gradients = on_behalf(
                torch.autograd.Variable._execution_engine.run_backward,
                *zip(*pairs, strict=True),
                False,
                False,
                tuple(arguments[position] for position in positions),
                allow_unreachable=True,
                accumulate_grad=False,
            )
        for position, gradient in zip(positions, gradients, strict=True):
            if gradient is None:
                raise NotDifferentiable(f"argument {position} gets no gradient, and `keep` does not name it")
        return [each.detach() for each in (*outputs, *gradients)]

    return step
