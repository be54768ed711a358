"""Use large tiles, load them several trips ahead, and order them for L2.

A tile's FLOPs grow with its area and its loads with its sides. Asynchronous copies fill the next stages while
this one is multiplied. Programs that run together cover a square of the output, not a strip, so they share
their operands in L2.
"""

import triton
import triton.language as tl

ADDRESSES = ["cache_traffic", "latency"]
SPACE = {"BLOCK_N": [128, 256], "num_stages": [3, 4]}
BAND = tl.constexpr(16)


@triton.jit
def _corner(tile, m, n, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    """A tile's first row and column. Tiles are numbered down each column of a band of BAND rows of tiles."""
    per_band = BAND * tl.cdiv(n, BLOCK_N)
    top = tile // per_band * BAND
    height = tl.minimum(BAND, tl.cdiv(m, BLOCK_M) - top)
    return (top + tile % per_band % height) * BLOCK_M, tile % per_band // height * BLOCK_N


@triton.jit
def _matmul_kernel(
    x_ptr, w_ptr, out_ptr, m, n, k,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    row, col = _corner(tl.program_id(0), m, n, BLOCK_M, BLOCK_N)
    rows, cols, depth = row + tl.arange(0, BLOCK_M), col + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K)
    # Rows past the edge read the last one again. They are never stored, and the loop needs no mask for them.
    x_ptrs = x_ptr + tl.minimum(rows, m - 1).to(tl.int64)[:, None] * k + depth[None, :]
    w_ptrs = w_ptr + tl.minimum(cols, n - 1).to(tl.int64)[:, None] * k + depth[None, :]
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for start in range(0, k, BLOCK_K):
        x = tl.load(x_ptrs + start, mask=depth[None, :] < k - start, other=0.0)
        w = tl.load(w_ptrs + start, mask=depth[None, :] < k - start, other=0.0)
        acc = tl.dot(x, tl.trans(w), acc)
    out_ptrs = out_ptr + rows.to(tl.int64)[:, None] * n + cols[None, :]
    tl.store(out_ptrs, acc.to(out_ptr.dtype.element_ty), mask=(rows[:, None] < m) & (cols[None, :] < n))


def run(x, weight, *, BLOCK_M=128, BLOCK_N=256, BLOCK_K=64, num_stages=3):
    (m, k), n = x.shape, len(weight)
    out = x.new_empty((m, n))
    grid = (triton.cdiv(m, BLOCK_M) * triton.cdiv(n, BLOCK_N),)
    _matmul_kernel[grid](
        x, weight, out, m, n, k, BLOCK_M, BLOCK_N, BLOCK_K,
        num_warps=BLOCK_M // 16, num_stages=num_stages,
    )  # fmt: skip
    return out
