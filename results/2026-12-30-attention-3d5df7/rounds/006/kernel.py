"""Take the exponentials while the tensor cores multiply the tile before.

A tile's second product needs its softmax, so each waits for the other. Here that product comes one trip late: it
is issued, and runs on while the next tile's exponentials are taken. Tiles are square and are walked back from the
diagonal, so only the first trip is masked. Its late product is of zeros: a first tile outside the loop would save
that, and would hold the shared memory that the third stage needs.
"""

import math

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

ADDRESSES = ["vector_math"]
BUILDS_ON = "5_longest_first.py"
SPACE = {"BLOCK": [64, 128], "num_stages": [2, 3]}


@triton.jit
def _attention_kernel(
    q_desc, k_desc, v_desc, out_desc, band, group, seq, scale,
    HEAD_DIM: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    tiles = tl.cdiv(seq, BLOCK)
    first_head = tl.program_id(0) // (band * tiles) * band
    width = tl.minimum(band, tl.num_programs(0) // tiles - first_head)
    place = tl.program_id(0) % (band * tiles)
    head = first_head + place % width
    first = (tiles - 1 - place // width) * BLOCK
    kv_head = head // group
    q = q_desc.load([head, first, 0]).reshape(BLOCK, HEAD_DIM)

    top = tl.full([BLOCK], float("-inf"), tl.float32)
    total, shrink = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    p = tl.zeros([BLOCK, BLOCK], tl.float32)
    acc = tl.zeros([BLOCK, HEAD_DIM], tl.float32)
    # Values hoisted out of the loop would take registers that are not there.
    for done in tl.range(0, first + BLOCK, BLOCK, disable_licm=True):
        k = k_desc.load([kv_head, first - done, 0]).reshape(BLOCK, HEAD_DIM)
        v = v_desc.load([kv_head, first - tl.maximum(done - BLOCK, 0), 0]).reshape(BLOCK, HEAD_DIM)
        # Cast here: a tile that entered the loop in 16 bits would reach the tensor cores through shared memory.
        pending = p.to(q.dtype)
        scores = tl.dot(q, tl.trans(k))
        if done == 0:
            scores = tl.where(tl.arange(0, BLOCK)[None, :] <= tl.arange(0, BLOCK)[:, None], scores, float("-inf"))
        acc = tl.dot(pending, v, acc * shrink[:, None])
        new_top = tl.maximum(top, tl.max(scores, 1) * scale)
        p = tl.exp2(scores * scale - new_top[:, None])
        shrink = tl.exp2(top - new_top)
        total = total * shrink + tl.sum(p, 1)
        top = new_top
    acc = tl.dot(p.to(q.dtype), v_desc.load([kv_head, 0, 0]).reshape(BLOCK, HEAD_DIM), acc * shrink[:, None])
    out_desc.store([head, first, 0], (acc / total[:, None]).to(q.dtype).reshape(1, BLOCK, HEAD_DIM))


def _tiles_of(tensor, rows):
    return TensorDescriptor.from_tensor(tensor.flatten(0, -3), [1, rows, tensor.shape[-1]])


def run(q, k, v, *, BLOCK=128, num_stages=3):
    batch, kv_heads, group, seq, head_dim = q.shape
    out = torch.empty_like(q)
    descriptors = [_tiles_of(each, BLOCK) for each in (q, k, v, out)]
    scale = head_dim**-0.5 * math.log2(math.e)
    head_bytes = 2 * seq * head_dim * k.element_size()
    band = group * max(1, torch.cuda.get_device_properties(q.device).L2_cache_size // 2 // head_bytes)
    grid = (batch * kv_heads * group * triton.cdiv(seq, BLOCK),)
    # Four warps for every 64 queries: that is the height of one warpgroup's matrix instruction.
    _attention_kernel[grid](
        *descriptors, band, group, seq, scale, head_dim, BLOCK,
        num_warps=BLOCK // 16, num_stages=num_stages,
    )  # fmt: skip
    return out
