import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

BM, BN, BK, STAGES = gl.constexpr(128), gl.constexpr(256), gl.constexpr(64), gl.constexpr(4)
LOG2E = gl.constexpr(1.4426950408889634)


@gluon.jit
def producer(X, W, ring, M, N, K):
    xs, ws, full, free = ring
    rows = gl.cdiv(M, BM)
    done = 0
    for tile in range(gl.program_id(0), rows * gl.cdiv(N, BN), gl.num_programs(0)):
        for k in range(0, K, BK):
            slot = done % STAGES
            mbarrier.wait(free.index(slot), (done // STAGES + 1) % 2)
            mbarrier.expect(full.index(slot), X.block_type.nbytes + W.block_type.nbytes)
            tma.async_copy_global_to_shared(X, [tile % rows * BM, k], full.index(slot), xs.index(slot))
            tma.async_copy_global_to_shared(W, [tile // rows * BN, k], full.index(slot), ws.index(slot))
            done += 1


@gluon.jit
def consumer(Target, Parts, Picked, ring, M, N, K, RAGGED: gl.constexpr, TOP: gl.constexpr):
    xs, ws, full, free = ring
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BN, 16])
    c = gl.arange(0, BN, gl.SliceLayout(0, MMA))[None, :]
    rows = gl.cdiv(M, BM)
    done = 0
    for tile in range(gl.program_id(0), rows * gl.cdiv(N, BN), gl.num_programs(0)):
        j = tile // rows
        m = tile % rows * BM + TOP + gl.arange(0, 64, gl.SliceLayout(1, MMA))
        target = gl.load(Target + m, m < M, other=-1).to(gl.int32) - j * BN
        acc = hopper.warpgroup_mma_init(gl.zeros((64, BN), gl.float32, MMA))
        for k in range(0, K, BK):
            slot = done % STAGES
            mbarrier.wait(full.index(slot), done // STAGES % 2)
            acc = hopper.warpgroup_mma(xs.index(slot).slice(TOP, 64), ws.index(slot).permute((1, 0)), acc, is_async=True)
            hopper.warpgroup_mma_wait(1, deps=[acc])
            mbarrier.arrive(free.index((done + STAGES - 1) % STAGES), pred=k > 0)
            done += 1
        s = hopper.warpgroup_mma_wait(0, deps=[acc])
        mbarrier.arrive(free.index((done + STAGES - 1) % STAGES))
        gl.store(Picked + m, gl.sum(gl.where(c == target[:, None], s, 0.0), 1), (target >= 0) & (target < BN))
        if RAGGED:
            s = gl.where(c < N - j * BN, s, float("-inf"))
        top = gl.max(s, 1) * LOG2E
        total = gl.sum(gl.exp2(s * LOG2E - top[:, None]), 1)
        gl.store(Parts + j.to(gl.int64) * M + m, (top + gl.log2(total)) * 0.6931471805599453, m < M)


@gluon.jit(do_not_specialize=["M", "N"])
def tiles(X, W, Target, Parts, Picked, M, N, K, RAGGED: gl.constexpr):
    xs = gl.allocate_shared_memory(X.dtype, [STAGES, BM, BK], X.layout)
    ws = gl.allocate_shared_memory(W.dtype, [STAGES, BN, BK], W.layout)
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(STAGES):
        mbarrier.init(full.index(i), count=1)
        mbarrier.init(free.index(i), count=2)
    hopper.fence_async_shared()
    ring = (xs, ws, full, free)
    gl.warp_specialize([
        (consumer, (Target, Parts, Picked, ring, M, N, K, RAGGED, gl.constexpr(0))),
        (consumer, (Target, Parts, Picked, ring, M, N, K, RAGGED, gl.constexpr(64))),
        (producer, (X, W, ring, M, N, K)),
    ], [4, 1], [232, 40])


@triton.jit
def join(Parts, Picked, Target, Out, M, P, BM: tl.constexpr, BP: tl.constexpr):
    m = tl.program_id(0) * BM + tl.arange(0, BM)
    top = tl.full((BM,), -3.4e38, tl.float32)
    total = tl.zeros((BM,), tl.float32)
    for first in range(0, P, BP):
        p = first + tl.arange(0, BP)[:, None]
        part = tl.load(Parts + p.to(tl.int64) * M + m[None, :], (p < P) & (m[None, :] < M), other=float("-inf"))
        new = tl.maximum(top, tl.max(part, 0))
        total = total * tl.exp(top - new) + tl.sum(tl.exp(part - new[None, :]), 0)
        top = new
    counted = tl.load(Target + m, m < M, other=-1) >= 0
    loss = top - tl.load(Picked + m, counted, other=0.0) + tl.log(total)
    tl.store(Out + m, tl.where(counted, loss, 0.0), m < M)


def run(x, weight, target):
    (M, K), N = x.shape, weight.shape[0]
    P = triton.cdiv(N, BN.value)
    new = lambda *shape: torch.empty(shape, dtype=torch.float32, device=x.device)
    parts, picked, out = new(P, M), new(M), new(M)
    layout = gl.NVMMASharedLayout(128, 16, rank=2)
    X = TensorDescriptor.from_tensor(x, [BM.value, BK.value], layout)
    W = TensorDescriptor.from_tensor(weight, [BN.value, BK.value], layout)
    sms = torch.cuda.get_device_properties(x.device).multi_processor_count
    tiles[(min(sms, triton.cdiv(M, BM.value) * P),)](X, W, target, parts, picked, M, N, K, N % BN.value != 0, num_warps=4)
    join[(triton.cdiv(M, 32),)](parts, picked, target, out, M, P, 32, 128)
    return out
