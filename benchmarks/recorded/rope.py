"""Liger's rotary embedding, forward: one program turns the halves of all of a token's 32 + 8 heads, in place."""

import torch
import triton
import triton.language as tl

from workbench import Problem


@triton.jit
def _turn(heads, cos, sin, COUNT: tl.constexpr, HALF: tl.constexpr):
    low = heads + tl.arange(0, COUNT)[:, None] * 2 * HALF + tl.arange(0, HALF)[None, :]
    first, second = tl.load(low), tl.load(low + HALF)
    tl.store(low, first * cos - second * sin)
    tl.store(low + HALF, second * cos + first * sin)


@triton.jit
def _kernel(q, k, cos, sin, HALF: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    angles = token * HALF + tl.arange(0, HALF)[None, :]
    cosines, sines = tl.load(cos + angles), tl.load(sin + angles)
    _turn(q + token * 64 * HALF, cosines, sines, 32, HALF)
    _turn(k + token * 16 * HALF, cosines, sines, 8, HALF)


def run(q, k, cos, sin):
    _kernel[(len(q),)](q, k, cos, sin, cos.shape[1])


def reference(q, k, cos, sin):
    for each in (q, k):
        first, second = each.chunk(2, 2)
        each.copy_(
            torch.cat([first * cos[:, None] - second * sin[:, None], second * cos[:, None] + first * sin[:, None]], 2)
        )


def inputs(rows, head_dim, dtype, device):
    shapes = (32, head_dim), (8, head_dim), (head_dim // 2,), (head_dim // 2,)
    return tuple(torch.randn(rows, *each, dtype=dtype, device=device) for each in shapes)


problem = Problem(
    reference=reference,
    inputs=inputs,
    shapes=[{"rows": 2048, "head_dim": 128}],
    fixed=["head_dim"],
    mutates=["q", "k"],
    dtype=torch.bfloat16,
)
