"""TorchInductor's kernels for the reference (torch 2.14.1), as plain Triton.

They take any size, and tensors that are laid out as the problem's `inputs` gives them.
"""

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

SPACE = {'BLOCK': [256, 512, 1024, 2048, 4096], 'ROWS': [1, 2, 4, 8], 'num_warps': [2, 4, 8, 16]}


@triton.jit(do_not_specialize=['ks0', 'ks1'])
def to_copy_mm_permute_kernel(in_ptr0, in_ptr1, out_ptr0, ks0, ks1, xnumel, r0_numel, XBLOCK: tl.constexpr, R0_BLOCK: tl.constexpr, INDEX: tl.constexpr):
    ks0 = tl.cast(ks0, INDEX)
    ks1 = tl.cast(ks1, INDEX)
    xoffset = tl.program_id(0).to(INDEX) * XBLOCK
    xindex = xoffset + tl.arange(0, XBLOCK)[:, None].to(INDEX)
    xmask = xindex < xnumel
    r0_base = tl.arange(0, R0_BLOCK)[None, :].to(INDEX)
    x1 = xindex // ks0
    x0 = xindex % ks0
    _tmp6 = tl.full([XBLOCK, R0_BLOCK], 0, tl.float32)
    x3 = xindex
    for r0_offset in tl.range(0, r0_numel, R0_BLOCK):
        r0_index = r0_offset + r0_base
        r0_mask = r0_index < r0_numel
        r0_2 = r0_index
        tmp0 = tl.load(in_ptr0 + (r0_2 + ks1 * x1), r0_mask & xmask, eviction_policy='evict_last', other=0.0).to(tl.float32)
        tmp2 = tl.load(in_ptr1 + (r0_2 + ks1 * x0), r0_mask & xmask, eviction_policy='evict_last', other=0.0).to(tl.float32)
        tmp1 = tmp0.to(tl.float32)
        tmp3 = tmp2.to(tl.float32)
        tmp4 = tmp1 * tmp3
        tmp5 = tl.broadcast_to(tmp4, [XBLOCK, R0_BLOCK])
        tmp7 = _tmp6 + tmp5
        _tmp6 = tl.where(r0_mask & xmask, tmp7, _tmp6)
    tmp6 = tl.sum(_tmp6, 1)[:, None]
    tl.store(out_ptr0 + x3, tmp6, xmask)


@triton.jit
def maximum(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def max2(a, dim):
    return tl.reduce(a, dim, maximum)


@triton.jit(do_not_specialize=['ks0'])
def log_softmax_nll_loss_forward_kernel(in_out_ptr1, in_ptr0, in_ptr1, ks0, xnumel, r0_numel, XBLOCK: tl.constexpr, R0_BLOCK: tl.constexpr, INDEX: tl.constexpr):
    ks0 = tl.cast(ks0, INDEX)
    xoffset = tl.program_id(0).to(INDEX) * XBLOCK
    xindex = xoffset + tl.arange(0, XBLOCK)[:, None].to(INDEX)
    xmask = xindex < xnumel
    r0_base = tl.arange(0, R0_BLOCK)[None, :].to(INDEX)
    x0 = xindex
    _tmp2 = tl.full([XBLOCK, R0_BLOCK], float('-inf'), tl.float32)
    for r0_offset in tl.range(0, r0_numel, R0_BLOCK):
        r0_index = r0_offset + r0_base
        r0_mask = r0_index < r0_numel
        r0_1 = r0_index
        tmp0 = tl.load(in_ptr0 + (r0_1 + ks0 * x0), r0_mask & xmask, eviction_policy='evict_last', other=0.0)
        tmp1 = tl.broadcast_to(tmp0, [XBLOCK, R0_BLOCK])
        tmp3 = tl.maximum(_tmp2, tmp1, tl.PropagateNan.ALL)
        _tmp2 = tl.where(r0_mask & xmask, tmp3, _tmp2)
    tmp2 = max2(_tmp2, 1)[:, None]
    _tmp8 = tl.full([XBLOCK, R0_BLOCK], 0, tl.float32)
    for r0_offset in tl.range(0, r0_numel, R0_BLOCK):
        r0_index = r0_offset + r0_base
        r0_mask = r0_index < r0_numel
        r0_1 = r0_index
        tmp4 = tl.load(in_ptr0 + (r0_1 + ks0 * x0), r0_mask & xmask, eviction_policy='evict_last', other=0.0)
        tmp5 = tmp4 - tmp2
        tmp6 = libdevice.exp(tmp5)
        tmp7 = tl.broadcast_to(tmp6, [XBLOCK, R0_BLOCK])
        tmp9 = _tmp8 + tmp7
        _tmp8 = tl.where(r0_mask & xmask, tmp9, _tmp8)
    tmp8 = tl.sum(_tmp8, 1)[:, None]
    tmp11 = tl.load(in_ptr1 + x0, xmask)
    tmp10 = tl.math.log(tmp8)
    tmp12 = tl.full([1, 1], -100, tl.int64)
    tmp13 = tmp11 != tmp12
    tmp14 = tl.full([1, 1], 0, tl.int64)
    tmp15 = tl.where(tmp13, tmp11, tmp14)
    tmp16 = tl.load(in_ptr0 + (tmp15 + ks0 * x0), xmask, eviction_policy='evict_last')
    tmp17 = tmp16 - tmp2
    tmp18 = tmp17 - tmp10
    tmp19 = -tmp18
    tmp20 = tl.full([1, 1], 0.0, tl.float32)
    tmp21 = tl.where(tmp13, tmp19, tmp20)
    tl.store(in_out_ptr1 + x0, tmp21, xmask)


def _launch(kernel, arguments, block, num_warps, results, terms=None, rows=1):
    """A program holds `block` values at a time. In a reduction, they belong to at least `rows` results."""
    spans = [each.untyped_storage().nbytes() // each.itemsize for each in arguments if torch.is_tensor(each)]
    # Small launches gain nothing from 32-bit indices, so they keep the 64-bit code tested.
    index = tl.int32 if 2**16 < max(results * (terms or 1), *spans) < 2**31 - 2**16 else tl.int64
    if results * (terms or 1) >= 2**20:  # As under torch.compile, a large launch is compiled for its own sizes.
        arguments = [tl.constexpr(each) if type(each) is int else each for each in arguments]
    width = 1 if terms is None else min(block // rows, triton.next_power_of_2(max(terms, 16)))
    height = 1 if results == 1 else block // width
    sizes = (results, height) if terms is None else (results, terms, height, width)
    kernel[(triton.cdiv(results, height),)](*arguments, *sizes, index, num_warps=num_warps)


def _view(tensor, sizes, strides, offset):
    return tensor.as_strided(sizes, strides, tensor.storage_offset() + offset)


def run(x, weight, target, *, BLOCK=1024, ROWS=1, num_warps=4):
    device = x.device
    tokens = x.size(0)
    width = x.size(1)
    vocabulary = weight.size(0)
    buf0 = torch.empty_strided((tokens, vocabulary), (vocabulary, 1), dtype=torch.float32, device=device)
    _launch(to_copy_mm_permute_kernel, [x, weight, buf0, vocabulary, width], BLOCK, num_warps, tokens * vocabulary, width, ROWS)
    buf1 = torch.empty_strided((tokens, 1), (1, tokens), dtype=torch.float32, device=device)
    buf4 = _view(buf1, (tokens,), (1,), 0)
    _launch(log_softmax_nll_loss_forward_kernel, [buf4, buf0, target, vocabulary], BLOCK, num_warps, tokens, vocabulary, ROWS)
    return buf4
