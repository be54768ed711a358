"""Find the maximum and the sum in one walk, and do not read the rows that are ignored.

The rows of the programs that run together are larger than L2, so a second walk goes to memory again. Here the
sum is rescaled whenever the running maximum rises.
"""

import torch
import triton
import triton.language as tl

ADDRESSES = ["cache_traffic", "latency", "extra_traffic"]
SPACE = {"BLOCK": [2048, 4096, 8192]}
IGNORED = tl.constexpr(-100)
LOWEST = tl.constexpr(-3.4e38)  # A finite floor for a maximum, because a stretch of logits may be all -inf.


@triton.jit
def _load(logits_ptr, at, vocab):
    return tl.load(logits_ptr + at, mask=at < vocab, other=float("-inf")).to(tl.float32)


@triton.jit
def _forward_kernel(logits_ptr, targets_ptr, loss_ptr, top_ptr, total_ptr, vocab, BLOCK: tl.constexpr):
    token = tl.program_id(0)
    logits_ptr += token.to(tl.int64) * vocab
    target = tl.load(targets_ptr + token)
    top, total = tl.full([], LOWEST, tl.float32), 1.0  # The first real maximum rescales this 1 to 0.
    for start in range(0, tl.where(target == IGNORED, 0, vocab), BLOCK):
        x = _load(logits_ptr, start + tl.arange(0, BLOCK), vocab)
        new_top = tl.maximum(top, tl.max(x))
        total = total * tl.exp(top - new_top) + tl.sum(tl.exp(x - new_top))
        top = new_top
    chosen = tl.load(logits_ptr + target, mask=target != IGNORED, other=0.0).to(tl.float32)
    tl.store(loss_ptr + token, tl.where(target == IGNORED, 0.0, top - chosen + tl.log(total)))
    tl.store(top_ptr + token, top)
    tl.store(total_ptr + token, total)


@triton.jit
def _backward_kernel(logits_ptr, targets_ptr, top_ptr, total_ptr, upstream_ptr, grad_ptr, vocab, BLOCK: tl.constexpr):
    token = tl.program_id(0)
    logits_ptr += token.to(tl.int64) * vocab
    grad_ptr += token.to(tl.int64) * vocab
    target, top, total = tl.load(targets_ptr + token), tl.load(top_ptr + token), tl.load(total_ptr + token)
    upstream, share = tl.load(upstream_ptr + token), 1 / total
    readable = tl.where(target == IGNORED, 0, vocab)
    for start in range(0, vocab, BLOCK):
        at = start + tl.arange(0, BLOCK)
        p = tl.exp(_load(logits_ptr, at, readable) - top) * share
        grad = tl.where(at == target, p - 1, p) * upstream
        tl.store(grad_ptr + at, grad.to(grad_ptr.dtype.element_ty), mask=at < vocab)


class CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, targets, block):
        tokens, vocab = logits.shape
        loss, top, total = (logits.new_empty(tokens, dtype=torch.float32) for _ in range(3))
        _forward_kernel[(tokens,)](logits, targets, loss, top, total, vocab, block)
        ctx.save_for_backward(logits, targets, top, total)
        ctx.block = block
        return loss

    @staticmethod
    def backward(ctx, upstream):
        logits, targets, top, total = ctx.saved_tensors
        tokens, vocab = logits.shape
        grad = torch.empty_like(logits)
        _backward_kernel[(tokens,)](logits, targets, top, total, upstream.contiguous(), grad, vocab, ctx.block)
        return grad, None, None


def run(logits, targets, *, BLOCK=4096):
    return CrossEntropy.apply(logits, targets, BLOCK)
