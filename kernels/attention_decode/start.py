"""Plain decoding with an online softmax.

One program takes one query head of one request, and walks over the whole cache. The length is only a mask.
"""

import torch
import triton
import triton.language as tl


@triton.jit
def _decode_kernel(
    q_ptr, k_ptr, v_ptr, lengths_ptr, out_ptr, kv_heads, group, capacity, scale,
    HEAD_DIM: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    cache = tl.program_id(0) // group
    length = tl.load(lengths_ptr + cache // kv_heads)
    base = cache.to(tl.int64) * capacity * HEAD_DIM
    dims = tl.arange(0, HEAD_DIM)
    q = tl.load(q_ptr + tl.program_id(0) * HEAD_DIM + dims).to(tl.float32)

    top, total = float("-inf"), 0.0
    acc = tl.zeros([HEAD_DIM], tl.float32)
    for start in range(0, capacity, BLOCK_N):
        keys = start + tl.arange(0, BLOCK_N)
        tile = keys[:, None] * HEAD_DIM + dims[None, :]
        k = tl.load(k_ptr + base + tile, mask=keys[:, None] < length, other=0.0)
        v = tl.load(v_ptr + base + tile, mask=keys[:, None] < length, other=0.0)
        scores = tl.where(keys < length, tl.sum(k * q[None, :], 1) * scale, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores))
        p = tl.exp(scores - new_top)
        shrink = tl.exp(top - new_top)
        total = total * shrink + tl.sum(p)
        acc = acc * shrink + tl.sum(p[:, None] * v, 0)
        top = new_top
    tl.store(out_ptr + tl.program_id(0) * HEAD_DIM + dims, (acc / total).to(out_ptr.dtype.element_ty))


def run(q, k_cache, v_cache, lengths):
    batch, kv_heads, group, head_dim = q.shape
    out = torch.empty_like(q)
    _decode_kernel[(batch * kv_heads * group,)](
        q, k_cache, v_cache, lengths, out, kv_heads, group, k_cache.shape[2], head_dim**-0.5, head_dim, BLOCK_N=64
    )
    return out
