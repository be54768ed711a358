"""Liger's RMSNorm, forward, with Llama's order of casts."""

import torch
import triton
import triton.language as tl

from workbench import Problem


@triton.jit
def _kernel(x, weight, y, scales, width, BLOCK: tl.constexpr):
    row, at = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    values = tl.load(x + row * width + at, at < width, 0).to(tl.float32)
    gains = tl.load(weight + at, at < width, 0)
    scale = tl.rsqrt(tl.sum(values * values) / width + 1e-6)
    tl.store(scales + row, scale)
    tl.store(y + row * width + at, (values * scale).to(gains.dtype) * gains, at < width)


def run(x, weight, *, num_warps=4):
    (rows, width), y = x.shape, torch.empty_like(x)
    scales = x.new_empty(rows, dtype=torch.float32)
    _kernel[(rows,)](x, weight, y, scales, width, triton.next_power_of_2(width), num_warps=num_warps)
    return y


def reference(x, weight):
    return torch.nn.functional.rms_norm(x, weight.shape, eps=1e-6) * weight


def inputs(rows, width, dtype, device):
    return torch.randn(rows, width, dtype=dtype, device=device), torch.randn(width, dtype=dtype, device=device)


problem = Problem(reference=reference, inputs=inputs, shapes=[{"rows": 4096, "width": 4096}], dtype=torch.bfloat16)
