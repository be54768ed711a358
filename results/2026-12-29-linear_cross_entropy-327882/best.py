import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

BM, BN, BK, STAGES = gl.constexpr(256), gl.constexpr(192), gl.constexpr(64), gl.constexpr(4)
LOG2E = gl.constexpr(1.4426950408889634)


@gluon.jit
def producer(X, W, V, ring, M, N, K):
    xs, ws, vs, full, free = ring
    rows = gl.cdiv(M, BM)
    done = 0
    for tile in range(gl.program_id(0), rows * gl.cdiv(N, BN), gl.num_programs(0)):
        for k in range(0, K, BK):
            slot = done % STAGES
            mbarrier.wait(free.index(slot), (done // STAGES + 1) % 2)
            mbarrier.expect(full.index(slot), X.block_type.nbytes + W.block_type.nbytes + V.block_type.nbytes)
            tma.async_copy_global_to_shared(X, [tile % rows * BM, k], full.index(slot), xs.index(slot))
            tma.async_copy_global_to_shared(W, [tile // rows * BN, k], full.index(slot), ws.index(slot))
            tma.async_copy_global_to_shared(V, [tile // rows * BN + 128, k], full.index(slot), vs.index(slot))
            done += 1


@gluon.jit
def reduce(s, left, RAGGED: gl.constexpr):
    """A block's maximum and sum in base 2. `left` columns are real."""
    c = gl.arange(0, s.shape[1], gl.SliceLayout(0, s.type.layout))[None, :]
    if RAGGED:
        if left < s.shape[1]:
            s = gl.where(c < left, s, float("-inf"))
    top = gl.maximum(gl.max(s, 1) * LOG2E, -3.4e38)
    return top, gl.sum(gl.exp2(s * LOG2E - top[:, None]), 1)


@gluon.jit
def consumer(Parts, ring, M, N, K, RAGGED: gl.constexpr, TOP: gl.constexpr):
    xs, ws, vs, full, free = ring
    WIDE: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 16])
    THIN: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16])
    ROWS: gl.constexpr = gl.SliceLayout(1, WIDE)
    rows = gl.cdiv(M, BM)
    done = 0
    for tile in range(gl.program_id(0), rows * gl.cdiv(N, BN), gl.num_programs(0)):
        a = hopper.warpgroup_mma_init(gl.zeros((128, 128), gl.float32, WIDE))
        b = hopper.warpgroup_mma_init(gl.zeros((128, 64), gl.float32, THIN))
        for k in range(0, K, BK):
            slot = done % STAGES
            mbarrier.wait(full.index(slot), done // STAGES % 2)
            x = xs.index(slot).slice(TOP, 128)
            a = hopper.warpgroup_mma(x, ws.index(slot).permute((1, 0)), a, is_async=True)
            b = hopper.warpgroup_mma(x, vs.index(slot).permute((1, 0)), b, is_async=True)
            hopper.warpgroup_mma_wait(2, deps=[a, b])
            mbarrier.arrive(free.index((done + STAGES - 1) % STAGES), pred=k > 0)
            done += 1
        s, t = hopper.warpgroup_mma_wait(0, deps=[a, b])
        mbarrier.arrive(free.index((done + STAGES - 1) % STAGES))
        j = tile // rows
        m = tile % rows * BM + TOP + gl.arange(0, 128, ROWS)
        top1, total1 = reduce(t, N - j * BN - 128, RAGGED)
        top0, total0 = reduce(s, N - j * BN, RAGGED)
        top1, total1 = gl.convert_layout(top1, ROWS), gl.convert_layout(total1, ROWS)
        top = gl.maximum(top0, top1)
        total = total0 * gl.exp2(top0 - top) + total1 * gl.exp2(top1 - top)
        gl.store(Parts + j.to(gl.int64) * M + m, (top + gl.log2(total)) * 0.6931471805599453, m < M)


@gluon.jit(do_not_specialize=["M", "N"])
def tiles(X, W, V, Parts, M, N, K, RAGGED: gl.constexpr):
    xs = gl.allocate_shared_memory(X.dtype, [STAGES, BM, BK], X.layout)
    ws = gl.allocate_shared_memory(W.dtype, [STAGES, 128, BK], W.layout)
    vs = gl.allocate_shared_memory(V.dtype, [STAGES, 64, BK], V.layout)
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(STAGES):
        mbarrier.init(full.index(i), count=1)
        mbarrier.init(free.index(i), count=2)
    hopper.fence_async_shared()
    ring = (xs, ws, vs, full, free)
    gl.warp_specialize([
        (consumer, (Parts, ring, M, N, K, RAGGED, gl.constexpr(0))),
        (consumer, (Parts, ring, M, N, K, RAGGED, gl.constexpr(128))),
        (producer, (X, W, V, ring, M, N, K)),
    ], [4, 1], [240, 24])


@triton.jit
def join(Parts, X, W, Target, Out, M, K, P, BM: tl.constexpr, BP: tl.constexpr):
    m = tl.program_id(0) * BM + tl.arange(0, BM)
    top = tl.full((BM,), -3.4e38, tl.float32)
    total = tl.zeros((BM,), tl.float32)
    for first in range(0, P, BP):
        p = first + tl.arange(0, BP)[:, None]
        part = tl.load(Parts + p.to(tl.int64) * M + m[None, :], (p < P) & (m[None, :] < M), other=float("-inf"))
        new = tl.maximum(top, tl.max(part, 0))
        total = total * tl.exp(top - new) + tl.sum(tl.exp(part - new[None, :]), 0)
        top = new
    target = tl.load(Target + m, m < M, other=-1)
    counted = target >= 0
    picked = tl.zeros((BM, 1024), tl.float32)
    for first in range(0, K, 1024):
        k = first + tl.arange(0, 1024)[None, :]
        inside = counted[:, None] & (k < K)
        x = tl.load(X + m[:, None].to(tl.int64) * K + k, inside, other=0.0)
        picked += x.to(tl.float32) * tl.load(W + target[:, None] * K + k, inside, other=0.0).to(tl.float32)
    loss = top - tl.sum(picked, 1) + tl.log(total)
    tl.store(Out + m, tl.where(counted, loss, 0.0), m < M)


def run(x, weight, target):
    (M, K), N = x.shape, weight.shape[0]
    P = triton.cdiv(N, BN.value)
    new = lambda *shape: torch.empty(shape, dtype=torch.float32, device=x.device)
    parts, out = new(P, M), new(M)
    layout = gl.NVMMASharedLayout(128, 16, rank=2)
    X = TensorDescriptor.from_tensor(x, [BM.value, BK.value], layout)
    W = TensorDescriptor.from_tensor(weight, [128, BK.value], layout)
    V = TensorDescriptor.from_tensor(weight, [64, BK.value], layout)
    sms = torch.cuda.get_device_properties(x.device).multi_processor_count
    tiles[(min(sms, triton.cdiv(M, BM.value) * P),)](X, W, V, parts, M, N, K, N % BN.value != 0, num_warps=4)
    join[(triton.cdiv(M, 8),)](parts, x, weight, target, out, M, K, P, 8, 256)
    return out
