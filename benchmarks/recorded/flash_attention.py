"""The causal FlashAttention-2 forward pass that vllm-triton-backend tuned, for one sequence of [tokens, heads, 128]."""

import torch
import triton
import triton.language as tl

from workbench import Problem


@triton.jit
def _sweep(
    state,
    query,
    keys,
    values,
    rows,
    begin,
    end,
    seq,
    step,
    BLOCK_N: tl.constexpr,
    MASKED: tl.constexpr,
    EARLY: tl.constexpr,
):
    result, total, top = state
    for first in range(begin, end, BLOCK_N):
        columns = first + tl.arange(0, BLOCK_N)
        key = tl.load(keys, columns[None, :] < seq, 0.0) if MASKED else tl.load(keys)
        if EARLY:
            value = tl.load(values, columns[:, None] < seq, 0.0) if MASKED else tl.load(values)
        scores = tl.zeros([query.shape[0], BLOCK_N], tl.float32)
        if MASKED:
            scores = tl.where(rows[:, None] >= columns[None, :], scores, float("-inf"))
        scores += tl.dot(query, key) * (128**-0.5 * 1.44269504)
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, shrink = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        result *= shrink[:, None]
        if not EARLY:
            value = tl.load(values, columns[:, None] < seq, 0.0) if MASKED else tl.load(values)
        total, top = total * shrink + tl.sum(weights, 1), new_top
        result += tl.dot(weights.to(value.dtype), value)
        keys, values = keys + BLOCK_N * step, values + BLOCK_N * step
    return result, total, top


@triton.jit
def _kernel(
    q,
    k,
    v,
    out,
    seq,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    EARLY: tl.constexpr,
):
    first, head = tl.program_id(0) * BLOCK_M, tl.program_id(1)
    rows, columns, dims = first + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N), tl.arange(0, 128)
    own, step = (rows[:, None].to(tl.int64) * HEADS + head) * 128 + dims[None, :], tl.cast(KV_HEADS * 128, tl.int64)
    query = tl.load(q + own, rows[:, None] < seq, 0.0)
    keys = k + head // (HEADS // KV_HEADS) * 128 + columns[None, :] * step + dims[:, None]
    values = v + head // (HEADS // KV_HEADS) * 128 + columns[:, None] * step + dims[None, :]
    state = (
        tl.zeros([BLOCK_M, 128], tl.float32),
        tl.zeros([BLOCK_M], tl.float32),
        tl.full([BLOCK_M], float("-inf"), tl.float32),
    )
    state = _sweep(state, query, keys, values, rows, 0, first, seq, step, BLOCK_N, False, EARLY)
    keys, values, end = keys + first * step, values + first * step, tl.minimum(first + BLOCK_M, seq)
    result, total, _ = _sweep(state, query, keys, values, rows, first, end, seq, step, BLOCK_N, True, EARLY)
    tl.store(out + own, result * (1 / total)[:, None], rows[:, None] < seq)


def run(q, k, v, *, BLOCK_M=128, BLOCK_N=128, num_warps=8, num_stages=2, PRE_LOAD_V=False):
    (seq, heads, _), out = q.shape, torch.empty_like(q)
    sizes = seq, heads, k.shape[1], BLOCK_M, BLOCK_N, PRE_LOAD_V
    _kernel[triton.cdiv(seq, BLOCK_M), heads](q, k, v, out, *sizes, num_warps=num_warps, num_stages=num_stages)
    return out


def reference(q, k, v):
    by_head = (each.transpose(0, 1)[None] for each in (q, k, v))
    return torch.nn.functional.scaled_dot_product_attention(*by_head, is_causal=True, enable_gqa=True)[0].transpose(
        0, 1
    )


def inputs(seq, kv_heads, dtype, device):
    return tuple(torch.randn(seq, heads, 128, dtype=dtype, device=device) for heads in (32, kv_heads, kv_heads))


problem = Problem(
    reference=reference,
    inputs=inputs,
    shapes=[{"seq": 2048, "kv_heads": 8}],
    fixed=["kv_heads"],
    dtype=torch.float16,
    flops=lambda seq, kv_heads: 2 * 32 * 128 * seq * seq,
)
