"""Liger's dynamic tanh, forward, without a bias. Its autotuner's choice is unknown, so this takes a middle one."""

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from workbench import Problem


@triton.jit
def _kernel(x, slope, gains, y, width, BLOCK: tl.constexpr):
    row, at = tl.program_id(1).to(tl.int64), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + row * width + at, at < width, 0).to(tl.float32)
    result = libdevice.tanh(tl.load(slope).to(tl.float32) * values) * tl.load(gains + at, at < width, 0)
    tl.store(y + row * width + at, result, at < width)


def run(x, slope, gains, *, num_warps=8):
    y = torch.empty_like(x)
    _kernel[triton.cdiv(x.shape[1], 2048), len(x)](x, slope, gains, y, x.shape[1], 2048, num_warps=num_warps)
    return y


def reference(x, slope, gains):
    return (slope * x).tanh() * gains


def inputs(rows, width, dtype, device):
    return (
        torch.randn(rows, width, dtype=dtype, device=device),
        torch.randn(1, dtype=dtype, device=device),
        torch.randn(width, dtype=dtype, device=device),
    )


problem = Problem(reference=reference, inputs=inputs, shapes=[{"rows": 4096, "width": 4096}], dtype=torch.bfloat16)
