"""Causal self-attention, forward, in bfloat16 with heads of 128. Every shape holds 16k tokens."""

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from workbench import Problem


def reference(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def inputs(batch, heads, seq, head_dim, dtype, device):
    return tuple(torch.randn(batch, heads, seq, head_dim, dtype=dtype, device=device) for _ in range(3))


def flops(batch, heads, seq, head_dim):
    """Two products for each pair of a query and a key that it may see."""
    return 4 * batch * heads * head_dim * seq * (seq + 1) // 2


def only(backend):
    def attention(q, k, v):
        with sdpa_kernel(backend):
            return reference(q, k, v)

    return attention


problem = Problem(
    reference=reference,
    inputs=inputs,
    shapes=[{"batch": 16384 // seq, "heads": 16, "seq": seq, "head_dim": 128} for seq in (1024, 4096, 16384)],
    fixed=["head_dim"],
    dtype=torch.bfloat16,
    flops=flops,
    baselines={
        "sdpa_cudnn": only(SDPBackend.CUDNN_ATTENTION),
        "sdpa_flash": only(SDPBackend.FLASH_ATTENTION),
        "sdpa_efficient": only(SDPBackend.EFFICIENT_ATTENTION),
        "sdpa_math": only(SDPBackend.MATH),
    },
)
