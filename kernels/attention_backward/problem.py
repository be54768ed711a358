"""Causal self-attention for training, forward and backward, in bfloat16, with Llama 3 8B's heads.

The layout is that of `attention`: q is [batch, kv_heads, group, seq, head_dim], and k and v have no `group`.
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
    """For each query and key that it may see: two products forward, and five backward, with the scores made again."""
    return 14 * batch * kv_heads * group * head_dim * seq * (seq + 1) // 2


def flash_attention_3(q, k, v):
    from flash_attn_interface import flash_attn_func

    out = flash_attn_func(*(each.transpose(1, 2) for each in (q.flatten(1, 2), k, v)), causal=True)
    return out.transpose(1, 2).unflatten(1, q.shape[1:3])


def only(backend):
    def attention(q, k, v):
        with sdpa_kernel(backend):
            return reference(q, k, v)

    return attention


problem = Problem(
    reference=reference,
    inputs=inputs,
    shapes=[
        {"batch": batch, "kv_heads": 8, "group": 4, "seq": seq, "head_dim": 128}
        for batch, seq in ((4, 2048), (1, 8192))
    ],
    # Several tiles, of several heads, with a ragged end.
    check_shapes=[{"batch": 2, "kv_heads": 2, "group": 3, "seq": 300, "head_dim": 128}],
    fixed=["head_dim"],
    dtype=torch.bfloat16,
    backward=True,
    flops=flops,
    baselines={
        "sdpa_cudnn": only(SDPBackend.CUDNN_ATTENTION),
        "sdpa_flash": only(SDPBackend.FLASH_ATTENTION),
        "flash_attention_3": flash_attention_3,
    },
)
