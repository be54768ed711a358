"""SwiGLU over flat blocks. The backward pass computes the sigmoid again, so silu(gate) is never stored."""

import torch
import triton
import triton.language as tl

SPACE = {"BLOCK": [1024, 2048, 4096]}


@triton.jit
def _load(ptr, at, size):
    return tl.load(ptr + at, mask=at < size, other=0.0).to(tl.float32)


@triton.jit
def _forward_kernel(gate_ptr, up_ptr, out_ptr, size, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    gate, up = _load(gate_ptr, at, size), _load(up_ptr, at, size)
    tl.store(out_ptr + at, (gate * tl.sigmoid(gate) * up).to(out_ptr.dtype.element_ty), mask=at < size)


@triton.jit
def _backward_kernel(gate_ptr, up_ptr, dout_ptr, dgate_ptr, dup_ptr, size, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    gate, up, dout = _load(gate_ptr, at, size), _load(up_ptr, at, size), _load(dout_ptr, at, size)
    sigmoid = tl.sigmoid(gate)
    dgate = dout * up * sigmoid * (1 + gate * (1 - sigmoid))
    tl.store(dgate_ptr + at, dgate.to(dgate_ptr.dtype.element_ty), mask=at < size)
    tl.store(dup_ptr + at, (dout * gate * sigmoid).to(dup_ptr.dtype.element_ty), mask=at < size)


class SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gate, up, block):
        out = torch.empty_like(gate, dtype=torch.promote_types(gate.dtype, up.dtype))
        _forward_kernel[(triton.cdiv(out.numel(), block),)](gate, up, out, out.numel(), block)
        ctx.save_for_backward(gate, up)
        ctx.block = block
        return out

    @staticmethod
    def backward(ctx, dout):
        gate, up = ctx.saved_tensors
        dgate, dup = torch.empty_like(gate), torch.empty_like(up)
        _backward_kernel[(triton.cdiv(up.numel(), ctx.block),)](gate, up, dout, dgate, dup, up.numel(), ctx.block)
        return dgate, dup, None


def run(gate, up, *, BLOCK=2048):
    return SwiGlu.apply(gate, up, BLOCK)
