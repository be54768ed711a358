"""Liger's SwiGLU for Megatron: a row holds the gate and then the other half."""

import torch
import triton
import triton.language as tl

from workbench import Problem


@triton.jit
def _kernel(x, y, width, BLOCK: tl.constexpr):
    row, at = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    gate = tl.load(x + 2 * row * width + at, at < width, 0).to(tl.float32)
    up = tl.load(x + (2 * row + 1) * width + at, at < width, 0)
    tl.store(y + row * width + at, (gate * tl.sigmoid(gate)).to(up.dtype) * up, at < width)


def run(x, *, num_warps=4):
    y = x.new_empty(len(x), x.shape[1] // 2)
    _kernel[(len(x),)](x, y, y.shape[1], triton.next_power_of_2(y.shape[1]), num_warps=num_warps)
    return y


def reference(x):
    gate, up = x.chunk(2, 1)
    return torch.nn.functional.silu(gate) * up


def inputs(rows, width, dtype, device):
    return (torch.randn(rows, 2 * width, dtype=dtype, device=device),)


problem = Problem(reference=reference, inputs=inputs, shapes=[{"rows": 4096, "width": 4096}], dtype=torch.bfloat16)
