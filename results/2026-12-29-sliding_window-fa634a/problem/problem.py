"""Causal attention in which each query sees only the last 1,024 keys."""

import torch

from workbench import Problem

WINDOW = 1024


def reference(q, k, v):
    at = torch.arange(q.shape[2], device=q.device)
    distance = at[:, None] - at[None, :]
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, attn_mask=(distance >= 0) & (distance < WINDOW))


def inputs(batch, heads, length, head_dim, dtype, device):
    return tuple(torch.randn(batch, heads, length, head_dim, dtype=dtype, device=device) for _ in range(3))


def flops(batch, heads, length, head_dim):
    return 4 * batch * heads * head_dim * sum(min(row + 1, WINDOW) for row in range(length))


problem = Problem(
    reference=reference,
    inputs=inputs,
    shapes=[{"batch": 2, "heads": 16, "length": 8192, "head_dim": 128}],
    check_shapes=[{"batch": 1, "heads": 1, "length": 1400, "head_dim": 128}],
    dtype=torch.bfloat16,
    fixed=["head_dim"],
    flops=flops,
)
