"""Keep one program on each SM, and load the next tile's first steps before this one is stored.

The ring and its parities run on from tile to tile, so `done` counts the steps of all tiles. The result has a buffer
of its own, and its TMA store is waited for only when the next result needs that buffer.
"""

import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

ADDRESSES = ["latency", "tail"]
BUILDS_ON = "gluon_1_pipelined.py"
ARCHITECTURES = [90]
BAND = gl.constexpr(16)
# No name for these two is in every supported Triton.
tma_load = getattr(tma, "async_load", tma.async_copy_global_to_shared)
tma_store = getattr(tma, "async_store", tma.async_copy_shared_to_global)


@gluon.jit
def _corner(tile, m, n, BLOCK_M: gl.constexpr, BLOCK_N: gl.constexpr):
    """A tile's first row and column. Tiles are numbered down each column of a band of BAND rows of tiles."""
    per_band = BAND * gl.cdiv(n, BLOCK_N)
    top = tile // per_band * BAND
    height = gl.minimum(BAND, gl.cdiv(m, BLOCK_M) - top)
    return (top + tile % per_band % height) * BLOCK_M, tile % per_band // height * BLOCK_N


@gluon.jit
def _barriers(STAGES: gl.constexpr, ARRIVALS: gl.constexpr):
    barriers = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(STAGES):
        mbarrier.init(barriers.index(slot), count=ARRIVALS)
    return barriers


@gluon.jit
def _fetch(x, w, x_ring, w_ring, landed, slot, row, col, start, wanted):
    mbarrier.expect(landed.index(slot), x.block_type.nbytes + w.block_type.nbytes, pred=wanted)
    tma_load(x, [row, start], landed.index(slot), x_ring.index(slot), pred=wanted)
    tma_load(w, [col, start], landed.index(slot), w_ring.index(slot), pred=wanted)


@gluon.jit
def _matmul_kernel(
    x, w, out, BLOCK_M: gl.constexpr, BLOCK_N: gl.constexpr, BLOCK_K: gl.constexpr, STAGES: gl.constexpr
):
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [BLOCK_M // 16, 1], [16, BLOCK_N, 16])
    x_ring = gl.allocate_shared_memory(x.dtype, [STAGES, BLOCK_M, BLOCK_K], x.layout)
    w_ring = gl.allocate_shared_memory(w.dtype, [STAGES, BLOCK_N, BLOCK_K], w.layout)
    staged = gl.allocate_shared_memory(out.dtype, [BLOCK_M, BLOCK_N], out.layout)
    landed = _barriers(STAGES, 1)
    m, n, steps = out.shape[0], out.shape[1], gl.cdiv(x.shape[1], BLOCK_K)
    tiles = gl.cdiv(m, BLOCK_M) * gl.cdiv(n, BLOCK_N)
    row, col = _corner(gl.program_id(0), m, n, BLOCK_M, BLOCK_N)
    for early in gl.static_range(STAGES - 1):
        _fetch(x, w, x_ring, w_ring, landed, early, row, col, early * BLOCK_K, early < steps)

    done = 0
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        acc = hopper.warpgroup_mma_init(gl.zeros([BLOCK_M, BLOCK_N], gl.float32, SUMS))
        for step in range(steps):
            slot = done % STAGES
            mbarrier.wait(landed.index(slot), done // STAGES % 2)
            acc = hopper.warpgroup_mma(x_ring.index(slot), w_ring.index(slot).permute((1, 0)), acc, is_async=True)
            acc = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, deps=[acc]))
            ahead = step + STAGES - 1
            _fetch(x, w, x_ring, w_ring, landed, (done + STAGES - 1) % STAGES, row, col, ahead * BLOCK_K, ahead < steps)
            done += 1
        total = hopper.warpgroup_mma_wait(0, deps=[acc])

        following = tile + gl.num_programs(0)
        next_row, next_col = _corner(gl.minimum(following, tiles - 1), m, n, BLOCK_M, BLOCK_N)
        for early in gl.static_range(STAGES - 1):
            wanted = (following < tiles) & (early < steps)
            _fetch(x, w, x_ring, w_ring, landed, (done + early) % STAGES, next_row, next_col, early * BLOCK_K, wanted)
        tma.store_wait(0)
        staged.store(total.to(out.dtype))
        hopper.fence_async_shared()
        tma_store(out, [row, col], staged)
        row, col = next_row, next_col
    tma.store_wait(0)
    staged._keep_alive()


def _tiles_of(tensor, *block):
    return TensorDescriptor.from_tensor(tensor, list(block), gl.NVMMASharedLayout(128, 16, rank=2))


def run(x, weight, *, BLOCK_M=128, BLOCK_N=256, BLOCK_K=64, STAGES=3):
    m, n = len(x), len(weight)
    out = x.new_empty((m, n))
    sms = torch.cuda.get_device_properties(x.device).multi_processor_count
    grid = (min(sms, triton.cdiv(m, BLOCK_M) * triton.cdiv(n, BLOCK_N)),)
    _matmul_kernel[grid](
        _tiles_of(x, BLOCK_M, BLOCK_K), _tiles_of(weight, BLOCK_N, BLOCK_K), _tiles_of(out, BLOCK_M, BLOCK_N),
        BLOCK_M, BLOCK_N, BLOCK_K, STAGES, num_warps=BLOCK_M // 16,
    )  # fmt: skip
    return out
