"""Keep the row in registers, so that it is read once and each exponential is taken once.

A row that is too long for that keeps its first BLOCK elements there. The rest is read twice, with a running
maximum by which the sum is rescaled.
"""

import torch
import triton
import triton.language as tl

ADDRESSES = ["cache_traffic", "latency", "vector_math"]
BUILDS_ON = "1_wide_loads.py"
SPACE = {"PER_THREAD": [16, 32, 64]}
MAX_BLOCK = 32768
TAIL = tl.constexpr(1024)


@triton.jit
def _softmax_kernel(x_ptr, y_ptr, cols, BLOCK: tl.constexpr):
    x_ptr += tl.program_id(0).to(tl.int64) * cols
    y_ptr += tl.program_id(0).to(tl.int64) * cols
    head = tl.arange(0, BLOCK)
    held = tl.load(x_ptr + head, mask=head < cols, other=float("-inf")).to(tl.float32)
    # A finite floor, because the part that is held may be all -inf.
    top = tl.maximum(tl.max(held), -3.4e38)
    total = 0.0
    for start in range(BLOCK, cols, TAIL):
        at = start + tl.arange(0, TAIL)
        x = tl.load(x_ptr + at, mask=at < cols, other=float("-inf")).to(tl.float32)
        new_top = tl.maximum(top, tl.max(x))
        total = total * tl.exp(top - new_top) + tl.sum(tl.exp(x - new_top))
        top = new_top
    held = tl.exp(held - top)
    scale = 1.0 / (total + tl.sum(held))
    tl.store(y_ptr + head, (held * scale).to(y_ptr.dtype.element_ty), mask=head < cols)
    for start in range(BLOCK, cols, TAIL):
        at = start + tl.arange(0, TAIL)
        x = tl.load(x_ptr + at, mask=at < cols, other=0.0).to(tl.float32)
        tl.store(y_ptr + at, (tl.exp(x - top) * scale).to(y_ptr.dtype.element_ty), mask=at < cols)


def run(x, *, PER_THREAD=32):
    rows, cols = x.shape
    y = torch.empty_like(x)
    block = min(max(triton.next_power_of_2(cols), 1024), MAX_BLOCK)
    _softmax_kernel[(rows,)](x, y, cols, block, num_warps=min(max(block // PER_THREAD // 32, 1), 32))
    return y
