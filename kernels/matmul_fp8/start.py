"""Plain tiled product of FP8 matrices, scaled at the end.

Hopper's tensor cores keep only 13 bits of a running FP8 sum, and by default Triton leaves the whole sum to them.
`max_num_imprecise_acc` adds each trip's products to a float32 sum instead.
"""

import torch
import triton
import triton.language as tl


@triton.jit
def _matmul_fp8_kernel(
    x_ptr, w_ptr, x_scale_ptr, w_scale_ptr, out_ptr, m, n, k,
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
        acc = tl.dot(x, tl.trans(w), acc, max_num_imprecise_acc=BLOCK_K)
    acc *= tl.load(x_scale_ptr + rows, mask=rows < m, other=0.0)[:, None]
    acc *= tl.load(w_scale_ptr + cols, mask=cols < n, other=0.0)[None, :]
    out_ptrs = out_ptr + rows.to(tl.int64)[:, None] * n + cols[None, :]
    tl.store(out_ptrs, acc.to(out_ptr.dtype.element_ty), mask=(rows[:, None] < m) & (cols[None, :] < n))


def run(x, weight, x_scale, weight_scale):
    (m, k), n = x.shape, len(weight)
    out = torch.empty((m, n), dtype=torch.bfloat16, device=x.device)
    grid = (triton.cdiv(m, 64) * triton.cdiv(n, 64),)
    _matmul_fp8_kernel[grid](x, weight, x_scale, weight_scale, out, m, n, k, 64, 64, 64, num_stages=1)
    return out
