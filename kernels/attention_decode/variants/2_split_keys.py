"""Split the keys into equal chunks, and join the chunks' results in a second kernel.

With a program for each cache, the longest request runs on alone, on a few SMs that cannot draw the whole bandwidth.
Chunks are equal whatever the lengths are, and a program whose chunk lies past the length returns at once. The
lengths stay on the GPU, so the call can be captured in a CUDA graph.
"""

import math

import torch
import triton
import triton.language as tl

ADDRESSES = ["tail", "occupancy"]
BUILDS_ON = "1_pack_heads.py"
SPACE = {"CHUNK": [256, 512, 1024], "BLOCK_N": [32, 64], "num_stages": [3, 4]}
ROWS = tl.constexpr(16)
JOINED = tl.constexpr(32)


@triton.jit
def _chunk_kernel(
    q_ptr, k_ptr, v_ptr, lengths_ptr, parts_ptr, tops_ptr, totals_ptr, kv_heads, group, capacity, scale,
    HEAD_DIM: tl.constexpr, CHUNK: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    # The first chunks of all the caches come first. The last ones, which are mostly empty, fill the end.
    cache, chunk = tl.program_id(0), tl.program_id(1)
    end = tl.minimum(tl.load(lengths_ptr + cache // kv_heads), (chunk + 1) * CHUNK)
    if end <= chunk * CHUNK:
        return
    base = cache.to(tl.int64) * capacity * HEAD_DIM
    rows, dims = tl.program_id(2) * ROWS + tl.arange(0, ROWS), tl.arange(0, HEAD_DIM)
    heads = cache * group + rows
    q = tl.load(q_ptr + heads[:, None] * HEAD_DIM + dims[None, :], mask=rows[:, None] < group, other=0.0)

    top = tl.full([ROWS], float("-inf"), tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    acc = tl.zeros([ROWS, HEAD_DIM], tl.float32)
    for start in range(chunk * CHUNK, end, BLOCK_N):
        keys = start + tl.arange(0, BLOCK_N)
        tile = keys[:, None] * HEAD_DIM + dims[None, :]
        k = tl.load(k_ptr + base + tile, mask=keys[:, None] < end, other=0.0)
        v = tl.load(v_ptr + base + tile, mask=keys[:, None] < end, other=0.0)
        scores = tl.where(keys[None, :] < end, tl.dot(q, tl.trans(k)) * scale, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        p = tl.exp2(scores - new_top[:, None])
        shrink = tl.exp2(top - new_top)
        total = total * shrink + tl.sum(p, 1)
        acc = tl.dot(p.to(v.dtype), v, acc * shrink[:, None])
        top = new_top
    places = heads.to(tl.int64) * tl.num_programs(1) + chunk
    tl.store(parts_ptr + places[:, None] * HEAD_DIM + dims[None, :], acc, mask=rows[:, None] < group)
    tl.store(tops_ptr + places, top, mask=rows < group)
    tl.store(totals_ptr + places, total, mask=rows < group)


@triton.jit
def _join_kernel(
    parts_ptr, tops_ptr, totals_ptr, lengths_ptr, out_ptr, heads, chunks,
    HEAD_DIM: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    head, dims = tl.program_id(0), tl.arange(0, HEAD_DIM)
    used = tl.cdiv(tl.load(lengths_ptr + head // heads), CHUNK)
    top, total = float("-inf"), 0.0
    acc = tl.zeros([HEAD_DIM], tl.float32)
    for start in range(0, used, JOINED):
        at = start + tl.arange(0, JOINED)
        places = head.to(tl.int64) * chunks + at
        parts = tl.load(parts_ptr + places[:, None] * HEAD_DIM + dims[None, :], mask=at[:, None] < used, other=0.0)
        tops = tl.load(tops_ptr + places, mask=at < used, other=float("-inf"))
        totals = tl.load(totals_ptr + places, mask=at < used, other=0.0)
        new_top = tl.maximum(top, tl.max(tops))
        weights = tl.exp2(tops - new_top)
        shrink = tl.exp2(top - new_top)
        total = total * shrink + tl.sum(weights * totals)
        acc = acc * shrink + tl.sum(weights[:, None] * parts, 0)
        top = new_top
    tl.store(out_ptr + head * HEAD_DIM + dims, (acc / total).to(out_ptr.dtype.element_ty))


def run(q, k_cache, v_cache, lengths, *, CHUNK=512, BLOCK_N=64, num_stages=3):
    (batch, kv_heads, group, head_dim), capacity = q.shape, k_cache.shape[2]
    heads, chunks = kv_heads * group, triton.cdiv(capacity, CHUNK)
    out = torch.empty_like(q)
    parts = q.new_empty((batch * heads, chunks, head_dim), dtype=torch.float32)
    tops, totals = (q.new_empty((batch * heads, chunks), dtype=torch.float32) for _ in range(2))
    scale = head_dim**-0.5 * math.log2(math.e)
    _chunk_kernel[batch * kv_heads, chunks, triton.cdiv(group, ROWS.value)](
        q, k_cache, v_cache, lengths, parts, tops, totals, kv_heads, group, capacity, scale, head_dim, CHUNK, BLOCK_N,
        num_stages=num_stages,
    )  # fmt: skip
    _join_kernel[(batch * heads,)](parts, tops, totals, lengths, out, heads, chunks, head_dim, CHUNK)
    return out
