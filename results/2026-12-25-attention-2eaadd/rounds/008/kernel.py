"""Tiled causal attention with an online softmax.

One program takes BLOCK_M queries of one head and walks over the keys up to its last query. The TMA unit moves
every tile: it computes the addresses, reads zeros past the end, and drops what is stored there.
"""

import math

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

SPACE = {"BLOCK_M": [64, 128], "BLOCK_N": [64, 128], "num_stages": [2, 3], "ROWS_PER_WARP": [16, 32]}
L2_BYTES = 16 * 2**20


@triton.jit
def _attention_kernel(
    q_tiles, k_tiles, v_tiles, out_tiles, heads, band, group, seq, scale,
    HEAD_DIM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    tiles = tl.cdiv(seq, BLOCK_M)
    # Longest first within a band of heads whose keys fit in L2 together, so that short programs fill the tail.
    start_head, place = tl.program_id(0) // (tiles * band) * band, tl.program_id(0) % (tiles * band)
    width = tl.minimum(band, heads - start_head)
    head = start_head + place % width
    kv_head = head // group
    first = (tiles - 1 - place // width) * BLOCK_M
    rows = first + tl.arange(0, BLOCK_M)
    q = q_tiles.load([head, first, 0]).reshape(BLOCK_M, HEAD_DIM)

    top = tl.full([BLOCK_M], float("-inf"), tl.float32)
    total = tl.zeros([BLOCK_M], tl.float32)
    acc = tl.zeros([BLOCK_M, HEAD_DIM], tl.float32)
    for start in range(0, tl.minimum(first + BLOCK_M, seq), BLOCK_N):
        k = k_tiles.load([kv_head, start, 0]).reshape(BLOCK_N, HEAD_DIM)
        v = v_tiles.load([kv_head, start, 0]).reshape(BLOCK_N, HEAD_DIM)
        scores = tl.dot(q, tl.trans(k))
        if start + BLOCK_N > first + 1:  # Only these tiles hold a key that is after a query.
            keys = start + tl.arange(0, BLOCK_N)
            scores = tl.where(keys[None, :] <= rows[:, None], scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1) * scale)
        # One fused multiply-add per score. `scale` includes log2(e).
        p = tl.exp2(scores * scale - new_top[:, None])
        shrink = tl.exp2(top - new_top)
        total = total * shrink + tl.sum(p, 1)
        acc = tl.dot(p.to(v.dtype), v, acc * shrink[:, None])
        top = new_top
    out_tiles.store([head, first, 0], (acc / total[:, None]).to(q.dtype).reshape(1, BLOCK_M, HEAD_DIM))


def _tiles(x, height):
    return TensorDescriptor.from_tensor(x.flatten(0, -3), [1, height, x.shape[-1]])


def run(q, k, v, *, BLOCK_M=128, BLOCK_N=64, num_stages=2, ROWS_PER_WARP=16):
    batch, kv_heads, group, seq, head_dim = q.shape
    out = torch.empty_like(q)
    heads = batch * kv_heads * group
    band = group * max(1, L2_BYTES // (2 * seq * head_dim * k.element_size()))
    grid = (heads * triton.cdiv(seq, BLOCK_M),)
    _attention_kernel[grid](
        _tiles(q, BLOCK_M), _tiles(k, BLOCK_N), _tiles(v, BLOCK_N), _tiles(out, BLOCK_M),
        heads, min(band, heads), group, seq, head_dim**-0.5 * math.log2(math.e), head_dim, BLOCK_M, BLOCK_N,
        num_warps=max(4, BLOCK_M // ROWS_PER_WARP), num_stages=num_stages,
    )  # fmt: skip
    return out
