"""Plain softmax: one program walks its row three times.

It finds the maximum, then the sum of the exponentials, and then writes the row. Each thread loads one element
at a time.
"""

import torch
import triton
import triton.language as tl


@triton.jit
def _softmax_kernel(x_ptr, y_ptr, cols, BLOCK: tl.constexpr):
    x_ptr += tl.program_id(0).to(tl.int64) * cols
    y_ptr += tl.program_id(0).to(tl.int64) * cols
    tops = tl.full([BLOCK], float("-inf"), tl.float32)
    for start in range(0, cols, BLOCK):
        at = start + tl.arange(0, BLOCK)
        tops = tl.maximum(tops, tl.load(x_ptr + at, mask=at < cols, other=float("-inf")).to(tl.float32))
    top = tl.max(tops)
    totals = tl.zeros([BLOCK], tl.float32)
    for start in range(0, cols, BLOCK):
        at = start + tl.arange(0, BLOCK)
        totals += tl.exp(tl.load(x_ptr + at, mask=at < cols, other=float("-inf")).to(tl.float32) - top)
    total = tl.sum(totals)
    for start in range(0, cols, BLOCK):
        at = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + at, mask=at < cols, other=0.0).to(tl.float32)
        tl.store(y_ptr + at, (tl.exp(x - top) / total).to(y_ptr.dtype.element_ty), mask=at < cols)


def run(x):
    rows, cols = x.shape
    y = torch.empty_like(x)
    _softmax_kernel[(rows,)](x, y, cols, BLOCK=128)
    return y
