"""TorchInductor's kernels for the reference (torch 2.14.1), as plain Triton.

They take any size, and tensors that are laid out as the problem's `inputs` gives them.
"""

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

SPACE = {'BLOCK': [256, 512, 1024, 2048, 4096], 'ROWS': [1, 2, 4, 8], 'COLUMNS': [4, 16, 64, 256], 'num_warps': [2, 4, 8, 16]}


@triton.jit(do_not_specialize=['ks0', 'ks1'])
def to_copy_bmm_mul_transpose_view_kernel(in_ptr0, in_ptr1, out_ptr0, ks0, ks1, xnumel, r0_numel, XBLOCK: tl.constexpr, R0_BLOCK: tl.constexpr, INDEX: tl.constexpr):
    ks0 = tl.cast(ks0, INDEX)
    ks1 = tl.cast(ks1, INDEX)
    r0_numel = 128
    xoffset = tl.program_id(0).to(INDEX) * XBLOCK
    xindex = xoffset + tl.arange(0, XBLOCK)[:, None].to(INDEX)
    xmask = xindex < xnumel
    r0_base = tl.arange(0, R0_BLOCK)[None, :].to(INDEX)
    x4 = xindex // ks0
    x0 = xindex % ks0
    x2 = xindex // ks1
    _tmp9 = tl.full([XBLOCK, R0_BLOCK], 0, tl.float32)
    x6 = xindex
    for r0_offset in tl.range(0, r0_numel, R0_BLOCK):
        r0_index = r0_offset + r0_base
        r0_mask = r0_index < r0_numel
        r0_3 = r0_index
        tmp0 = tl.load(in_ptr0 + (r0_3 + 128 * x4), r0_mask & xmask, eviction_policy='evict_last', other=0.0).to(tl.float32)
        tmp4 = tl.load(in_ptr1 + (r0_3 + 128 * x0 + 128 * ks0 * x2), r0_mask & xmask, eviction_policy='evict_last', other=0.0).to(tl.float32)
        tmp1 = tmp0.to(tl.float32)
        tmp2 = tl.full([1, 1], 0.29730177875068026, tl.float32)
        tmp3 = tmp1 * tmp2
        tmp5 = tmp4.to(tl.float32)
        tmp6 = tmp5 * tmp2
        tmp7 = tmp3 * tmp6
        tmp8 = tl.broadcast_to(tmp7, [XBLOCK, R0_BLOCK])
        tmp10 = _tmp9 + tmp8
        _tmp9 = tl.where(r0_mask & xmask, tmp10, _tmp9)
    tmp9 = tl.sum(_tmp9, 1)[:, None]
    tl.store(out_ptr0 + x6, tmp9, xmask)


@triton.jit
def _any_combine(a, b):
    return a | b


@triton.jit
def any(a, dim):
    return tl.reduce(a, dim, _any_combine)


@triton.jit
def maximum(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def max2(a, dim):
    return tl.reduce(a, dim, maximum)


@triton.jit(do_not_specialize=['ks0'])
def safe_softmax_add_arange_bitwise_and_ge_lt_scala_kernel(in_ptr0, out_ptr0, out_ptr2, out_ptr3, ks0, xnumel, r0_numel, XBLOCK: tl.constexpr, R0_BLOCK: tl.constexpr, INDEX: tl.constexpr):
    ks0 = tl.cast(ks0, INDEX)
    xoffset = tl.program_id(0).to(INDEX) * XBLOCK
    xindex = xoffset + tl.arange(0, XBLOCK)[:, None].to(INDEX)
    xmask = xindex < xnumel
    r0_base = tl.arange(0, R0_BLOCK)[None, :].to(INDEX)
    x3 = xindex
    x0 = xindex % ks0
    _tmp17 = tl.full([XBLOCK, R0_BLOCK], False, tl.int1)
    _tmp21 = tl.full([XBLOCK, R0_BLOCK], float('-inf'), tl.float32)
    for r0_offset in tl.range(0, r0_numel, R0_BLOCK):
        r0_index = r0_offset + r0_base
        r0_mask = r0_index < r0_numel
        r0_2 = r0_index
        tmp0 = tl.load(in_ptr0 + (r0_2 + ks0 * x3), r0_mask & xmask, eviction_policy='evict_last', other=0.0)
        tmp1 = (x0 + -1 * r0_2).to(tl.int64)
        tmp2 = tl.full([1, 1], 0, tl.int64)
        tmp3 = tmp1 >= tmp2
        tmp4 = tl.full([1, 1], 1024, tl.int64)
        tmp5 = tmp1 < tmp4
        tmp6 = tmp3 & tmp5
        tmp7 = tl.full([1, 1], 0.0, tl.float32)
        tmp8 = tl.full([1, 1], float('-inf'), tl.float32)
        tmp9 = tl.where(tmp6, tmp7, tmp8)
        tmp10 = tmp9.to(tl.float32)
        tmp11 = tmp0 + tmp10
        tmp12 = tmp11 == tmp8
        tmp13 = tmp12 == 0
        tmp14 = tmp13.to(tl.int64)
        tmp15 = tmp14 != 0
        tmp16 = tl.broadcast_to(tmp15, [XBLOCK, R0_BLOCK])
        tmp18 = _tmp17 | tmp16
        _tmp17 = tl.where(r0_mask & xmask, tmp18, _tmp17)
        tmp20 = tl.broadcast_to(tmp11, [XBLOCK, R0_BLOCK])
        tmp22 = tl.maximum(_tmp21, tmp20, tl.PropagateNan.ALL)
        _tmp21 = tl.where(r0_mask & xmask, tmp22, _tmp21)
    tmp19 = _tmp17.to(tl.int8)
    tmp17 = any(tmp19, 1)[:, None]
    tmp21 = max2(_tmp21, 1)[:, None]
    tl.store(out_ptr0 + x3, tmp17, xmask)
    _tmp38 = tl.full([XBLOCK, R0_BLOCK], 0, tl.float32)
    for r0_offset in tl.range(0, r0_numel, R0_BLOCK):
        r0_index = r0_offset + r0_base
        r0_mask = r0_index < r0_numel
        r0_2 = r0_index
        tmp23 = tl.load(in_ptr0 + (r0_2 + ks0 * x3), r0_mask & xmask, eviction_policy='evict_first', other=0.0)
        tmp24 = (x0 + -1 * r0_2).to(tl.int64)
        tmp25 = tl.full([1, 1], 0, tl.int64)
        tmp26 = tmp24 >= tmp25
        tmp27 = tl.full([1, 1], 1024, tl.int64)
        tmp28 = tmp24 < tmp27
        tmp29 = tmp26 & tmp28
        tmp30 = tl.full([1, 1], 0.0, tl.float32)
        tmp31 = tl.full([1, 1], float('-inf'), tl.float32)
        tmp32 = tl.where(tmp29, tmp30, tmp31)
        tmp33 = tmp32.to(tl.float32)
        tmp34 = tmp23 + tmp33
        tmp35 = tmp34 - tmp21
        tmp36 = libdevice.exp(tmp35)
        tmp37 = tl.broadcast_to(tmp36, [XBLOCK, R0_BLOCK])
        tmp39 = _tmp38 + tmp37
        _tmp38 = tl.where(r0_mask & xmask, tmp39, _tmp38)
        tl.store(out_ptr2 + (r0_2 + ks0 * x3), tmp36, r0_mask & xmask)
    tmp38 = tl.sum(_tmp38, 1)[:, None]
    tl.store(out_ptr3 + x3, tmp38, xmask)


@triton.jit(do_not_specialize=['ks0', 'ks1'])
def safe_softmax__to_copy_bmm_view_kernel(in_ptr0, in_ptr1, in_ptr2, in_ptr3, out_ptr1, ks0, ks1, xnumel, r0_numel, XBLOCK: tl.constexpr, R0_BLOCK: tl.constexpr, INDEX: tl.constexpr):
    ks0 = tl.cast(ks0, INDEX)
    ks1 = tl.cast(ks1, INDEX)
    xoffset = tl.program_id(0).to(INDEX) * XBLOCK
    xindex = xoffset + tl.arange(0, XBLOCK)[:, None].to(INDEX)
    xmask = xindex < xnumel
    r0_base = tl.arange(0, R0_BLOCK)[None, :].to(INDEX)
    x5 = xindex // 128
    tmp0 = tl.load(in_ptr0 + x5, xmask, eviction_policy='evict_last').to(tl.int1)
    tmp3 = tl.load(in_ptr2 + x5, xmask, eviction_policy='evict_last')
    x0 = xindex % 128
    x2 = xindex // ks1
    _tmp11 = tl.full([XBLOCK, R0_BLOCK], 0, tl.float32)
    x4 = xindex
    for r0_offset in tl.range(0, r0_numel, R0_BLOCK):
        r0_index = r0_offset + r0_base
        r0_mask = r0_index < r0_numel
        r0_3 = r0_index
        tmp2 = tl.load(in_ptr1 + (r0_3 + ks0 * x5), r0_mask & xmask, eviction_policy='evict_last', other=0.0)
        tmp7 = tl.load(in_ptr3 + (x0 + 128 * r0_3 + 128 * ks0 * x2), r0_mask & xmask, eviction_policy='evict_last', other=0.0).to(tl.float32)
        tmp1 = tmp0 == 0
        tmp4 = tmp2 / tmp3
        tmp5 = tl.full([1, 1], 0.0, tl.float32)
        tmp6 = tl.where(tmp1, tmp5, tmp4)
        tmp8 = tmp7.to(tl.float32)
        tmp9 = tmp6 * tmp8
        tmp10 = tl.broadcast_to(tmp9, [XBLOCK, R0_BLOCK])
        tmp12 = _tmp11 + tmp10
        _tmp11 = tl.where(r0_mask & xmask, tmp12, _tmp11)
    tmp11 = tl.sum(_tmp11, 1)[:, None]
    tmp13 = tmp11.to(tl.float32)
    tl.store(out_ptr1 + x4, tmp13, xmask)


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


def run(q, k, v, *, BLOCK=1024, ROWS=1, COLUMNS=64, num_warps=4):
    device = q.device
    batch = q.size(0)
    heads = q.size(1)
    length = q.size(2)
    ps0 = length * length
    buf0 = torch.empty_strided((heads * batch, length, length), (length * length, length, 1), dtype=torch.float32, device=device)
    _launch(to_copy_bmm_mul_transpose_view_kernel, [q, k, buf0, length, ps0], BLOCK, num_warps, heads * batch * length * length, 128, COLUMNS)
    buf1 = torch.empty_strided((batch, heads, length, 1), (heads * length, length, 1, heads * batch * length), dtype=torch.bool, device=device)
    buf3 = torch.empty_strided((batch, heads, length, length), (heads * length * length, length * length, length, 1), dtype=torch.float32, device=device)
    buf4 = torch.empty_strided((batch, heads, length, 1), (heads * length, length, 1, heads * batch * length), dtype=torch.float32, device=device)
    _launch(safe_softmax_add_arange_bitwise_and_ge_lt_scala_kernel, [buf0, buf1, buf3, buf4, length], BLOCK, num_warps, heads * batch * length, length, ROWS)
    ps1 = 128 * length
    buf6 = torch.empty_strided((batch, heads, length, 128), (128 * heads * length, 128 * length, 128, 1), dtype=torch.bfloat16, device=device)
    _launch(safe_softmax__to_copy_bmm_view_kernel, [buf1, buf3, buf4, v, buf6, length, ps1], BLOCK, num_warps, 128 * heads * batch * length, length, COLUMNS)
    return buf6
