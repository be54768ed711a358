"""The output projection and its loss, a chunk of tokens at a time, so that the logits are never all in memory.

cuBLAS makes a chunk's logits, one kernel finds their loss and turns them into their gradient in place, and cuBLAS takes
that to the gradients of the input and the weight. The loss is a sum, so the backward pass only has to scale those two.
"""

import torch
import triton
import triton.language as tl

SPACE = {"BLOCK": [4096, 8192]}
CHUNK = 2048  # Enough tokens for cuBLAS to reach its rate, and to outweigh the trips of the weight's gradient.
IGNORED = tl.constexpr(-100)
LOWEST = tl.constexpr(-3.4e38)  # A finite floor for a maximum, because a stretch of logits may be all -inf.


@triton.jit
def _load(logits_ptr, at, vocab):
    return tl.load(logits_ptr + at, mask=at < vocab, other=float("-inf")).to(tl.float32)


@triton.jit
def _loss_kernel(logits_ptr, targets_ptr, losses_ptr, vocab, BLOCK: tl.constexpr):
    token = tl.program_id(0)
    logits_ptr += token.to(tl.int64) * vocab
    target = tl.load(targets_ptr + token)
    readable = tl.where(target == IGNORED, 0, vocab)
    top, total = tl.full([], LOWEST, tl.float32), 1.0  # The first real maximum rescales this 1 to 0.
    for start in range(0, readable, BLOCK):
        at = start + tl.arange(0, BLOCK)
        x = _load(logits_ptr, at, vocab)
        new_top = tl.maximum(top, tl.max(x))
        total = total * tl.exp(top - new_top) + tl.sum(tl.exp(x - new_top))
        top = new_top
    chosen = tl.load(logits_ptr + target, mask=target != IGNORED, other=0.0).to(tl.float32)
    tl.store(losses_ptr + token, tl.where(target == IGNORED, 0.0, top - chosen + tl.log(total)))
    tl.debug_barrier()  # Every warp has read the target's logit before one overwrites it.
    for start in range(0, vocab, BLOCK):
        at = start + tl.arange(0, BLOCK)
        p = tl.exp(_load(logits_ptr, at, readable) - top) / total
        tl.store(logits_ptr + at, tl.where(at == target, p - 1, p).to(logits_ptr.dtype.element_ty), mask=at < vocab)


@triton.jit
def _sum_kernel(losses_ptr, total_ptr, tokens, BLOCK: tl.constexpr):
    total = tl.zeros([BLOCK], tl.float32)
    for start in range(0, tokens, BLOCK):
        at = start + tl.arange(0, BLOCK)
        total += tl.load(losses_ptr + at, mask=at < tokens, other=0.0)
    tl.store(total_ptr, tl.sum(total))


@triton.jit
def _scale_kernel(x_ptr, factor_ptr, y_ptr, size, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + at, mask=at < size, other=0.0).to(tl.float32)
    tl.store(y_ptr + at, (x * tl.load(factor_ptr)).to(y_ptr.dtype.element_ty), mask=at < size)


def _scaled(x, factor):
    y = torch.empty_like(x)
    _scale_kernel[(triton.cdiv(x.numel(), 4096),)](x, factor, y, x.numel(), 4096)
    return y


class LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, targets, block):
        tokens, vocab = len(x), len(weight)
        losses, total = x.new_empty(tokens, dtype=torch.float32), x.new_empty((), dtype=torch.float32)
        dx, dweight = torch.empty_like(x), torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        chunk = min(CHUNK, 8 * triton.cdiv(tokens, 16))
        for start in range(0, tokens, chunk):
            rows = slice(start, start + chunk)
            logits = x[rows] @ weight.T
            _loss_kernel[(len(logits),)](logits, targets[rows], losses[rows], vocab, block, num_warps=8)
            torch.mm(logits, weight, out=dx[rows])
            if dweight is not None and start:
                dweight.addmm_(logits.T, x[rows])
            elif dweight is not None:
                torch.mm(logits.T, x[rows], out=dweight)
            del logits
        _sum_kernel[(1,)](losses, total, tokens, 1024)
        ctx.save_for_backward(dx, dweight)
        return total

    @staticmethod
    def backward(ctx, upstream):
        dx, dweight = ctx.saved_tensors
        return _scaled(dx, upstream), None if dweight is None else _scaled(dweight, upstream), None, None


def run(x, weight, targets, *, BLOCK=4096):
    return LinearCrossEntropy.apply(x, weight, targets, BLOCK)
