"""Use exp2, with the softmax scale and log2(e) folded into one factor.

The hardware's exponential is base 2, so `tl.exp(s * scale - top)` costs two multiplications for each score.
Keeping the running maximum in scaled units turns them and the subtraction into one fused multiply-add.
"""

import math

import torch
import triton
import triton.language as tl

ADDRESSES = ["vector_math"]
BUILDS_ON = "1_skip_masked_blocks.py"
SPACE = {"BLOCK_M": [64, 128], "BLOCK_N": [64, 128], "num_stages": [2, 3]}


@triton.jit
def _attention_kernel(
    q_ptr, k_ptr, v_ptr, out_ptr, group, seq, scale,
    HEAD_DIM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    tiles = tl.cdiv(seq, BLOCK_M)
    head = tl.program_id(0) // tiles
    first = tl.program_id(0) % tiles * BLOCK_M
    # All the heads together may pass 2**31 elements.
    base = (head // group).to(tl.int64) * seq * HEAD_DIM
    rows = first + tl.arange(0, BLOCK_M)
    dims = tl.arange(0, HEAD_DIM)
    own = head.to(tl.int64) * seq * HEAD_DIM + rows[:, None] * HEAD_DIM + dims[None, :]
    q = tl.load(q_ptr + own, mask=rows[:, None] < seq, other=0.0)

    top = tl.full([BLOCK_M], float("-inf"), tl.float32)
    total = tl.zeros([BLOCK_M], tl.float32)
    acc = tl.zeros([BLOCK_M, HEAD_DIM], tl.float32)
    for start in range(0, tl.minimum(first + BLOCK_M, seq), BLOCK_N):
        keys = start + tl.arange(0, BLOCK_N)
        tile = keys[:, None] * HEAD_DIM + dims[None, :]
        k = tl.load(k_ptr + base + tile, mask=keys[:, None] < seq, other=0.0)
        v = tl.load(v_ptr + base + tile, mask=keys[:, None] < seq, other=0.0)
        scores = tl.dot(q, tl.trans(k))
        scores = tl.where(keys[None, :] <= rows[:, None], scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1) * scale)
        p = tl.exp2(scores * scale - new_top[:, None])
        shrink = tl.exp2(top - new_top)
        total = total * shrink + tl.sum(p, 1)
        acc = tl.dot(p.to(v.dtype), v, acc * shrink[:, None])
        top = new_top
    tl.store(out_ptr + own, (acc / total[:, None]).to(q.dtype), mask=rows[:, None] < seq)


def run(q, k, v, *, BLOCK_M=128, BLOCK_N=64, num_stages=2):
    batch, kv_heads, group, seq, head_dim = q.shape
    out = torch.empty_like(q)
    scale = head_dim**-0.5 * math.log2(math.e)
    grid = (batch * kv_heads * group * triton.cdiv(seq, BLOCK_M),)
    # Four warps for every 64 queries: that is the height of one warpgroup's matrix instruction.
    _attention_kernel[grid](
        q, k, v, out, group, seq, scale, head_dim, BLOCK_M, BLOCK_N,
        num_warps=BLOCK_M // 16, num_stages=num_stages,
    )  # fmt: skip
    return out
