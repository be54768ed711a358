"""Split each row among many programs.

With a program for each token, a few hundred tokens cannot keep enough loads in flight, and the last programs run
alone. Here each takes one block, with no loop. A small kernel joins the blocks' maxima and sums. The backward
pass starts at the last block, which the forward pass has just left in L2.
"""

import torch
import triton
import triton.language as tl

ADDRESSES = ["tail", "latency", "occupancy"]
BUILDS_ON = "1_online.py"
SPACE = {"BLOCK": [2048, 4096, 8192]}
IGNORED = tl.constexpr(-100)
LOWEST = tl.constexpr(-3.4e38)  # A finite floor for a maximum, because a stretch of logits may be all -inf.


@triton.jit
def _load(logits_ptr, at, vocab, target):
    return tl.load(logits_ptr + at, mask=(at < vocab) & (target != IGNORED), other=float("-inf")).to(tl.float32)


@triton.jit
def _forward_kernel(logits_ptr, targets_ptr, tops_ptr, totals_ptr, vocab, BLOCK: tl.constexpr):
    place, blocks = tl.program_id(0), tl.cdiv(vocab, BLOCK)
    token, at = place // blocks, place % blocks * BLOCK + tl.arange(0, BLOCK)
    x = _load(logits_ptr + token.to(tl.int64) * vocab, at, vocab, tl.load(targets_ptr + token))
    top = tl.maximum(tl.max(x), LOWEST)
    tl.store(tops_ptr + place, top)
    tl.store(totals_ptr + place, tl.sum(tl.exp(x - top)))


@triton.jit
def _join_kernel(
    logits_ptr, targets_ptr, tops_ptr, totals_ptr, loss_ptr, top_ptr, total_ptr, vocab, blocks,
    BLOCKS: tl.constexpr,
):  # fmt: skip
    token, at = tl.program_id(0), tl.arange(0, BLOCKS)
    tops = tl.load(tops_ptr + token * blocks + at, mask=at < blocks, other=LOWEST)
    totals = tl.load(totals_ptr + token * blocks + at, mask=at < blocks, other=0.0)
    target = tl.load(targets_ptr + token)
    top = tl.max(tops)
    total = tl.where(target == IGNORED, 1.0, tl.sum(totals * tl.exp(tops - top)))
    chosen = tl.load(logits_ptr + token.to(tl.int64) * vocab + target, mask=target != IGNORED, other=0.0)
    tl.store(loss_ptr + token, tl.where(target == IGNORED, 0.0, top - chosen.to(tl.float32) + tl.log(total)))
    tl.store(top_ptr + token, top)
    tl.store(total_ptr + token, total)


@triton.jit
def _backward_kernel(logits_ptr, targets_ptr, top_ptr, total_ptr, upstream_ptr, grad_ptr, vocab, BLOCK: tl.constexpr):
    place, blocks = tl.num_programs(0) - 1 - tl.program_id(0), tl.cdiv(vocab, BLOCK)
    token, at = place // blocks, place % blocks * BLOCK + tl.arange(0, BLOCK)
    row = token.to(tl.int64) * vocab
    target, top, total = tl.load(targets_ptr + token), tl.load(top_ptr + token), tl.load(total_ptr + token)
    p = tl.exp(_load(logits_ptr + row, at, vocab, target) - top) * (1 / total)
    grad = tl.where(at == target.to(tl.int32), p - 1, p) * tl.load(upstream_ptr + token)
    tl.store(grad_ptr + row + at, grad.to(grad_ptr.dtype.element_ty), mask=at < vocab)


class CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, targets, block):
        tokens, vocab = logits.shape
        blocks = triton.cdiv(vocab, block)
        tops, totals = (logits.new_empty((tokens, blocks), dtype=torch.float32) for _ in range(2))
        loss, top, total = (logits.new_empty(tokens, dtype=torch.float32) for _ in range(3))
        _forward_kernel[(tokens * blocks,)](logits, targets, tops, totals, vocab, block)
        _join_kernel[(tokens,)](
            logits, targets, tops, totals, loss, top, total, vocab, blocks, triton.next_power_of_2(blocks), num_warps=1
        )
        ctx.save_for_backward(logits, targets, top, total)
        ctx.block = block
        return loss

    @staticmethod
    def backward(ctx, upstream):
        logits, targets, top, total = ctx.saved_tensors
        tokens, vocab = logits.shape
        grad = torch.empty_like(logits)
        grid = (tokens * triton.cdiv(vocab, ctx.block),)
        _backward_kernel[grid](logits, targets, top, total, upstream.contiguous(), grad, vocab, ctx.block)
        return grad, None, None


def run(logits, targets, *, BLOCK=4096):
    return CrossEntropy.apply(logits, targets, BLOCK)
