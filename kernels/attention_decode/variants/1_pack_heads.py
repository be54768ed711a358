"""Read each cache once for its whole group of heads, and stop at its length.

The group's queries become the rows of a tile, so the products go to the tensor cores, and the loop's loads are
pipelined. Most of the tile's 16 rows are padding, which costs nothing while memory is the limit.
"""

import math

import torch
import triton
import triton.language as tl

ADDRESSES = ["tensor_cores_unused", "cache_traffic", "vector_math", "latency"]
SPACE = {"BLOCK_N": [64, 128], "num_stages": [3, 4]}
ROWS = tl.constexpr(16)


@triton.jit
def _decode_kernel(
    q_ptr, k_ptr, v_ptr, lengths_ptr, out_ptr, kv_heads, group, capacity, scale,
    HEAD_DIM: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    cache = tl.program_id(0)
    length = tl.load(lengths_ptr + cache // kv_heads)
    base = cache.to(tl.int64) * capacity * HEAD_DIM
    rows, dims = tl.program_id(1) * ROWS + tl.arange(0, ROWS), tl.arange(0, HEAD_DIM)
    own = (cache * group + rows[:, None]) * HEAD_DIM + dims[None, :]
    q = tl.load(q_ptr + own, mask=rows[:, None] < group, other=0.0)

    top = tl.full([ROWS], float("-inf"), tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    acc = tl.zeros([ROWS, HEAD_DIM], tl.float32)
    for start in range(0, length, BLOCK_N):
        keys = start + tl.arange(0, BLOCK_N)
        tile = keys[:, None] * HEAD_DIM + dims[None, :]
        k = tl.load(k_ptr + base + tile, mask=keys[:, None] < length, other=0.0)
        v = tl.load(v_ptr + base + tile, mask=keys[:, None] < length, other=0.0)
        scores = tl.where(keys[None, :] < length, tl.dot(q, tl.trans(k)) * scale, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        p = tl.exp2(scores - new_top[:, None])
        shrink = tl.exp2(top - new_top)
        total = total * shrink + tl.sum(p, 1)
        acc = tl.dot(p.to(v.dtype), v, acc * shrink[:, None])
        top = new_top
    tl.store(out_ptr + own, (acc / total[:, None]).to(q.dtype), mask=rows[:, None] < group)


def run(q, k_cache, v_cache, lengths, *, BLOCK_N=64, num_stages=3):
    batch, kv_heads, group, head_dim = q.shape
    out = torch.empty_like(q)
    scale = head_dim**-0.5 * math.log2(math.e)
    _decode_kernel[batch * kv_heads, triton.cdiv(group, ROWS.value)](
        q, k_cache, v_cache, lengths, out, kv_heads, group, k_cache.shape[2], scale, head_dim, BLOCK_N,
        num_stages=num_stages,
    )  # fmt: skip
    return out
