"""Liger's Jensen-Shannon divergence of 2024, with four warps at any width, so that wide rows spill."""

import torch
import triton
import triton.language as tl

from workbench import Problem


@triton.jit
def _kernel(x, y, losses, gradient, beta, rows, width, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    for first in range(0, width, BLOCK):
        at = first + tl.arange(0, BLOCK)
        log_q = tl.load(x + row * width + at, at < width, float("-inf"))
        log_p = tl.load(y + row * width + at, at < width, float("-inf"))
        q, p = (1 - beta) * tl.exp(log_q), beta * tl.exp(log_p)
        log_mixture = tl.log(p + q)
        tl.store(losses + row * width + at, p * log_p + q * log_q - (p + q) * log_mixture, at < width)
        tl.store(gradient + row * width + at, q * (log_q - log_mixture) / rows, at < width)


def run(x, y):
    (rows, width), losses, gradient = x.shape, torch.zeros_like(x), torch.empty_like(x)
    _kernel[(rows,)](x, y, losses, gradient, 0.5, rows, width, min(triton.next_power_of_2(width), 65536))
    return losses.sum() / rows, gradient


def reference(x, y):
    q, p = x.exp() / 2, y.exp() / 2
    return (p * y + q * x - (p + q) * (p + q).log()).sum() / len(x), q * (x - (p + q).log()) / len(x)


def inputs(rows, width, dtype, device):
    return tuple(torch.rand(rows, width, dtype=dtype, device=device) + 0.01 for _ in range(2))


problem = Problem(
    reference=reference, inputs=inputs, shapes=[{"rows": 4096, "width": 4096}], dtype=torch.float32, allow=["torch"]
)
