"""Plain RMSNorm: one program walks its row twice.

It adds up the squares, and then scales and writes the row. Each thread loads one element at a time.
"""

import torch
import triton
import triton.language as tl


@triton.jit
def _rmsnorm_kernel(x_ptr, weight_ptr, y_ptr, cols, eps, BLOCK: tl.constexpr):
    x_ptr += tl.program_id(0).to(tl.int64) * cols
    y_ptr += tl.program_id(0).to(tl.int64) * cols
    squares = tl.zeros([BLOCK], tl.float32)
    for start in range(0, cols, BLOCK):
        at = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + at, mask=at < cols, other=0.0).to(tl.float32)
        squares += x * x
    scale = tl.rsqrt(tl.sum(squares) / cols + eps)
    for start in range(0, cols, BLOCK):
        at = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + at, mask=at < cols, other=0.0).to(tl.float32)
        weight = tl.load(weight_ptr + at, mask=at < cols, other=0.0).to(tl.float32)
        tl.store(y_ptr + at, (x * scale * weight).to(y_ptr.dtype.element_ty), mask=at < cols)


def run(x, weight):
    rows, cols = x.shape
    y = torch.empty_like(x)
    _rmsnorm_kernel[(rows,)](x, weight, y, cols, 1e-6, BLOCK=128)
    return y
