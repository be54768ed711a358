"""Give the loads to one warpgroup, and half of each tile to each of two others.

The loader gives up its registers to the two that multiply, and no barrier ties those to each other, so one keeps
the tensor cores busy while the other stores.
On Hopper, Triton specialises a loop only if the kernel has four warps and makes its own descriptors.
"""

import torch
import triton
import triton.language as tl

ADDRESSES = ["occupancy", "vector_math"]
BUILDS_ON = "3_persistent.py"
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
    x_desc = tl.make_tensor_descriptor(x_ptr, [m, k], [k, 1], [BLOCK_M, BLOCK_K])
    w_desc = tl.make_tensor_descriptor(w_ptr, [n, k], [k, 1], [BLOCK_N, BLOCK_K])
    out_desc = tl.make_tensor_descriptor(out_ptr, [m, n], [n, 1], [BLOCK_M, BLOCK_N])
    tiles = tl.cdiv(m, BLOCK_M) * tl.cdiv(n, BLOCK_N)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), warp_specialize=True):
        row, col = _corner(tile, m, n, BLOCK_M, BLOCK_N)
        acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
        for start in range(0, k, BLOCK_K):
            acc = tl.dot(x_desc.load([row, start]), tl.trans(w_desc.load([col, start])), acc)
        out_desc.store([row, col], acc.to(out_desc.dtype))


def run(x, weight, *, BLOCK_M=128, BLOCK_N=256, BLOCK_K=64, num_stages=3):
    (m, k), n = x.shape, len(weight)
    out = x.new_empty((m, n))
    triton.set_allocator(lambda size, *_: x.new_empty(size, dtype=torch.int8))  # For the descriptors.
    sms = torch.cuda.get_device_properties(x.device).multi_processor_count
    grid = (min(sms, triton.cdiv(m, BLOCK_M) * triton.cdiv(n, BLOCK_N)),)
    _matmul_kernel[grid](
        x, weight, out, m, n, k, BLOCK_M, BLOCK_N, BLOCK_K,
        num_warps=4, num_stages=num_stages,
    )  # fmt: skip
    return out
