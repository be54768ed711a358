"""Treat the tensors as flat, and load 16 bytes at a time.

Rows mean nothing to this operator. Equal blocks of the whole tensor waste no lanes at the end of a row and fill the
GPU at any number of tokens, and every load of a program is in flight before the first is used.
"""

import torch
import triton
import triton.language as tl

ADDRESSES = ["latency", "addressing", "tail"]
SPACE = {"BLOCK": [1024, 2048, 4096]}


@triton.jit
def _swiglu_kernel(gate_ptr, up_ptr, out_ptr, size, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(gate_ptr + at, mask=at < size, other=0.0).to(tl.float32)
    up = tl.load(up_ptr + at, mask=at < size, other=0.0).to(tl.float32)
    tl.store(out_ptr + at, (gate * tl.sigmoid(gate) * up).to(out_ptr.dtype.element_ty), mask=at < size)


def run(gate, up, *, BLOCK=2048):
    out = torch.empty_like(gate)
    _swiglu_kernel[(triton.cdiv(out.numel(), BLOCK),)](gate, up, out, out.numel(), BLOCK)
    return out
