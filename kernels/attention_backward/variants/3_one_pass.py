"""Make all three gradients in one pass, with five products for each tile and not seven.

The kernel for dk and dv already has each tile of ds. It now also multiplies that by its keys, and the TMA unit adds
the result to a float32 dq in L2. The order of those additions varies, so dq's last bit can differ between calls.
"""

import math

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

ADDRESSES = ["wasted_flops"]
BUILDS_ON = "2_tma.py"
SPACE = {"STEP": [32, 64], "num_stages": [2, 3]}
BLOCK = tl.constexpr(128)  # The rows that a program owns: 64 for each of its two warpgroups.
LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def _place(band, seq):
    """This program's head, and its rank among that head's tiles. Ranks go in order across a band of heads."""
    tiles = tl.cdiv(seq, BLOCK)
    first_head = tl.program_id(0) // (band * tiles) * band
    width = tl.minimum(band, tl.num_programs(0) // tiles - first_head)
    place = tl.program_id(0) % (band * tiles)
    return first_head + place % width, place // width


@triton.jit
def _load(desc, head, first):
    tile = desc.load([head, first, 0])
    return tile.reshape(tile.shape[1], tile.shape[2])


@triton.jit
def _store(desc, head, first, tile):
    desc.store([head, first, 0], tile.to(desc.dtype).reshape(1, tile.shape[0], tile.shape[1]))


@triton.jit
def _per_row(ptr, head, rows, seq):
    """Each head's figures are padded to whole tiles, so they need no mask."""
    return ptr + head.to(tl.int64) * tl.cdiv(seq, BLOCK) * BLOCK + rows


@triton.jit
def _forward_kernel(q_desc, k_desc, v_desc, out_desc, lse_ptr, band, group, seq, scale):
    head, rank = _place(band * group, seq)
    first, at = (tl.cdiv(seq, BLOCK) - 1 - rank) * BLOCK, tl.arange(0, BLOCK)
    q = _load(q_desc, head, first)
    top = tl.full([BLOCK], float("-inf"), tl.float32)
    total = tl.zeros([BLOCK], tl.float32)
    acc = tl.zeros(q.shape, tl.float32)
    scale *= LOG2_E
    for start in range(0, first + BLOCK, BLOCK):
        k, v = _load(k_desc, head // group, start), _load(v_desc, head // group, start)
        scores = tl.dot(q, tl.trans(k))
        if start == first:
            scores = tl.where(at[None, :] <= at[:, None], scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1) * scale)
        p = tl.exp2(scores * scale - new_top[:, None])
        shrink = tl.exp2(top - new_top)
        total = total * shrink + tl.sum(p, 1)
        acc = tl.dot(p.to(v.dtype), v, acc * shrink[:, None])
        top = new_top
    _store(out_desc, head, first, acc / total[:, None])
    tl.store(_per_row(lse_ptr, head, first + at, seq), top + tl.log2(total))


@triton.jit
def _prepare_kernel(out_desc, do_desc, sums_desc, delta_ptr, seq):
    """The softmax's gradient takes from each row its sum of p * dp, which is that of out * do. Also clears the sums."""
    head, first = tl.program_id(0), tl.program_id(1) * BLOCK
    products = _load(out_desc, head, first).to(tl.float32) * _load(do_desc, head, first)
    tl.store(_per_row(delta_ptr, head, first + tl.arange(0, BLOCK), seq), tl.sum(products, 1))
    sums_desc.store([head, 0, first], tl.zeros([1, products.shape[1], BLOCK], tl.float32))


@triton.jit
def _backward_kernel(
    q_desc, k_desc, v_desc, do_desc, sums_desc, dk_desc, dv_desc, lse_ptr, delta_ptr, band, group, seq, scale,
    STEP: tl.constexpr,
):  # fmt: skip
    """Its tiles of scores have a row for each key, so that p and ds go to the tensor cores from registers."""
    kv_head, rank = _place(band, seq)
    first = rank * BLOCK
    k, v = _load(k_desc, kv_head, first), _load(v_desc, kv_head, first)
    dk = tl.zeros(k.shape, tl.float32)
    dv = tl.zeros(k.shape, tl.float32)
    # One loop over the tiles of all the group's heads, so that the pipeline fills once. Values hoisted out of it
    # would take registers that are not there.
    for trip in tl.range(tl.cdiv(seq - first, STEP) * group, disable_licm=True):
        head, start = kv_head * group + trip % group, first + trip // group * STEP
        rows = start + tl.arange(0, STEP)
        q, do = _load(q_desc, head, start), _load(do_desc, head, start)
        scores, dp = tl.dot(k, tl.trans(q)), tl.dot(v, tl.trans(do))
        p = tl.exp2(scores * (scale * LOG2_E) - tl.load(_per_row(lse_ptr, head, rows, seq))[None, :])
        if start < first + BLOCK:
            p = tl.where(tl.arange(0, BLOCK)[:, None] + (first - start) <= tl.arange(0, STEP)[None, :], p, 0.0)
        ds = (p * (dp - tl.load(_per_row(delta_ptr, head, rows, seq))[None, :])).to(q.dtype)
        dv = tl.dot(p.to(do.dtype), do, dv)
        dk = tl.dot(ds, q, dk)
        # Transposed, dq's tile has rows for both warpgroups, and its operands come straight from shared memory.
        sums_desc.atomic_add([head, 0, start], tl.dot(tl.trans(k), ds).reshape(1, k.shape[1], STEP))
    _store(dk_desc, kv_head, first, dk * scale)
    _store(dv_desc, kv_head, first, dv)


@triton.jit
def _finish_kernel(sums_desc, dq_desc, scale):
    head, first = tl.program_id(0), tl.program_id(1) * BLOCK
    sums = sums_desc.load([head, 0, first])
    _store(dq_desc, head, first, tl.trans(sums.reshape(sums.shape[1], BLOCK)) * scale)


def _tiles_of(tensor, rows=BLOCK.value):
    return TensorDescriptor.from_tensor(tensor.flatten(0, -3), [1, rows, tensor.shape[-1]])


def _sizes(q):
    """The kernels' last arguments. A band is as many heads of keys as fit in L2 with their queries and gradients."""
    group, seq, head_dim = q.shape[2:]
    head_bytes = 2 * (group + 1) * seq * head_dim * q.element_size()
    band = max(1, torch.cuda.get_device_properties(q.device).L2_cache_size // head_bytes)
    return band, group, seq, head_dim**-0.5


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, step, num_stages):
        heads, tiles = math.prod(q.shape[:3]), triton.cdiv(q.shape[3], BLOCK.value)
        out, lse = torch.empty_like(q), q.new_empty((heads, tiles, BLOCK.value), dtype=torch.float32)
        _forward_kernel[(heads * tiles,)](*map(_tiles_of, (q, k, v, out)), lse, *_sizes(q), num_warps=8, num_stages=3)
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.config = step, num_stages
        return out

    @staticmethod
    def backward(ctx, do):
        (q, k, v, out, lse), (step, num_stages) = ctx.saved_tensors, ctx.config
        do, (heads, tiles, _) = do.contiguous(), lse.shape
        dq, dk, dv, delta = map(torch.empty_like, (q, k, v, lse))
        seq, head_dim = q.shape[3:]
        sums = lse.new_empty((heads, head_dim, tiles * BLOCK.value))
        whole_sums, step_sums = (TensorDescriptor.from_tensor(sums, [1, head_dim, n]) for n in (BLOCK.value, step))
        _prepare_kernel[heads, tiles](_tiles_of(out), _tiles_of(do), whole_sums, delta, seq, num_warps=8)
        _backward_kernel[(heads // q.shape[2] * tiles,)](
            _tiles_of(q, step), _tiles_of(k), _tiles_of(v), _tiles_of(do, step), step_sums,
            _tiles_of(dk), _tiles_of(dv), lse, delta, *_sizes(q), step, num_warps=8, num_stages=num_stages,
        )  # fmt: skip
        _finish_kernel[heads, tiles](whole_sums, _tiles_of(dq), head_dim**-0.5, num_warps=8)
        return dq, dk, dv, None, None


def run(q, k, v, *, STEP=64, num_stages=3):
    return Attention.apply(q, k, v, STEP, num_stages)
