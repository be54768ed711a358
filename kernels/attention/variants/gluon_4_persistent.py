"""Keep one program on each SM, with a balanced share of the tiles.

The rings run on from tile to tile, so the producer loads the next queries and keys during an epilogue, and the
result's store is waited for only when its buffer is needed again. Tiles are dealt out longest first, to and fro.
"""

import math

import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

ADDRESSES = ["tail", "latency"]
BUILDS_ON = "gluon_3_pipelined_softmax.py"
ARCHITECTURES = [90]
BLOCK, HALF, HEAD_DIM, STAGES = (gl.constexpr(size) for size in (128, 64, 128, 2))
SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 16]))
# No name for these two is in every supported Triton.
tma_load = getattr(tma, "async_load", tma.async_copy_global_to_shared)
tma_store = getattr(tma, "async_store", tma.async_copy_shared_to_global)


@gluon.jit
def _barriers(SLOTS: gl.constexpr, ARRIVALS: gl.constexpr):
    barriers = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(SLOTS):
        mbarrier.init(barriers.index(slot), count=ARRIVALS)
    return barriers


@gluon.jit
def _fill(ring, done, source, head, row):
    """Loads a tile into the next slot of a ring: its buffers, and their `full` and `free` barriers."""
    buffers, full, free = ring
    slot = done % buffers.shape[0]
    mbarrier.wait(free.index(slot), (done // buffers.shape[0] + 1) % 2)  # A fresh barrier passes a wait for 1.
    mbarrier.expect(full.index(slot), source.block_type.nbytes)
    tma_load(source, [head, row, 0], full.index(slot), buffers.index(slot))


@gluon.jit
def _take(ring, done):
    buffers, full, _ = ring
    slot = done % buffers.shape[0]
    mbarrier.wait(full.index(slot), done // buffers.shape[0] % 2)
    return buffers.index(slot).reshape([buffers.shape[2], HEAD_DIM])


@gluon.jit
def _release(ring, done):
    buffers, _, free = ring
    mbarrier.arrive(free.index(done % buffers.shape[0]))


@gluon.jit
def _place(tile, band, heads, seq):
    """A tile's head and first query. Within a band of heads whose keys fit L2, the longest tiles come first."""
    tiles = gl.cdiv(seq, BLOCK)
    first_head = tile // (band * tiles) * band
    width = gl.minimum(band, heads - first_head)
    place = tile % (band * tiles)
    return first_head + place % width, (tiles - 1 - place // width) * BLOCK


@gluon.jit
def _causal(scores, TOP: gl.constexpr):
    rows = TOP + gl.arange(0, HALF, gl.SliceLayout(1, SUMS))
    return gl.where(gl.arange(0, BLOCK, gl.SliceLayout(0, SUMS))[None, :] <= rows[:, None], scores, float("-inf"))


@gluon.jit
def _softmax(scores, top, total, scale):
    new_top = gl.maximum(top, gl.max(scores, 1) * scale)
    p = gl.exp2(scores * scale - new_top[:, None])
    shrink = gl.exp2(top - new_top)
    return p, shrink, new_top, total * shrink + gl.sum(p, 1)


@gluon.jit
def _operand(p, dtype: gl.constexpr):
    return gl.convert_layout(p.to(dtype), gl.DotOperandLayout(0, SUMS, 2))


@gluon.jit
def _tile_of(lap):
    """Tiles are dealt to the programs forwards and backwards in turn, so that long and short ones even out."""
    programs = gl.num_programs(0)
    return lap * programs + gl.where(lap % 2 == 0, gl.program_id(0), programs - 1 - gl.program_id(0))


@gluon.jit
def _laps(heads, seq):
    tiles = heads * gl.cdiv(seq, BLOCK)
    whole = tiles // gl.num_programs(0)
    return whole + (_tile_of(whole) < tiles)


@gluon.jit
def _produce(q, k, v, upper, lower, k_ring, v_ring, band):
    done = 0
    for lap in range(_laps(q.shape[0], q.shape[1])):
        head, first = _place(_tile_of(lap), band, q.shape[0], q.shape[1])
        kv_head = head // (q.shape[0] // k.shape[0])
        _fill(upper, lap, q, head, first)
        _fill(lower, lap, q, head, first + HALF)
        for back in range(0, first + BLOCK, BLOCK):  # From the diagonal, so that only the first tile is masked.
            _fill(k_ring, done, k, kv_head, first - back)
            _fill(v_ring, done, v, kv_head, first - back)
            done += 1


@gluon.jit
def _consume(out, staged, q_ring, k_ring, v_ring, turns, band, scale, SIDE: gl.constexpr):
    done = 0
    turn = 0
    for lap in range(_laps(out.shape[0], out.shape[1])):
        head, first = _place(_tile_of(lap), band, out.shape[0], out.shape[1])
        q_tile = _take(q_ring, lap)
        zeros = gl.zeros([HALF, BLOCK], gl.float32, SUMS)
        top = gl.full([HALF], float("-inf"), gl.float32, gl.SliceLayout(1, SUMS))
        total = gl.zeros([HALF], gl.float32, gl.SliceLayout(1, SUMS))
        acc = gl.zeros([HALF, HEAD_DIM], gl.float32, SUMS)
        scores = hopper.warpgroup_mma(q_tile, _take(k_ring, done).permute((1, 0)), zeros, use_acc=False)
        _release(k_ring, done)
        p, shrink, top, total = _softmax(_causal(scores, SIDE * HALF), top, total, scale)
        pending = _operand(p, out.dtype)
        for _ in range(first // BLOCK):
            k_tile = _take(k_ring, done + 1)
            v_tile = _take(v_ring, done)
            mbarrier.wait(turns.index(SIDE), (turn + 1 - SIDE) % 2)
            issued = hopper.warpgroup_mma(q_tile, k_tile.permute((1, 0)), zeros, use_acc=False, is_async=True)
            running = hopper.warpgroup_mma(pending, v_tile, acc, is_async=True)
            mbarrier.arrive(turns.index(1 - SIDE))
            scores = hopper.warpgroup_mma_wait(1, deps=[issued])
            _release(k_ring, done + 1)
            p, shrink, top, total = _softmax(scores, top, total, scale)
            _take(v_ring, done)  # It passes at once, but keeps ptxas from moving the next wait above the softmax.
            acc, pending = hopper.warpgroup_mma_wait(0, deps=[running, pending])
            _release(v_ring, done)
            acc *= shrink[:, None]
            pending = _operand(p, out.dtype)
            done += 1
            turn += 1
        _release(q_ring, lap)
        acc = hopper.warpgroup_mma(pending, _take(v_ring, done), acc)
        _release(v_ring, done)
        done += 1
        tma.store_wait(0)
        staged.reshape([HALF, HEAD_DIM]).store((acc * (1 / total)[:, None]).to(out.dtype))
        hopper.fence_async_shared()
        tma_store(out, [head, first + SIDE * HALF, 0], staged)
    tma.store_wait(0)


@gluon.jit
def _attention_kernel(q, k, v, out, band, scale):
    queries = gl.allocate_shared_memory(q.dtype, [1, 1, HALF, HEAD_DIM], q.layout)
    more_queries = gl.allocate_shared_memory(q.dtype, [1, 1, HALF, HEAD_DIM], q.layout)
    keys = gl.allocate_shared_memory(k.dtype, [STAGES, 1, BLOCK, HEAD_DIM], k.layout)
    values = gl.allocate_shared_memory(v.dtype, [STAGES, 1, BLOCK, HEAD_DIM], v.layout)
    staged = gl.allocate_shared_memory(out.dtype, [2, 1, HALF, HEAD_DIM], out.layout)
    upper_full, upper_free = _barriers(1, 1), _barriers(1, 1)
    lower_full, lower_free = _barriers(1, 1), _barriers(1, 1)
    keys_full, keys_free = _barriers(STAGES, 1), _barriers(STAGES, 2)
    values_full, values_free = _barriers(STAGES, 1), _barriers(STAGES, 2)
    turns = _barriers(2, 1)
    upper, lower = (queries, upper_full, upper_free), (more_queries, lower_full, lower_free)
    k_ring, v_ring = (keys, keys_full, keys_free), (values, values_full, values_free)
    gl.warp_specialize(
        [
            (_consume, (out, staged.index(0), upper, k_ring, v_ring, turns, band, scale, 0)),
            (_consume, (out, staged.index(1), lower, k_ring, v_ring, turns, band, scale, 1)),
            (_produce, (q, k, v, upper, lower, k_ring, v_ring, band)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[232, 40],
    )


def _tiles_of(tensor, rows):
    layout = gl.NVMMASharedLayout(128, 16, rank=3)
    return TensorDescriptor.from_tensor(tensor.flatten(0, -3), [1, rows.value, HEAD_DIM.value], layout)


def run(q, k, v):
    batch, kv_heads, group, seq, head_dim = q.shape
    assert head_dim == HEAD_DIM.value
    out = torch.empty_like(q)
    device = torch.cuda.get_device_properties(q.device)
    band = group * max(1, device.L2_cache_size // 2 // (2 * seq * head_dim * k.element_size()))
    grid = (min(device.multi_processor_count, batch * kv_heads * group * triton.cdiv(seq, BLOCK.value)),)
    _attention_kernel[grid](
        _tiles_of(q, HALF), _tiles_of(k, BLOCK), _tiles_of(v, BLOCK), _tiles_of(out, HALF),
        band, head_dim**-0.5 * math.log2(math.e), num_warps=4, maxnreg=168,  # Three warp groups share the registers.
    )  # fmt: skip
    return out
