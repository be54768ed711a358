"""Keep one program on each SM, and let its pipeline run on from tile to tile.

A program that fills an SM leaves the tensor cores idle while its first loads arrive and while it stores. With the
two loops flattened into one, the next tile's loads are in flight during this one's store. The store goes in two
halves, so that it needs half the shared memory beside the stages.
"""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

ADDRESSES = ["occupancy", "latency", "tail"]
BUILDS_ON = "2_tma.py"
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
    x_desc, w_desc, out_desc, m, n, k,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    tiles = tl.cdiv(m, BLOCK_M) * tl.cdiv(n, BLOCK_N)
    stored = tl.program_id(0)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        row, col = _corner(tile, m, n, BLOCK_M, BLOCK_N)
        acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
        for start in range(0, k, BLOCK_K):
            acc = tl.dot(x_desc.load([row, start]), tl.trans(w_desc.load([col, start])), acc)
        # The loads run ahead of the store, so it counts the tiles for itself.
        row, col = _corner(stored, m, n, BLOCK_M, BLOCK_N)
        stored += tl.num_programs(0)
        left, right = acc.reshape(BLOCK_M, 2, BLOCK_N // 2).permute(0, 2, 1).split()
        out_desc.store([row, col], left.to(out_desc.dtype))
        out_desc.store([row, col + BLOCK_N // 2], right.to(out_desc.dtype))


def run(x, weight, *, BLOCK_M=128, BLOCK_N=256, BLOCK_K=64, num_stages=4):
    (m, k), n = x.shape, len(weight)
    out = x.new_empty((m, n))
    x_desc = TensorDescriptor.from_tensor(x, [BLOCK_M, BLOCK_K])
    w_desc = TensorDescriptor.from_tensor(weight, [BLOCK_N, BLOCK_K])
    out_desc = TensorDescriptor.from_tensor(out, [BLOCK_M, BLOCK_N // 2])
    sms = torch.cuda.get_device_properties(x.device).multi_processor_count
    grid = (min(sms, triton.cdiv(m, BLOCK_M) * triton.cdiv(n, BLOCK_N)),)
    _matmul_kernel[grid](
        x_desc, w_desc, out_desc, m, n, k, BLOCK_M, BLOCK_N, BLOCK_K,
        num_warps=BLOCK_M // 16, num_stages=num_stages,
    )  # fmt: skip
    return out
