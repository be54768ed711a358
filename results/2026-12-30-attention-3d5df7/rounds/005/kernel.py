"""Launch the longest programs first.

Under a causal mask the last queries of a head have the most keys. Launched last, they run on while most of
the GPU idles. Here the tiles go from last to first, across a band of heads whose keys and values fit in L2
together, so that short programs fill the end.
"""

import math

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

ADDRESSES = ["tail"]
BUILDS_ON = "4_tma.py"
SPACE = {"BLOCK_M": [64, 128], "BLOCK_N": [64, 128], "num_stages": [2, 3]}


@triton.jit
def _absorb(scores, v, scale, top, total, acc):
    """One step of the online softmax. `top` is in scaled, base-2 units."""
    new_top = tl.maximum(top, tl.max(scores, 1) * scale)
    p = tl.exp2(scores * scale - new_top[:, None])
    shrink = tl.exp2(top - new_top)
    return new_top, total * shrink + tl.sum(p, 1), tl.dot(p.to(v.dtype), v, acc * shrink[:, None])


@triton.jit
def _attention_kernel(
    q_desc, k_desc, v_desc, out_desc, band, group, seq, scale,
    HEAD_DIM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    tiles = tl.cdiv(seq, BLOCK_M)
    first_head = tl.program_id(0) // (band * tiles) * band
    width = tl.minimum(band, tl.num_programs(0) // tiles - first_head)
    place = tl.program_id(0) % (band * tiles)
    head = first_head + place % width
    first = (tiles - 1 - place // width) * BLOCK_M
    kv_head = head // group
    rows = first + tl.arange(0, BLOCK_M)
    q = q_desc.load([head, first, 0]).reshape(BLOCK_M, HEAD_DIM)

    top = tl.full([BLOCK_M], float("-inf"), tl.float32)
    total = tl.zeros([BLOCK_M], tl.float32)
    acc = tl.zeros([BLOCK_M, HEAD_DIM], tl.float32)
    diagonal = first // BLOCK_N * BLOCK_N
    for start in range(0, diagonal, BLOCK_N):
        k = k_desc.load([kv_head, start, 0]).reshape(BLOCK_N, HEAD_DIM)
        v = v_desc.load([kv_head, start, 0]).reshape(BLOCK_N, HEAD_DIM)
        top, total, acc = _absorb(tl.dot(q, tl.trans(k)), v, scale, top, total, acc)
    for start in range(diagonal, tl.minimum(first + BLOCK_M, seq), BLOCK_N):
        keys = start + tl.arange(0, BLOCK_N)
        k = k_desc.load([kv_head, start, 0]).reshape(BLOCK_N, HEAD_DIM)
        v = v_desc.load([kv_head, start, 0]).reshape(BLOCK_N, HEAD_DIM)
        scores = tl.where(keys[None, :] <= rows[:, None], tl.dot(q, tl.trans(k)), float("-inf"))
        top, total, acc = _absorb(scores, v, scale, top, total, acc)
    out_desc.store([head, first, 0], (acc / total[:, None]).to(q.dtype).reshape(1, BLOCK_M, HEAD_DIM))


def _tiles_of(tensor, rows):
    return TensorDescriptor.from_tensor(tensor.flatten(0, -3), [1, rows, tensor.shape[-1]])


def run(q, k, v, *, BLOCK_M=128, BLOCK_N=64, num_stages=2):
    batch, kv_heads, group, seq, head_dim = q.shape
    out = torch.empty_like(q)
    descriptors = _tiles_of(q, BLOCK_M), _tiles_of(k, BLOCK_N), _tiles_of(v, BLOCK_N), _tiles_of(out, BLOCK_M)
    scale = head_dim**-0.5 * math.log2(math.e)
    head_bytes = 2 * seq * head_dim * k.element_size()
    band = group * max(1, torch.cuda.get_device_properties(q.device).L2_cache_size // 2 // head_bytes)
    grid = (batch * kv_heads * group * triton.cdiv(seq, BLOCK_M),)
    # Four warps for every 64 queries: that is the height of one warpgroup's matrix instruction.
    _attention_kernel[grid](
        *descriptors, band, group, seq, scale, head_dim, BLOCK_M, BLOCK_N,
        num_warps=BLOCK_M // 16, num_stages=num_stages,
    )  # fmt: skip
    return out
