"""Causal self-attention, forward, in bfloat16, with Llama 3 8B's heads: 32 of 128 for queries over 8 for keys.

The `group` query heads that share a head of keys and values have an axis of their own. That is the same memory as
[batch, heads, seq, head_dim]: `q.unflatten(1, (kv_heads, group))` gives it without a copy.
"""

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from workbench import Problem


def reference(q, k, v):
    out = F.scaled_dot_product_attention(q.flatten(1, 2), k, v, is_causal=True, enable_gqa=True)
    return out.unflatten(1, q.shape[1:3])


def inputs(batch, kv_heads, group, seq, head_dim, dtype, device):
    q = torch.randn(batch, kv_heads, group, seq, head_dim, dtype=dtype, device=device)
    k, v = (torch.randn(batch, kv_heads, seq, head_dim, dtype=dtype, device=device) for _ in range(2))
    return q, k, v


def flops(batch, kv_heads, group, seq, head_dim):
    """Two products for each pair of a query and a key that it may see."""
    return 4 * batch * kv_heads * group * head_dim * seq * (seq + 1) // 2


def broadcast(q, k, v):
    """For a back end that has no grouped heads: each group is a batch, whose heads have a stride of 0 in k and v."""
    k, v = (each.flatten(0, 1)[:, None].expand(-1, q.shape[2], -1, -1) for each in (k, v))
    return F.scaled_dot_product_attention(q.flatten(0, 1), k, v, is_causal=True).unflatten(0, q.shape[:2])


def flash_attention_3(q, k, v):
    from flash_attn_interface import flash_attn_func

    out = flash_attn_func(*(each.transpose(1, 2) for each in (q.flatten(1, 2), k, v)), causal=True)
    return out.transpose(1, 2).unflatten(1, q.shape[1:3])


def only(backend, function=reference):
    def attention(q, k, v):
        with sdpa_kernel(backend):
            return function(q, k, v)

    return attention


problem = Problem(
    reference=reference,
    inputs=inputs,
    shapes=[
        {"batch": batch, "kv_heads": 8, "group": 4, "seq": seq, "head_dim": 128}
        for batch, seq in ((8, 1024), (2, 4096), (1, 16384))
    ],
    fixed=["head_dim"],
    dtype=torch.bfloat16,
    flops=flops,
    baselines={
        "sdpa_cudnn": only(SDPBackend.CUDNN_ATTENTION),
        "sdpa_flash": only(SDPBackend.FLASH_ATTENTION),
        "sdpa_efficient": only(SDPBackend.EFFICIENT_ATTENTION, broadcast),
        "sdpa_math": only(SDPBackend.MATH),
        "flash_attention_3": flash_attention_3,
    },
)
