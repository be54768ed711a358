"""Plain SwiGLU: one program walks along its row, and each thread loads one element at a time."""

import torch
import triton
import triton.language as tl


@triton.jit
def _swiglu_kernel(gate_ptr, up_ptr, out_ptr, width, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * width
    for start in range(0, width, BLOCK):
        at = start + tl.arange(0, BLOCK)
        gate = tl.load(gate_ptr + row + at, mask=at < width, other=0.0).to(tl.float32)
        up = tl.load(up_ptr + row + at, mask=at < width, other=0.0).to(tl.float32)
        tl.store(out_ptr + row + at, (gate * tl.sigmoid(gate) * up).to(out_ptr.dtype.element_ty), mask=at < width)


def run(gate, up):
    tokens, width = gate.shape
    out = torch.empty_like(gate)
    _swiglu_kernel[(tokens,)](gate, up, out, width, BLOCK=128)
    return out
