"""Rotary position embedding of queries and keys, in place, in bfloat16, with the heads of Llama 3 8B and 70B.

Element i of a head turns with element i + head_dim / 2. Row p of the float32 table holds the cosines and then the
sines for position p. The tokens come from several requests, so each has its position.
"""

import torch

from workbench import Problem

THETA = 500_000.0


def reference(q, k, positions, table):
    cos, sin = table[positions][:, None].chunk(2, -1)
    for heads in (q, k):
        low, high = heads.float().chunk(2, -1)
        heads.copy_(torch.cat([low * cos - high * sin, high * cos + low * sin], -1))


def inputs(tokens, heads, kv_heads, head_dim, context, dtype, device):
    q, k = (torch.randn(tokens, count, head_dim, dtype=dtype, device=device) for count in (heads, kv_heads))
    positions = (torch.arange(tokens, device=device) + torch.randint(context, (1,), device=device)) % context
    frequencies = THETA ** -(torch.arange(0, head_dim, 2, dtype=torch.float32, device=device) / head_dim)
    angles = torch.arange(context, dtype=torch.float32, device=device)[:, None] * frequencies
    return q, k, positions, torch.cat([angles.cos(), angles.sin()], -1)


def least_bytes(tokens, heads, kv_heads, head_dim, context):
    """Only the table's rows that are used count."""
    return 4 * tokens * (heads + kv_heads) * head_dim + 8 * tokens + 4 * min(tokens, context) * head_dim


def flashinfer(q, k, positions, table):
    from flashinfer import apply_rope_with_cos_sin_cache_inplace

    apply_rope_with_cos_sin_cache_inplace(positions, q.flatten(1), k.flatten(1), q.shape[-1], table, is_neox=True)


problem = Problem(
    reference=reference,
    inputs=inputs,
    shapes=[
        {"tokens": tokens, "heads": heads, "kv_heads": 8, "head_dim": 128, "context": 8192}
        for tokens, heads in ((16384, 32), (4096, 64))
    ],
    multiple_of={"head_dim": 2},
    valid=lambda heads, kv_heads, **_: heads % kv_heads == 0,
    # Phi-3's head size, which is not a power of two.
    check_shapes=[{"tokens": 33, "heads": 32, "kv_heads": 32, "head_dim": 96, "context": 64}],
    keep=["table"],
    mutates=["q", "k"],
    dtype=torch.bfloat16,
    bytes=least_bytes,
    baselines={"flashinfer": flashinfer},
)
