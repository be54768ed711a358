"""Liger's LayerNorm, forward: a row on chip, with its mean and its scale kept for the backward pass."""

import torch
import triton
import triton.language as tl

from workbench import Problem


@triton.jit
def _kernel(x, weight, bias, y, means, scales, width, BLOCK: tl.constexpr):
    row, at = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    gains = tl.load(weight + at, at < width, 0).to(tl.float32)
    shifts = tl.load(bias + at, at < width, 0).to(tl.float32)
    values = tl.load(x + row * width + at, at < width, 0).to(tl.float32)
    mean = tl.sum(values) / width
    centred = tl.where(at < width, values - mean, 0)
    scale = tl.rsqrt(tl.sum(centred * centred) / width + 1e-6)
    tl.store(means + row, mean)
    tl.store(scales + row, scale)
    tl.store(y + row * width + at, centred * scale * gains + shifts, at < width)


def run(x, weight, bias, *, num_warps=4):
    (rows, width), y = x.shape, torch.empty_like(x)
    kept = x.new_empty(rows), x.new_empty(rows)
    _kernel[(rows,)](x, weight, bias, y, *kept, width, triton.next_power_of_2(width), num_warps=num_warps)
    return y


def reference(x, weight, bias):
    return torch.nn.functional.layer_norm(x, weight.shape, weight, bias, 1e-6)


def inputs(rows, width, dtype, device):
    return torch.randn(rows, width, dtype=dtype, device=device), *(
        torch.randn(width, dtype=dtype, device=device) for _ in range(2)
    )


problem = Problem(reference=reference, inputs=inputs, shapes=[{"rows": 4096, "width": 4096}], dtype=torch.float32)
