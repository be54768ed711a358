"""Load 16 bytes or more for each thread in every trip.

A load takes hundreds of cycles however small it is, so bandwidth depends on how many bytes are in flight. With
eight or more neighbouring elements to a thread, the compiler emits 128-bit loads.
"""

import torch
import triton
import triton.language as tl

ADDRESSES = ["latency", "addressing"]
SPACE = {"BLOCK": [1024, 2048, 4096], "num_warps": [4, 8]}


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


def run(x, *, BLOCK=2048, num_warps=4):
    rows, cols = x.shape
    y = torch.empty_like(x)
    _softmax_kernel[(rows,)](x, y, cols, BLOCK, num_warps=num_warps)
    return y
