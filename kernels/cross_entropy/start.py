"""Plain cross-entropy: one program for each token, which walks its row twice forward and once backward.

The forward pass keeps each row's maximum and sum, so the probabilities never reach memory.
"""

import torch
import triton
import triton.language as tl

IGNORED = tl.constexpr(-100)


@triton.jit
def _load(logits_ptr, at, vocab):
    return tl.load(logits_ptr + at, mask=at < vocab, other=float("-inf")).to(tl.float32)


@triton.jit
def _forward_kernel(logits_ptr, targets_ptr, loss_ptr, top_ptr, total_ptr, vocab, BLOCK: tl.constexpr):
    token = tl.program_id(0)
    logits_ptr += token.to(tl.int64) * vocab
    tops = tl.full([BLOCK], float("-inf"), tl.float32)
    for start in range(0, vocab, BLOCK):
        tops = tl.maximum(tops, _load(logits_ptr, start + tl.arange(0, BLOCK), vocab))
    top = tl.max(tops)
    totals = tl.zeros([BLOCK], tl.float32)
    for start in range(0, vocab, BLOCK):
        totals += tl.exp(_load(logits_ptr, start + tl.arange(0, BLOCK), vocab) - top)
    total = tl.sum(totals)
    target = tl.load(targets_ptr + token)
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
    upstream = tl.where(target == IGNORED, 0.0, tl.load(upstream_ptr + token))
    for start in range(0, vocab, BLOCK):
        at = start + tl.arange(0, BLOCK)
        p = tl.exp(_load(logits_ptr, at, vocab) - top) / total
        grad = tl.where(at == target, p - 1, p) * upstream
        tl.store(grad_ptr + at, grad.to(grad_ptr.dtype.element_ty), mask=at < vocab)


class CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, targets):
        tokens, vocab = logits.shape
        loss, top, total = (logits.new_empty(tokens, dtype=torch.float32) for _ in range(3))
        _forward_kernel[(tokens,)](logits, targets, loss, top, total, vocab, BLOCK=1024)
        ctx.save_for_backward(logits, targets, top, total)
        return loss

    @staticmethod
    def backward(ctx, upstream):
        logits, targets, top, total = ctx.saved_tensors
        tokens, vocab = logits.shape
        grad = torch.empty_like(logits)
        _backward_kernel[(tokens,)](logits, targets, top, total, upstream.contiguous(), grad, vocab, BLOCK=1024)
        return grad, None


def run(logits, targets):
    return CrossEntropy.apply(logits, targets)
