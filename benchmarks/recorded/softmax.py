"""Liger's softmax, forward, with the row on chip."""

import torch
import triton
import triton.language as tl

from workbench import Problem


@triton.jit
def _kernel(x, y, width, BLOCK: tl.constexpr):
    row, at = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    values = tl.load(x + row * width + at, at < width, float("-inf")).to(tl.float32)
    powers = tl.exp(values - tl.max(values))
    tl.store(y + row * width + at, powers / tl.sum(powers), at < width)


def run(x, *, num_warps=4):
    y = torch.empty_like(x)
    _kernel[(len(x),)](x, y, x.shape[1], triton.next_power_of_2(x.shape[1]), num_warps=num_warps)
    return y


def reference(x):
    return x.softmax(1)


def inputs(rows, width, dtype, device):
    return (torch.randn(rows, width, dtype=dtype, device=device),)


problem = Problem(reference=reference, inputs=inputs, shapes=[{"rows": 4096, "width": 4096}], dtype=torch.bfloat16)
