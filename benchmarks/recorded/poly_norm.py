"""Liger's PolyNorm, forward: a weighted sum of a row's first three powers, each scaled by its own RMS."""

import torch
import triton
import triton.language as tl

from workbench import Problem


@triton.jit
def _kernel(x, weights, y, scales, width, BLOCK: tl.constexpr):
    row, at = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    values = tl.load(x + row * width + at, at < width, 0)
    power, result = values, tl.load(weights + 3).to(tl.float32)
    for number in tl.static_range(3):
        scale = tl.rsqrt(tl.sum(power * power) / width + 1e-6)
        tl.store(scales + 3 * row + number, scale)
        result += tl.load(weights + number) * (power * scale)
        power *= values
    tl.store(y + row * width + at, result, at < width)


def run(x, weights, *, num_warps=4):
    (rows, width), y = x.shape, torch.empty_like(x)
    scales = x.new_empty(rows, 3, dtype=torch.float32)
    _kernel[(rows,)](x, weights, y, scales, width, triton.next_power_of_2(width), num_warps=num_warps)
    return y


def reference(x, weights):
    norms = (torch.nn.functional.rms_norm(x ** (n + 1), x.shape[1:], eps=1e-6) * weights[n] for n in range(3))
    return sum(norms, weights[3])


def inputs(rows, width, dtype, device):
    return torch.randn(rows, width, dtype=dtype, device=device), torch.randn(4, dtype=dtype, device=device)


problem = Problem(reference=reference, inputs=inputs, shapes=[{"rows": 4096, "width": 4096}], dtype=torch.bfloat16)
