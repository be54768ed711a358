"""Keep one program on each SM, and let its pipeline run on from tile to tile.

A program that fills an SM leaves the tensor cores idle while its first loads arrive and while it stores. With the
two loops flattened into one, the next tile's loads are in flight during this one's store.
"""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

ADDRESSES = ["occupancy", "latency", "tail"]
BUILDS_ON = "2_tma.py"
SPACE = {"BLOCK_N": [64, 128], "num_stages": [3, 4]}
BAND = tl.constexpr(16)


@triton.jit
def _corner(tile, m, n, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    """A tile's first row and column. Tiles are numbered down each column of a band of BAND rows of tiles."""
    per_band = BAND * tl.cdiv(n, BLOCK_N)
    top = tile // per_band * BAND
    height = tl.minimum(BAND, tl.cdiv(m, BLOCK_M) - top)
    return (top + tile % per_band % height) * BLOCK_M, tile % per_band // height * BLOCK_N


@triton.jit
def _matmul_fp8_kernel(
    x_desc, w_desc, x_scale_ptr, w_scale_ptr, out_desc, m, n, k,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    tiles = tl.cdiv(m, BLOCK_M) * tl.cdiv(n, BLOCK_N)
    stored = tl.program_id(0)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        row, col = _corner(tile, m, n, BLOCK_M, BLOCK_N)
        acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
        for start in range(0, k, BLOCK_K):
            acc = tl.dot(
                x_desc.load([row, start]), tl.trans(w_desc.load([col, start])), acc, max_num_imprecise_acc=BLOCK_K
            )
        # The loads run ahead of the store, so it counts the tiles for itself.
        row, col = _corner(stored, m, n, BLOCK_M, BLOCK_N)
        stored += tl.num_programs(0)
        rows, cols = row + tl.arange(0, BLOCK_M), col + tl.arange(0, BLOCK_N)
        acc *= tl.load(x_scale_ptr + rows, mask=rows < m, other=0.0)[:, None]
        acc *= tl.load(w_scale_ptr + cols, mask=cols < n, other=0.0)[None, :]
        out_desc.store([row, col], acc.to(out_desc.dtype))


def run(x, weight, x_scale, weight_scale, *, BLOCK_M=128, BLOCK_N=128, BLOCK_K=128, num_stages=4):
    (m, k), n = x.shape, len(weight)
    out = torch.empty((m, n), dtype=torch.bfloat16, device=x.device)
    x_desc = TensorDescriptor.from_tensor(x, [BLOCK_M, BLOCK_K])
    w_desc = TensorDescriptor.from_tensor(weight, [BLOCK_N, BLOCK_K])
    out_desc = TensorDescriptor.from_tensor(out, [BLOCK_M, BLOCK_N])
    sms = torch.cuda.get_device_properties(x.device).multi_processor_count
    grid = (min(sms, triton.cdiv(m, BLOCK_M) * triton.cdiv(n, BLOCK_N)),)
    _matmul_fp8_kernel[grid](
        x_desc, w_desc, x_scale, weight_scale, out_desc, m, n, k, BLOCK_M, BLOCK_N, BLOCK_K,
        num_warps=BLOCK_M // 16, num_stages=num_stages,
    )  # fmt: skip
    return out
