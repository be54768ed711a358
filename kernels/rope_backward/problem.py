"""Rotary position embedding of queries and keys, forward and backward, in bfloat16, as training code computes it.

The tensors are [batch, length, heads, head_dim]. Element i of a head turns with element i + head_dim / 2. The cosines
and sines are [1, length, head_dim], and get no gradient.
"""

import torch

from workbench import Problem


def reference(q, k, cos, sin):
    def turned(heads):
        low, high = heads.chunk(2, -1)
        return heads * cos[:, :, None] + torch.cat([-high, low], -1) * sin[:, :, None]

    return turned(q), turned(k)


def inputs(batch, length, heads, kv_heads, head_dim, dtype, device):
    q, k = (torch.randn(batch, length, count, head_dim, dtype=dtype, device=device) for count in (heads, kv_heads))
    angles = torch.randn(1, length, head_dim, device=device)
    return q, k, angles.cos().to(dtype), angles.sin().to(dtype)


problem = Problem(
    reference=reference,
    inputs=inputs,
    shapes=[{"batch": 4, "length": 4096, "heads": 32, "kv_heads": 8, "head_dim": 128}],
    multiple_of={"head_dim": 2},
    at_most={"head_dim": 512},
    keep=["cos", "sin"],
    dtype=torch.bfloat16,
    backward=True,
)
