"""Plain tiled attention for training.

The forward pass keeps the log of each row's sum, from which the backward pass makes any tile of probabilities again.
One kernel walks over the keys for dq, and one over the queries for dk and dv. Causality is only a mask.
"""

import torch
import triton
import triton.language as tl

BLOCK = tl.constexpr(64)


@triton.jit
def _tile(ptr, head, rows, seq, HEAD_DIM: tl.constexpr):
    return ptr + head.to(tl.int64) * seq * HEAD_DIM + (rows[:, None] * HEAD_DIM + tl.arange(0, HEAD_DIM)[None, :])


@triton.jit
def _load(ptr, head, rows, seq, HEAD_DIM: tl.constexpr):
    return tl.load(_tile(ptr, head, rows, seq, HEAD_DIM), mask=rows[:, None] < seq, other=0.0)


@triton.jit
def _store(ptr, head, rows, seq, tile):
    tl.store(_tile(ptr, head, rows, seq, tile.shape[1]), tile.to(ptr.dtype.element_ty), mask=rows[:, None] < seq)


@triton.jit
def _forward_kernel(q_ptr, k_ptr, v_ptr, out_ptr, lse_ptr, group, seq, scale, HEAD_DIM: tl.constexpr):
    head, rows = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    q = _load(q_ptr, head, rows, seq, HEAD_DIM)
    top = tl.full([BLOCK], float("-inf"), tl.float32)
    total = tl.zeros([BLOCK], tl.float32)
    acc = tl.zeros([BLOCK, HEAD_DIM], tl.float32)
    for start in range(0, seq, BLOCK):
        keys = start + tl.arange(0, BLOCK)
        k, v = _load(k_ptr, head // group, keys, seq, HEAD_DIM), _load(v_ptr, head // group, keys, seq, HEAD_DIM)
        scores = tl.where(keys[None, :] <= rows[:, None], tl.dot(q, tl.trans(k)) * scale, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        p = tl.exp(scores - new_top[:, None])
        shrink = tl.exp(top - new_top)
        total = total * shrink + tl.sum(p, 1)
        acc = tl.dot(p.to(v.dtype), v, acc * shrink[:, None])
        top = new_top
    _store(out_ptr, head, rows, seq, acc / total[:, None])
    tl.store(lse_ptr + head * seq + rows, top + tl.log(total), mask=rows < seq)


@triton.jit
def _dq_kernel(
    q_ptr, k_ptr, v_ptr, out_ptr, do_ptr, lse_ptr, delta_ptr, dq_ptr, group, seq, scale, HEAD_DIM: tl.constexpr
):
    head, rows = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    q, do = _load(q_ptr, head, rows, seq, HEAD_DIM), _load(do_ptr, head, rows, seq, HEAD_DIM)
    lse = tl.load(lse_ptr + head * seq + rows, mask=rows < seq, other=0.0)
    # The softmax's gradient takes from each row its sum of p * dp, which is that of out * do.
    delta = tl.sum(_load(out_ptr, head, rows, seq, HEAD_DIM).to(tl.float32) * do, 1)
    tl.store(delta_ptr + head * seq + rows, delta, mask=rows < seq)
    dq = tl.zeros([BLOCK, HEAD_DIM], tl.float32)
    for start in range(0, seq, BLOCK):
        keys = start + tl.arange(0, BLOCK)
        k, v = _load(k_ptr, head // group, keys, seq, HEAD_DIM), _load(v_ptr, head // group, keys, seq, HEAD_DIM)
        p = tl.where(keys[None, :] <= rows[:, None], tl.exp(tl.dot(q, tl.trans(k)) * scale - lse[:, None]), 0.0)
        ds = p * (tl.dot(do, tl.trans(v)) - delta[:, None])
        dq = tl.dot(ds.to(k.dtype), k, dq)
    _store(dq_ptr, head, rows, seq, dq * scale)


@triton.jit
def _dkv_kernel(
    q_ptr, k_ptr, v_ptr, do_ptr, lse_ptr, delta_ptr, dk_ptr, dv_ptr, group, seq, scale, HEAD_DIM: tl.constexpr
):
    """Its tiles of scores are transposed, with a row for each key."""
    kv_head, keys = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    k, v = _load(k_ptr, kv_head, keys, seq, HEAD_DIM), _load(v_ptr, kv_head, keys, seq, HEAD_DIM)
    dk = tl.zeros([BLOCK, HEAD_DIM], tl.float32)
    dv = tl.zeros([BLOCK, HEAD_DIM], tl.float32)
    for head in range(kv_head * group, (kv_head + 1) * group):
        for start in range(0, seq, BLOCK // 2):
            rows = start + tl.arange(0, BLOCK // 2)
            q, do = _load(q_ptr, head, rows, seq, HEAD_DIM), _load(do_ptr, head, rows, seq, HEAD_DIM)
            lse = tl.load(lse_ptr + head * seq + rows, mask=rows < seq, other=0.0)
            delta = tl.load(delta_ptr + head * seq + rows, mask=rows < seq, other=0.0)
            p = tl.where(keys[:, None] <= rows[None, :], tl.exp(tl.dot(k, tl.trans(q)) * scale - lse[None, :]), 0.0)
            ds = p * (tl.dot(v, tl.trans(do)) - delta[None, :])
            dv = tl.dot(p.to(do.dtype), do, dv)
            dk = tl.dot(ds.to(q.dtype), q, dk)
    _store(dk_ptr, kv_head, keys, seq, dk * scale)
    _store(dv_ptr, kv_head, keys, seq, dv)


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v):
        batch, kv_heads, group, seq, head_dim = q.shape
        out, lse = torch.empty_like(q), q.new_empty(q.shape[:-1], dtype=torch.float32)
        grid = batch * kv_heads * group, triton.cdiv(seq, BLOCK.value)
        _forward_kernel[grid](q, k, v, out, lse, group, seq, head_dim**-0.5, head_dim, num_stages=2)
        ctx.save_for_backward(q, k, v, out, lse)
        return out

    @staticmethod
    def backward(ctx, do):
        q, k, v, out, lse = ctx.saved_tensors
        batch, kv_heads, group, seq, head_dim = q.shape
        dq, dk, dv, delta = map(torch.empty_like, (q, k, v, lse))
        do, tiles, sizes = do.contiguous(), triton.cdiv(seq, BLOCK.value), (group, seq, head_dim**-0.5, head_dim)
        _dq_kernel[batch * kv_heads * group, tiles](q, k, v, out, do, lse, delta, dq, *sizes, num_stages=2)
        _dkv_kernel[batch * kv_heads, tiles](q, k, v, do, lse, delta, dk, dv, *sizes, num_stages=2)
        return dq, dk, dv


def run(q, k, v):
    return Attention.apply(q, k, v)
