"""The designs of a float16 matmul whose times Triton's Gluon tutorials record, restated as one kernel.

`AHEAD` steps are loaded before the first product. With `ASYNC`, a product runs on while the next step is loaded.
"""

import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from workbench import Problem

# No name for these two is in every supported Triton.
tma_load = getattr(tma, "async_load", tma.async_copy_global_to_shared)
tma_store = getattr(tma, "async_store", tma.async_copy_shared_to_global)


@gluon.jit
def _fetch(a, b, a_ring, b_ring, landed, row, col, step, count, wanted):
    slot = count % a_ring.shape[0]
    start = step * a.block_shape[1]
    mbarrier.expect(landed.index(slot), a.block_type.nbytes + b.block_type.nbytes, pred=wanted)
    tma_load(a, [row, start], landed.index(slot), a_ring.index(slot), pred=wanted)
    tma_load(b, [start, col], landed.index(slot), b_ring.index(slot), pred=wanted)


@gluon.jit
def _kernel(a, b, c, SLOTS: gl.constexpr, AHEAD: gl.constexpr, ASYNC: gl.constexpr, SUMS: gl.constexpr):
    BLOCK_M: gl.constexpr = c.block_shape[0]
    BLOCK_N: gl.constexpr = c.block_shape[1]
    landed = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    for each in gl.static_range(SLOTS):
        mbarrier.init(landed.index(each), count=1)
    down, steps, done = gl.cdiv(c.shape[0], BLOCK_M), gl.cdiv(a.shape[1], a.block_shape[1]), 0
    for tile in range(gl.program_id(0), down * gl.cdiv(c.shape[1], BLOCK_N), gl.num_programs(0)):
        row, col = tile % down * BLOCK_M, tile // down * BLOCK_N
        a_ring = gl.allocate_shared_memory(a.dtype, [SLOTS, BLOCK_M, a.block_shape[1]], a.layout)
        b_ring = gl.allocate_shared_memory(b.dtype, [SLOTS, a.block_shape[1], BLOCK_N], b.layout)
        for early in gl.static_range(AHEAD):
            _fetch(a, b, a_ring, b_ring, landed, row, col, early, done + early, early < steps)
        total = gl.zeros([BLOCK_M, BLOCK_N], gl.float32, SUMS)
        if ASYNC:
            total = hopper.warpgroup_mma_init(total)
        for step in range(steps):
            _fetch(a, b, a_ring, b_ring, landed, row, col, step + AHEAD, done + AHEAD, step + AHEAD < steps)
            mbarrier.wait(landed.index(done % SLOTS), done // SLOTS % 2)
            if ASYNC:
                total = hopper.warpgroup_mma_wait(0, deps=[total])
            total = hopper.warpgroup_mma(a_ring.index(done % SLOTS), b_ring.index(done % SLOTS), total, is_async=ASYNC)
            done += 1
        if ASYNC:
            total = hopper.warpgroup_mma_wait(0, deps=[total])
        staged = gl.allocate_shared_memory(c.dtype, [BLOCK_M, BLOCK_N], c.layout, total.to(c.dtype))
        hopper.fence_async_shared()
        tma_store(c, [row, col], staged)
        tma.store_wait(0)


def _tiles_of(tensor, *block):
    return TensorDescriptor.from_tensor(tensor, list(block), gl.NVMMASharedLayout(128, 16, rank=2))


def run(a, b, *, design="pipelined", BLOCK_M=128, BLOCK_N=256, BLOCK_K=64, buffers=3, num_warps=8):
    c = a.new_empty(a.shape[0], b.shape[1])
    programs = triton.cdiv(c.shape[0], BLOCK_M) * triton.cdiv(c.shape[1], BLOCK_N)
    if design == "persistent":
        programs = min(programs, torch.cuda.get_device_properties(a.device).multi_processor_count)
    sums = gl.NVMMADistributedLayout([3, 0], [num_warps, 1], [16, BLOCK_N, 16])
    descriptors = _tiles_of(a, BLOCK_M, BLOCK_K), _tiles_of(b, BLOCK_K, BLOCK_N), _tiles_of(c, BLOCK_M, BLOCK_N)
    _kernel[(programs,)](*descriptors, buffers, max(buffers - 2, 0), buffers > 1, sums, num_warps=num_warps)
    return c


def reference(a, b):
    return a @ b


def inputs(m, n, k, dtype, device):
    return torch.randn(m, k, dtype=dtype, device=device), torch.randn(k, n, dtype=dtype, device=device)


problem = Problem(
    reference=reference,
    inputs=inputs,
    shapes=[{"m": 8192, "n": 8192, "k": 16384}],
    multiple_of={"n": 8, "k": 8},
    dtype=torch.float16,
)
