"""Turn all the heads of a token in one program, queries and keys together.

The position and its row of the table are read once, not once for each head, and a tile of heads gives each thread
16-byte loads. The heads are asked for before the table, whose address has to wait for the position.
"""

import triton
import triton.language as tl

ADDRESSES = ["cache_traffic", "latency", "launches"]
SPACE = {"num_warps": [2, 4, 8]}


@triton.constexpr_function
def _padded(size):
    return triton.next_power_of_2(size)


@triton.jit
def _halves(x_ptr, HEADS: tl.constexpr, HALF: tl.constexpr):
    """Where this program's token has the first half of each head, which lanes are real, and both halves."""
    heads = tl.arange(0, _padded(HEADS))[:, None]
    at = tl.arange(0, _padded(HALF))[None, :]
    ptrs = x_ptr + tl.program_id(0).to(tl.int64) * HEADS * 2 * HALF + (heads * 2 * HALF + at)
    mask = (heads < HEADS) & (at < HALF)
    return ptrs, mask, tl.load(ptrs, mask=mask, other=0.0), tl.load(ptrs + HALF, mask=mask, other=0.0)


@triton.jit
def _turn(ptrs, mask, low, high, cos, sin, HALF: tl.constexpr):
    tl.store(ptrs, (low * cos - high * sin).to(low.dtype), mask=mask)
    tl.store(ptrs + HALF, (high * cos + low * sin).to(low.dtype), mask=mask)


@triton.jit
def _rope_kernel(
    q_ptr, k_ptr, positions_ptr, table_ptr,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr,
):  # fmt: skip
    q_ptrs, q_mask, q_low, q_high = _halves(q_ptr, HEADS, HALF)
    k_ptrs, k_mask, k_low, k_high = _halves(k_ptr, KV_HEADS, HALF)
    row_ptr = table_ptr + tl.load(positions_ptr + tl.program_id(0)) * 2 * HALF
    at = tl.arange(0, _padded(HALF))
    cos = tl.load(row_ptr + at, mask=at < HALF, other=0.0)[None, :]
    sin = tl.load(row_ptr + HALF + at, mask=at < HALF, other=0.0)[None, :]
    _turn(q_ptrs, q_mask, q_low, q_high, cos, sin, HALF)
    _turn(k_ptrs, k_mask, k_low, k_high, cos, sin, HALF)


def run(q, k, positions, table, *, num_warps=2):
    tokens, heads, head_dim = q.shape
    _rope_kernel[(tokens,)](q, k, positions, table, heads, k.shape[1], head_dim // 2, num_warps=num_warps)
