"""Liger's total variation distance, which writes its gradient in the forward pass."""

import torch
import triton
import triton.language as tl

from workbench import Problem


@triton.jit
def _kernel(p, q, losses, gradient, width, BLOCK: tl.constexpr):
    row, total = tl.program_id(0).to(tl.int64), 0.0
    for first in range(0, width, BLOCK):
        at = first + tl.arange(0, BLOCK)
        gap = tl.load(p + row * width + at, at < width, 0) - tl.load(q + row * width + at, at < width, 0)
        tl.store(gradient + row * width + at, tl.where(gap > 0, 0.5, -0.5), at < width)
        total += tl.sum(tl.abs(gap) / 2)
    tl.store(losses + row, total)


def run(p, q, *, num_warps=4):
    (rows, width), losses, gradient = p.shape, p.new_zeros(len(p)), torch.empty_like(p)
    _kernel[(rows,)](p, q, losses, gradient, width, min(triton.next_power_of_2(width), 16384), num_warps=num_warps)
    return losses.sum(), gradient


def reference(p, q):
    return (p - q).abs().sum() / 2, (p > q).to(p.dtype) - 0.5


def inputs(rows, width, dtype, device):
    return tuple(torch.rand(rows, width, dtype=dtype, device=device) + 0.01 for _ in range(2))


problem = Problem(
    reference=reference, inputs=inputs, shapes=[{"rows": 4096, "width": 4096}], dtype=torch.float32, allow=["torch"]
)
