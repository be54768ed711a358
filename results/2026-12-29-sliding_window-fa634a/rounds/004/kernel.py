import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

WINDOW = gl.constexpr(1024)
T = gl.constexpr(128)  # The side of a tile, and the head's width.
STAGES = gl.constexpr(2)


@gluon.jit
def locate(tile, L, heads):
    """The longest tiles come first."""
    row = (gl.cdiv(L, T) - 1 - tile // heads) * T
    return tile % heads, row, gl.minimum(row, WINDOW) // T + 1


@gluon.jit
def push(desc, ring, full, free, done, head, row):
    slot = done % STAGES
    mbarrier.wait(free.index(slot), (done // STAGES + 1) % 2)
    mbarrier.expect(full.index(slot), desc.block_type.nbytes)
    tma.async_copy_global_to_shared(desc, [head, row, 0], full.index(slot), ring.index(slot))


@gluon.jit
def producer(Q, K, V, rings, L, heads):
    qs, ks, vs, qfull, qfree, kfull, kfree, vfull, vfree = rings
    done = 0
    turn = 0
    for tile in range(gl.program_id(0), heads * gl.cdiv(L, T), gl.num_programs(0)):
        head, row, steps = locate(tile, L, heads)
        push(Q, qs, qfull, qfree, turn, head, row)
        for i in range(steps):
            push(K, ks, kfull, kfree, done, head, row - i * T)
            push(V, vs, vfull, vfree, done, head, row - i * T)
            done += 1
        turn += 1


@gluon.jit
def softmax(s, top, total, scale):
    new = gl.maximum(top, gl.max(s, 1) * scale)
    shrink = gl.exp2(top - new)
    p = gl.exp2(s * scale - new[:, None])
    return p, new, total * shrink + gl.sum(p, 1), shrink


@gluon.jit
def consumer(O, rings, L, heads, scale, TOP: gl.constexpr):
    qs, ks, vs, qfull, qfree, kfull, kfree, vfull, vfree = rings
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, T, 16])
    A: gl.constexpr = gl.DotOperandLayout(0, MMA, 2)
    ROWS: gl.constexpr = gl.SliceLayout(1, MMA)
    r = TOP + gl.arange(0, 64, ROWS)[:, None]
    c = gl.arange(0, T, gl.SliceLayout(0, MMA))[None, :]
    zero = gl.zeros((64, T), gl.float32, MMA)
    done = 0
    turn = 0
    for tile in range(gl.program_id(0), heads * gl.cdiv(L, T), gl.num_programs(0)):
        head, row, steps = locate(tile, L, heads)
        mbarrier.wait(qfull.index(turn % STAGES), turn // STAGES % 2)
        q = qs.index(turn % STAGES).reshape([T, T]).slice(TOP, 64)
        top = gl.full((64,), -3.4e38, gl.float32, ROWS)
        total = gl.zeros((64,), gl.float32, ROWS)
        acc = zero
        mbarrier.wait(kfull.index(done % STAGES), done // STAGES % 2)
        s = hopper.warpgroup_mma(q, ks.index(done % STAGES).reshape([T, T]).permute((1, 0)), zero, use_acc=False)
        mbarrier.arrive(kfree.index(done % STAGES))
        e, top, total, shrink = softmax(gl.where(c <= r, s, float("-inf")), top, total, scale)
        p = gl.convert_layout(e.to(O.dtype.element_ty), A)
        last = done
        done += 1
        for i in range(1, steps):
            slot = done % STAGES
            mbarrier.wait(kfull.index(slot), done // STAGES % 2)
            mbarrier.wait(vfull.index(last % STAGES), last // STAGES % 2)
            scores = hopper.warpgroup_mma(q, ks.index(slot).reshape([T, T]).permute((1, 0)), zero, use_acc=False, is_async=True)
            sums = hopper.warpgroup_mma(p, vs.index(last % STAGES).reshape([T, T]), acc, is_async=True)
            s = hopper.warpgroup_mma_wait(1, deps=[scores])
            mbarrier.arrive(kfree.index(slot))
            if i == WINDOW // T:
                s = gl.where(c > r, s, float("-inf"))
            e, top, total, shrink = softmax(s, top, total, scale)
            acc, p = hopper.warpgroup_mma_wait(0, deps=[sums, p])
            mbarrier.arrive(vfree.index(last % STAGES))
            acc = acc * shrink[:, None]
            p = gl.convert_layout(e.to(O.dtype.element_ty), A)
            last = done
            done += 1
        mbarrier.wait(vfull.index(last % STAGES), last // STAGES % 2)
        acc = hopper.warpgroup_mma(p, vs.index(last % STAGES).reshape([T, T]), acc)
        mbarrier.arrive(vfree.index(last % STAGES))
        mbarrier.arrive(qfree.index(turn % STAGES))
        out = (acc * (1 / total)[:, None]).to(O.dtype.element_ty)
        gl.store(O + (head.to(gl.int64) * L + row) * T + (r * T + c), out, row + r < L)
        turn += 1


@gluon.jit
def barriers(COUNT: gl.constexpr):
    bars = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(STAGES):
        mbarrier.init(bars.index(i), count=COUNT)
    return bars


@gluon.jit(do_not_specialize=["L", "heads"])
def kernel(Q, K, V, O, L, heads, scale):
    qs = gl.allocate_shared_memory(Q.dtype, [STAGES, 1, T, T], Q.layout)
    ks = gl.allocate_shared_memory(Q.dtype, [STAGES, 1, T, T], Q.layout)
    vs = gl.allocate_shared_memory(Q.dtype, [STAGES, 1, T, T], Q.layout)
    rings = (qs, ks, vs, barriers(1), barriers(2), barriers(1), barriers(2), barriers(1), barriers(2))
    hopper.fence_async_shared()
    gl.warp_specialize([
        (consumer, (O, rings, L, heads, scale, gl.constexpr(0))),
        (consumer, (O, rings, L, heads, scale, gl.constexpr(64))),
        (producer, (Q, K, V, rings, L, heads)),
    ], [4, 1], [232, 40])


def run(q, k, v):
    B, H, L, D = q.shape
    out = torch.empty_like(q)
    layout = gl.NVMMASharedLayout(128, 16, rank=3)
    desc = lambda t: TensorDescriptor.from_tensor(t.view(B * H, L, D), [1, 128, D], layout)
    programs = B * H * triton.cdiv(L, 128)
    programs = min(programs, torch.cuda.get_device_properties(q.device).multi_processor_count)
    kernel[(programs,)](desc(q), desc(k), desc(v), out, L, B * H, D**-0.5 * 1.4426950408889634, num_warps=4)
    return out
