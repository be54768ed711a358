"""Pipeline by hand, in Gluon: TMA fills a ring of buffers while one wgmma is always in flight.

Each slot of the ring has an mbarrier, which counts the bytes that land in it and flips its parity when all have.
Once a step's product is issued, the one before it is waited for, and only then is that one's slot filled again.
"""

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

ADDRESSES = ["latency", "addressing"]
BUILDS_ON = "4_warp_specialised.py"
ARCHITECTURES = [90]
SPACE = {"STAGES": [3, 4]}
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
    landed = _barriers(STAGES, 1)
    row, col = _corner(gl.program_id(0), out.shape[0], out.shape[1], BLOCK_M, BLOCK_N)
    steps = gl.cdiv(x.shape[1], BLOCK_K)
    for early in gl.static_range(STAGES - 1):
        _fetch(x, w, x_ring, w_ring, landed, early, row, col, early * BLOCK_K, early < steps)

    acc = hopper.warpgroup_mma_init(gl.zeros([BLOCK_M, BLOCK_N], gl.float32, SUMS))
    for step in range(steps):
        slot = step % STAGES
        mbarrier.wait(landed.index(slot), step // STAGES % 2)
        acc = hopper.warpgroup_mma(x_ring.index(slot), w_ring.index(slot).permute((1, 0)), acc, is_async=True)
        acc = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, deps=[acc]))
        ahead = step + STAGES - 1
        _fetch(x, w, x_ring, w_ring, landed, ahead % STAGES, row, col, ahead * BLOCK_K, ahead < steps)
    total = hopper.warpgroup_mma_wait(0, deps=[acc])

    # The ring is dead by now, so the compiler gives its memory to this buffer.
    staged = gl.allocate_shared_memory(out.dtype, [BLOCK_M, BLOCK_N], out.layout, total.to(out.dtype))
    hopper.fence_async_shared()
    tma_store(out, [row, col], staged)
    tma.store_wait(0)


def _tiles_of(tensor, *block):
    return TensorDescriptor.from_tensor(tensor, list(block), gl.NVMMASharedLayout(128, 16, rank=2))


def run(x, weight, *, BLOCK_M=128, BLOCK_N=256, BLOCK_K=64, STAGES=4):
    m, n = len(x), len(weight)
    out = x.new_empty((m, n))
    grid = (triton.cdiv(m, BLOCK_M) * triton.cdiv(n, BLOCK_N),)
    _matmul_kernel[grid](
        _tiles_of(x, BLOCK_M, BLOCK_K), _tiles_of(weight, BLOCK_N, BLOCK_K), _tiles_of(out, BLOCK_M, BLOCK_N),
        BLOCK_M, BLOCK_N, BLOCK_K, STAGES, num_warps=BLOCK_M // 16,
    )  # fmt: skip
    return out
