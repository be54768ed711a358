"""The residual's sum and its RMSNorm in one pass over each row, which stays in registers.

The backward pass adds the gradient that comes down the residual stream to the norm's own, so one tensor is the gradient
of both terms. It is written twice only where the terms differ in dtype, as they do under autocast.
"""

import torch
import triton
import triton.language as tl

SPACE = {"PER_THREAD": [8, 16], "PROGRAMS": [512, 1024]}
RESULT_DTYPE = None  # Under autocast, the norm may be written in the dtype of the layer that takes it.


@triton.jit
def _load(ptr, at, cols):
    return tl.load(ptr + at, mask=at < cols, other=0.0).to(tl.float32)


@triton.jit
def _store(ptr, at, cols, value):
    tl.store(ptr + at, value.to(ptr.dtype.element_ty), mask=at < cols)


@triton.jit
def _forward_kernel(x_ptr, residual_ptr, weight_ptr, total_ptr, y_ptr, cols, eps, BLOCK: tl.constexpr):
    row, at = tl.program_id(0).to(tl.int64) * cols, tl.arange(0, BLOCK)
    total, weight = _load(x_ptr + row, at, cols) + _load(residual_ptr + row, at, cols), _load(weight_ptr, at, cols)
    _store(total_ptr + row, at, cols, total)
    _store(y_ptr + row, at, cols, total * tl.rsqrt(tl.sum(total * total) / cols + eps) * weight)


@triton.jit
def _backward_kernel(
    total_ptr, weight_ptr, dtotal_ptr, dy_ptr, dx_ptr, dresidual_ptr, partial_ptr, rows, cols, eps,
    BLOCK: tl.constexpr, TWO_DTYPES: tl.constexpr,
):  # fmt: skip
    at = tl.arange(0, BLOCK)
    weight, dweight = _load(weight_ptr, at, cols), tl.zeros([BLOCK], tl.float32)
    for number in range(tl.program_id(0), rows, tl.num_programs(0)):
        row = tl.cast(number, tl.int64) * cols
        total, dy = _load(total_ptr + row, at, cols), _load(dy_ptr + row, at, cols)
        dtotal = _load(dtotal_ptr + row, at, cols)
        scale = tl.rsqrt(tl.sum(total * total) / cols + eps)
        normed, dnormed = total * scale, dy * weight
        dtotal += (dnormed - normed * (tl.sum(dnormed * normed) / cols)) * scale
        _store(dx_ptr + row, at, cols, dtotal)
        if TWO_DTYPES:
            _store(dresidual_ptr + row, at, cols, dtotal)
        dweight += dy * normed
    _store(partial_ptr + tl.program_id(0) * cols, at, cols, dweight)


@triton.jit
def _sum_kernel(partial_ptr, total_ptr, parts, cols, PARTS: tl.constexpr, COLS: tl.constexpr):
    at = tl.program_id(0) * COLS + tl.arange(0, COLS)
    total = tl.zeros([PARTS, COLS], tl.float32)
    for start in range(0, parts, PARTS):
        part = start + tl.arange(0, PARTS)[:, None]
        total += tl.load(partial_ptr + part * cols + at[None, :], mask=(part < parts) & (at[None, :] < cols), other=0.0)
    tl.store(total_ptr + at, tl.sum(total, 0).to(total_ptr.dtype.element_ty), mask=at < cols)


def _block_and_warps(cols, per_thread):
    block = triton.next_power_of_2(cols)
    return block, min(max(block // per_thread // 32, 1), 32)


class AddRmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, residual, weight, eps, per_thread, programs):
        rows, cols = x.shape
        total = torch.empty_like(x, dtype=torch.promote_types(x.dtype, residual.dtype))
        y = torch.empty_like(x, dtype=RESULT_DTYPE or torch.promote_types(total.dtype, weight.dtype))
        block, warps = _block_and_warps(cols, per_thread)
        _forward_kernel[(rows,)](x, residual, weight, total, y, cols, eps, block, num_warps=warps)
        ctx.save_for_backward(total, weight)
        ctx.settings, ctx.dtypes = (eps, block, warps, min(programs, triton.cdiv(rows, 2))), (x.dtype, residual.dtype)
        return total, y

    @staticmethod
    def backward(ctx, dtotal, dy):
        (total, weight), (eps, block, warps, programs) = ctx.saved_tensors, ctx.settings
        (rows, cols), two_dtypes = total.shape, ctx.dtypes[0] != ctx.dtypes[1]
        dx = torch.empty_like(total, dtype=ctx.dtypes[0])
        dresidual = torch.empty_like(total, dtype=ctx.dtypes[1]) if two_dtypes else dx
        partial, dweight = total.new_empty(programs, cols, dtype=torch.float32), None
        _backward_kernel[(programs,)](
            total, weight, dtotal, dy, dx, dresidual, partial, rows, cols, eps, block, two_dtypes, num_warps=warps
        )
        if ctx.needs_input_grad[2]:
            dweight = torch.empty_like(weight)
            _sum_kernel[(triton.cdiv(cols, 32),)](partial, dweight, programs, cols, 256, 32, num_warps=8)
        return dx, dresidual, dweight, None, None, None


def run(x, residual, weight, eps, *, PER_THREAD=8, PROGRAMS=512):
    return AddRmsNorm.apply(x, residual, weight, eps, PER_THREAD, PROGRAMS)
