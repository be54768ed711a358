"""Plain tiled matrix product.

Each program takes a small square of the output and walks along k. It loads a tile of each operand, waits for them,
and multiplies them.
"""

import triton
import triton.language as tl


@triton.jit
def _matmul_kernel(
    x_ptr, w_ptr, out_ptr, m, n, k,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    across = tl.cdiv(n, BLOCK_N)
    row, col = tl.program_id(0) // across * BLOCK_M, tl.program_id(0) % across * BLOCK_N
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


def run(x, weight):
    (m, k), n = x.shape, len(weight)
    out = x.new_empty((m, n))
    grid = (triton.cdiv(m, 64) * triton.cdiv(n, 64),)
    _matmul_kernel[grid](x, weight, out, m, n, k, 64, 64, 32, num_stages=1)
    return out
