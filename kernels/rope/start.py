"""Plain RoPE: one launch for the queries and one for the keys, and one program for each head of each token."""

import triton
import triton.language as tl


@triton.jit
def _rope_kernel(x_ptr, positions_ptr, table_ptr, heads, HALF: tl.constexpr, BLOCK: tl.constexpr):
    x_ptr += tl.program_id(0).to(tl.int64) * 2 * HALF
    table_ptr += tl.load(positions_ptr + tl.program_id(0) // heads) * 2 * HALF
    at = tl.arange(0, BLOCK)
    cos = tl.load(table_ptr + at, mask=at < HALF, other=0.0)
    sin = tl.load(table_ptr + HALF + at, mask=at < HALF, other=0.0)
    low = tl.load(x_ptr + at, mask=at < HALF, other=0.0).to(tl.float32)
    high = tl.load(x_ptr + HALF + at, mask=at < HALF, other=0.0).to(tl.float32)
    tl.store(x_ptr + at, (low * cos - high * sin).to(x_ptr.dtype.element_ty), mask=at < HALF)
    tl.store(x_ptr + HALF + at, (high * cos + low * sin).to(x_ptr.dtype.element_ty), mask=at < HALF)


def run(q, k, positions, table):
    for x in (q, k):
        tokens, heads, head_dim = x.shape
        half = head_dim // 2
        _rope_kernel[(tokens * heads,)](x, positions, table, heads, half, triton.next_power_of_2(half), num_warps=1)
