"""RoPE with one program for each token, which reads the token's angles once for all its query and key heads.

A rotation's gradient is its transpose, so the backward pass is the same kernel with the sines changed over.
"""

import torch
import triton
import triton.language as tl

SPACE = {"HEADS": [8, 16], "num_warps": [2, 4]}


@triton.jit
def _turn(x_ptr, y_ptr, heads, cos_low, cos_high, into_low, into_high, HALF: tl.constexpr, HEADS: tl.constexpr):
    at = tl.arange(0, cos_low.shape[0])[None, :]
    for start in range(0, heads, HEADS):
        head = start + tl.arange(0, HEADS)[:, None]
        offsets = (tl.program_id(0).to(tl.int64) * heads + head) * 2 * HALF + at
        mask = (head < heads) & (at < HALF)
        low = tl.load(x_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
        high = tl.load(x_ptr + offsets + HALF, mask=mask, other=0.0).to(tl.float32)
        new_low, new_high = (
            low * cos_low[None, :] + high * into_low[None, :],
            high * cos_high[None, :] + low * into_high[None, :],
        )
        tl.store(y_ptr + offsets, new_low.to(y_ptr.dtype.element_ty), mask=mask)
        tl.store(y_ptr + offsets + HALF, new_high.to(y_ptr.dtype.element_ty), mask=mask)


@triton.jit
def _halves(ptr, HALF: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    low, high = tl.load(ptr + at, mask=at < HALF, other=0.0), tl.load(ptr + HALF + at, mask=at < HALF, other=0.0)
    return low.to(tl.float32), high.to(tl.float32)


@triton.jit
def _rope_kernel(
    q_ptr, k_ptr, cos_ptr, sin_ptr, new_q_ptr, new_k_ptr, heads, kv_heads, table_rows,
    HALF: tl.constexpr, BLOCK: tl.constexpr, HEADS: tl.constexpr, BACKWARD: tl.constexpr,
):  # fmt: skip
    row = (tl.program_id(0) % table_rows).to(tl.int64) * 2 * HALF
    cos_low, cos_high = _halves(cos_ptr + row, HALF, BLOCK)
    sin_low, sin_high = _halves(sin_ptr + row, HALF, BLOCK)
    into_low, into_high = (sin_high, -sin_low) if BACKWARD else (-sin_low, sin_high)
    _turn(q_ptr, new_q_ptr, heads, cos_low, cos_high, into_low, into_high, HALF, HEADS)
    _turn(k_ptr, new_k_ptr, kv_heads, cos_low, cos_high, into_low, into_high, HALF, HEADS)


def _rotate(q, k, cos, sin, dtypes, heads_at_once, warps, *, backward):
    batch, length, heads, head_dim = q.shape
    new_q, new_k = torch.empty_like(q, dtype=dtypes[0]), torch.empty_like(k, dtype=dtypes[1])
    table_rows, half = cos.numel() // head_dim, head_dim // 2  # The table may also have rows for each sequence.
    _rope_kernel[(batch * length,)](
        q, k, cos, sin, new_q, new_k, heads, k.shape[2], table_rows,
        half, triton.next_power_of_2(half), heads_at_once, backward, num_warps=warps,
    )  # fmt: skip
    return new_q, new_k


class Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, cos, sin, *config):
        ctx.save_for_backward(cos, sin)
        ctx.dtypes, ctx.config = (q.dtype, k.dtype), config
        promoted = [torch.promote_types(each, cos.dtype) for each in ctx.dtypes]
        return _rotate(q, k, cos, sin, promoted, *config, backward=False)

    @staticmethod
    def backward(ctx, dq, dk):
        return *_rotate(dq, dk, *ctx.saved_tensors, ctx.dtypes, *ctx.config, backward=True), None, None, None, None


def run(q, k, cos, sin, *, HEADS=16, num_warps=4):
    return Rope.apply(q, k, cos, sin, HEADS, num_warps)
