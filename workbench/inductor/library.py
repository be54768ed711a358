"""Stands in for convolutions and attention while a reference is traced, so that a start leaves them to PyTorch.

Inductor's own lowerings would fix the channels' sizes, and pick the kernels and layouts of a CPU.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import torch

_CONVOLUTION = "int[] stride, int[] padding, int[] dilation, bool transposed, int[] output_padding, SymInt groups"
_ATTENTION = "Tensor query, Tensor key, Tensor value, Tensor? mask, bool is_causal, float? scale, bool enable_gqa"
SOURCES = {
    "convolution": """def _convolution(x, weight, *settings):
    return torch.convolution(x, weight, None, *settings)""",
    "convolution_backward": """def _convolution_backward(gradient, x, weight, *settings):
    return torch.ops.aten.convolution_backward(gradient, x, weight, None, *settings, [True, True, False])""",
    "attention": """def _attention(query, key, value, mask, is_causal, scale, enable_gqa):
    options = {"is_causal": is_causal, "scale": scale, "enable_gqa": enable_gqa}
    return torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, **options)""",
}
"""The function that a start calls in the place of each stand-in."""


def _stand_in(schema: str) -> Callable[[Callable[..., Any]], Any]:
    def define(shaped: Callable[..., Any]) -> Any:
        name = shaped.__name__.lstrip("_")
        torch.library.define(f"workbench::{name}", schema)
        torch.library.register_fake(f"workbench::{name}", shaped)
        return getattr(torch.ops.workbench, name)

    return define


@_stand_in(f"(Tensor x, Tensor weight, {_CONVOLUTION}) -> Tensor")
def _convolution(x: torch.Tensor, weight: torch.Tensor, *settings: Any) -> torch.Tensor:
    stride, padding, dilation, transposed, output_padding, groups = settings
    sizes = []
    for dim, (size, window) in enumerate(zip(x.shape[2:], weight.shape[2:], strict=True)):
        step, pad, spacing, extra = (each[dim % len(each)] for each in (stride, padding, dilation, output_padding))
        reach = spacing * (window - 1) + 1
        sizes.append(
            (size - 1) * step - 2 * pad + reach + extra if transposed else (size + 2 * pad - reach) // step + 1
        )
    sizes = [x.shape[0], weight.shape[1] * groups if transposed else weight.shape[0], *sizes]
    # new_empty's strides would take the maximum of each size and 1, which would end up in the kernels' indices.
    return x.new_empty_strided(sizes, [math.prod(sizes[dim + 1 :]) for dim in range(len(sizes))])


@_stand_in(f"(Tensor gradient, Tensor x, Tensor weight, {_CONVOLUTION}) -> (Tensor, Tensor)")
def _convolution_backward(gradient: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, *_: Any) -> tuple:
    return x.new_empty(x.shape), weight.new_empty(weight.shape)


@_stand_in(f"({_ATTENTION}) -> Tensor")
def _attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: Any) -> torch.Tensor:
    is_alike = str(query.shape[-1]) == str(value.shape[-1])  # Comparing the symbols would tie them together.
    return torch.empty_like(query) if is_alike else query.new_empty(*query.shape[:-1], value.shape[-1])


def _with_bias_apart(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, *settings: Any) -> torch.Tensor:
    """cuDNN adds no bias, so torch.compile fuses it with what follows."""
    result = _convolution(x, weight, *settings)
    return result if bias is None else result + bias.view(-1, *[1] * (x.dim() - 2))


def _gradients(gradient: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, _: Any, *settings: Any) -> tuple:
    *settings, wanted = settings  # type: ignore[assignment]
    found = (*_convolution_backward(gradient, x, weight, *settings), gradient.sum([0, *range(2, x.dim())]))
    return tuple(each if is_wanted else None for each, is_wanted in zip(found, wanted, strict=True))


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    torch.ops.aten.convolution.default: _with_bias_apart,
    torch.ops.aten.convolution_backward.default: _gradients,
}


@contextlib.contextmanager
def keeping_attention() -> Iterator[None]:
    """Attention that needs a gradient is written out, as library products around a softmax."""
    written_out = torch.nn.functional.scaled_dot_product_attention

    def attend(
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attn_mask: torch.Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: Any = None,
        enable_gqa: bool = False,
    ) -> torch.Tensor:
        needs_gradients = any(each is not None and each.requires_grad for each in (query, key, value, attn_mask))
        if needs_gradients or dropout_p or not isinstance(scale, int | float | None):
            return written_out(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
        return _attention(query, key, value, attn_mask, is_causal, scale, enable_gqa)

    with patch("torch.nn.functional.scaled_dot_product_attention", attend):
        yield
