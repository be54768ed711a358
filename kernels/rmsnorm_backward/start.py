"""RMSNorm with each row in registers, so that each pass reads its tensors once.

The backward pass finds the row's scale again, which is cheaper than a load. Each of its programs walks over several
rows and keeps their part of the weight's gradient, and a small second kernel adds those parts up, with no atomics.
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
def _forward_kernel(x_ptr, weight_ptr, y_ptr, cols, eps, BLOCK: tl.constexpr):
    row, at = tl.program_id(0).to(tl.int64) * cols, tl.arange(0, BLOCK)
    x, weight = _load(x_ptr + row, at, cols), _load(weight_ptr, at, cols)
    y = x * tl.rsqrt(tl.sum(x * x) / cols + eps) * weight
    tl.store(y_ptr + row + at, y.to(y_ptr.dtype.element_ty), mask=at < cols)


@triton.jit
def _backward_kernel(x_ptr, weight_ptr, dy_ptr, dx_ptr, partial_ptr, rows, cols, eps, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    weight, dweight = _load(weight_ptr, at, cols), tl.zeros([BLOCK], tl.float32)
    for number in range(tl.program_id(0), rows, tl.num_programs(0)):
        row = tl.cast(number, tl.int64) * cols
        x, dy = _load(x_ptr + row, at, cols), _load(dy_ptr + row, at, cols)
        scale = tl.rsqrt(tl.sum(x * x) / cols + eps)
        normed, dnormed = x * scale, dy * weight
        dx = (dnormed - normed * (tl.sum(dnormed * normed) / cols)) * scale
        tl.store(dx_ptr + row + at, dx.to(dx_ptr.dtype.element_ty), mask=at < cols)
        dweight += dy * normed
    tl.store(partial_ptr + tl.program_id(0) * cols + at, dweight, mask=at < cols)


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


class RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, eps, per_thread, programs):
        rows, cols = x.shape
        y = torch.empty_like(x, dtype=RESULT_DTYPE or torch.promote_types(x.dtype, weight.dtype))
        block, warps = _block_and_warps(cols, per_thread)
        _forward_kernel[(rows,)](x, weight, y, cols, eps, block, num_warps=warps)
        ctx.save_for_backward(x, weight)
        ctx.settings = eps, block, warps, min(programs, triton.cdiv(rows, 2))
        return y

    @staticmethod
    def backward(ctx, dy):
        (x, weight), (eps, block, warps, programs) = ctx.saved_tensors, ctx.settings
        rows, cols = x.shape
        dx, partial, dweight = torch.empty_like(x), x.new_empty(programs, cols, dtype=torch.float32), None
        _backward_kernel[(programs,)](x, weight, dy, dx, partial, rows, cols, eps, block, num_warps=warps)
        if ctx.needs_input_grad[1]:
            dweight = torch.empty_like(weight)
            _sum_kernel[(triton.cdiv(cols, 32),)](partial, dweight, programs, cols, 256, 32, num_warps=8)
        return dx, dweight, None, None, None


def run(x, weight, eps, *, PER_THREAD=8, PROGRAMS=512):
    return RmsNorm.apply(x, weight, eps, PER_THREAD, PROGRAMS)
