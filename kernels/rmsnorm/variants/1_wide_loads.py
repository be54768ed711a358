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


def run(x, weight, *, BLOCK=2048, num_warps=4):
    rows, cols = x.shape
    y = torch.empty_like(x)
    _rmsnorm_kernel[(rows,)](x, weight, y, cols, 1e-6, BLOCK, num_warps=num_warps)
    return y
