"""Give the loads to a producer warp, and the upper and lower half of each tile to a consumer warp group each.

They trade the ring's slots through `full` and `free` barriers, and nothing else ties them together. So the producer
loads the next tile during an epilogue, and one consumer multiplies while the other converts and stores its half.
A fresh barrier passes a wait for parity 1, which lets the producer fill the ring for the first time.
"""

import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

ADDRESSES = ["latency", "occupancy"]
BUILDS_ON = "gluon_2_persistent.py"
ARCHITECTURES = [90]
BLOCK_M, BLOCK_N, BLOCK_K, STAGES = (gl.constexpr(size) for size in (128, 256, 64, 4))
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
def _produce(x, w, x_ring, w_ring, full, free):
    m, n, done = x.shape[0], w.shape[0], 0
    for tile in range(gl.program_id(0), gl.cdiv(m, BLOCK_M) * gl.cdiv(n, BLOCK_N), gl.num_programs(0)):
        row, col = _corner(tile, m, n, BLOCK_M, BLOCK_N)
        for start in range(0, x.shape[1], BLOCK_K):
            slot = done % STAGES
            mbarrier.wait(free.index(slot), (done // STAGES + 1) % 2)
            mbarrier.expect(full.index(slot), x.block_type.nbytes + w.block_type.nbytes)
            tma_load(x, [row, start], full.index(slot), x_ring.index(slot))
            tma_load(w, [col, start], full.index(slot), w_ring.index(slot))
            done += 1


@gluon.jit
def _consume(out, k, x_ring, w_ring, staged, full, free, TOP: gl.constexpr):
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BLOCK_N, 16])
    m, n, done = out.shape[0], out.shape[1], 0
    for tile in range(gl.program_id(0), gl.cdiv(m, BLOCK_M) * gl.cdiv(n, BLOCK_N), gl.num_programs(0)):
        acc = hopper.warpgroup_mma_init(gl.zeros([BLOCK_M // 2, BLOCK_N], gl.float32, SUMS))
        for start in range(0, k, BLOCK_K):
            slot = done % STAGES
            mbarrier.wait(full.index(slot), done // STAGES % 2)
            rows = x_ring.index(slot).slice(TOP, BLOCK_M // 2)
            acc = hopper.warpgroup_mma(rows, w_ring.index(slot).permute((1, 0)), acc, is_async=True)
            acc = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, deps=[acc]))
            mbarrier.arrive(free.index((done + STAGES - 1) % STAGES), pred=start > 0)
            done += 1
        total = hopper.warpgroup_mma_wait(0, deps=[acc])
        mbarrier.arrive(free.index((done + STAGES - 1) % STAGES))

        row, col = _corner(tile, m, n, BLOCK_M, BLOCK_N)
        halves = gl.split(total.to(out.dtype).reshape(BLOCK_M // 2, 2, BLOCK_N // 2).permute(0, 2, 1))
        for side in gl.static_range(2):  # Staging half at a time leaves room for a fourth slot in the ring.
            tma.store_wait(0)
            staged.store(halves[side])
            hopper.fence_async_shared()
            tma_store(out, [row + TOP, col + side * (BLOCK_N // 2)], staged)
    tma.store_wait(0)


@gluon.jit
def _matmul_kernel(x, w, out):
    x_ring = gl.allocate_shared_memory(x.dtype, [STAGES, BLOCK_M, BLOCK_K], x.layout)
    w_ring = gl.allocate_shared_memory(w.dtype, [STAGES, BLOCK_N, BLOCK_K], w.layout)
    staged = gl.allocate_shared_memory(out.dtype, [2, BLOCK_M // 2, BLOCK_N // 2], out.layout)
    full = _barriers(STAGES, 1)
    free = _barriers(STAGES, 2)
    gl.warp_specialize(
        [
            (_consume, (out, x.shape[1], x_ring, w_ring, staged.index(0), full, free, 0)),
            (_consume, (out, x.shape[1], x_ring, w_ring, staged.index(1), full, free, BLOCK_M // 2)),
            (_produce, (x, w, x_ring, w_ring, full, free)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[232, 40],
    )


def _tiles_of(tensor, *block):
    return TensorDescriptor.from_tensor(tensor, list(block), gl.NVMMASharedLayout(128, 16, rank=2))


def run(x, weight):
    m, n = len(x), len(weight)
    height, width, depth = BLOCK_M.value, BLOCK_N.value, BLOCK_K.value
    out = x.new_empty((m, n))
    sms = torch.cuda.get_device_properties(x.device).multi_processor_count
    grid = (min(sms, triton.cdiv(m, height) * triton.cdiv(n, width)),)
    descriptors = _tiles_of(x, height, depth), _tiles_of(weight, width, depth), _tiles_of(out, height // 2, width // 2)
    _matmul_kernel[grid](*descriptors, num_warps=4, maxnreg=168)  # Three warp groups share 65,536 registers.
    return out
