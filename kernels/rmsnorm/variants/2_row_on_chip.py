"""Keep the row in registers, so that it is read once.

A row that is too long for that keeps its first BLOCK elements there, and the rest is read twice.
"""

import torch
import triton
import triton.language as tl

ADDRESSES = ["cache_traffic", "latency"]
BUILDS_ON = "1_wide_loads.py"
SPACE = {"PER_THREAD": [8, 16, 32]}
MAX_BLOCK = 8192
TAIL = tl.constexpr(1024)


@triton.jit
def _load(ptr, at, cols):
    return tl.load(ptr + at, mask=at < cols, other=0.0).to(tl.float32)


@triton.jit
def _rmsnorm_kernel(x_ptr, weight_ptr, y_ptr, cols, eps, BLOCK: tl.constexpr):
    x_ptr += tl.program_id(0).to(tl.int64) * cols
    y_ptr += tl.program_id(0).to(tl.int64) * cols
    head = tl.arange(0, BLOCK)
    held = _load(x_ptr, head, cols)
    squares = tl.sum(held * held)
    for start in range(BLOCK, cols, TAIL):
        x = _load(x_ptr, start + tl.arange(0, TAIL), cols)
        squares += tl.sum(x * x)
    scale = tl.rsqrt(squares / cols + eps)
    tl.store(y_ptr + head, (held * scale * _load(weight_ptr, head, cols)).to(y_ptr.dtype.element_ty), mask=head < cols)
    for start in range(BLOCK, cols, TAIL):
        at = start + tl.arange(0, TAIL)
        y = _load(x_ptr, at, cols) * scale * _load(weight_ptr, at, cols)
        tl.store(y_ptr + at, y.to(y_ptr.dtype.element_ty), mask=at < cols)


def run(x, weight, *, PER_THREAD=16):
    rows, cols = x.shape
    y = torch.empty_like(x)
    block = min(max(triton.next_power_of_2(cols), 1024), MAX_BLOCK)
    warps = min(block // PER_THREAD // 32, 32)
    _rmsnorm_kernel[(rows,)](x, weight, y, cols, 1e-6, block, num_warps=warps)
    return y
