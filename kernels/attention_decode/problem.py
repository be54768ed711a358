"""One step of decoding: a query for each request against its KV cache, in bfloat16, with Llama 3's heads.

The caches are [batch, kv_heads, capacity, head_dim], and a request's first `lengths` places count. As in serving, many
are short and a few are long: on average a cache is a third full. The `group` query heads that share a cache have an
axis of their own.
"""

import importlib
import math

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from workbench import Problem


def reference(q, k_cache, v_cache, lengths):
    """A group's heads take the place of a sequence of queries."""
    filled = torch.arange(k_cache.shape[2], device=q.device) < lengths[:, None]
    return F.scaled_dot_product_attention(q, k_cache, v_cache, attn_mask=filled[:, None, None])


def lengths_of(batch, capacity):
    return [math.ceil(capacity * (rank / batch) ** 2) for rank in range(1, batch + 1)]


def inputs(batch, kv_heads, group, capacity, head_dim, dtype, device):
    q = torch.randn(batch, kv_heads, group, head_dim, dtype=dtype, device=device)
    k, v = (torch.randn(batch, kv_heads, capacity, head_dim, dtype=dtype, device=device) for _ in range(2))
    lengths = torch.tensor(lengths_of(batch, capacity), dtype=torch.int32, device=device)
    return q, k, v, lengths[torch.randperm(batch, device=device)]


def flops(batch, kv_heads, group, capacity, head_dim):
    return 4 * kv_heads * group * head_dim * sum(lengths_of(batch, capacity))


def least_bytes(batch, kv_heads, group, capacity, head_dim):
    return 4 * kv_heads * head_dim * (sum(lengths_of(batch, capacity)) + batch * group)


def padded_cudnn(q, k_cache, v_cache, lengths):
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return reference(q, k_cache, v_cache, lengths)


def flash_varlen(q, k_cache, v_cache, lengths):
    """PyTorch's own FlashAttention, with each cache as a sequence. It skips the padding, and does not split."""
    batch, kv_heads, capacity, head_dim = k_cache.shape
    group, caches = q.shape[2], batch * kv_heads
    starts = [torch.arange(0, (caches + 1) * n, n, dtype=torch.int32, device=q.device) for n in (group, capacity)]
    flat = [each.view(-1, 1, head_dim) for each in (q, k_cache, v_cache)]
    used = lengths[:, None].expand(batch, kv_heads).flatten().contiguous()
    results = torch.ops.aten._flash_attention_forward(
        *flat, *starts, group, capacity, 0.0, False, False, seqused_k=used
    )
    return results[0].view_as(q)


def with_kvcache(module):
    def attention(q, k_cache, v_cache, lengths):
        caches = k_cache.transpose(1, 2), v_cache.transpose(1, 2)
        function = importlib.import_module(module).flash_attn_with_kvcache
        return function(q.flatten(1, 2)[:, None], *caches, cache_seqlens=lengths).view_as(q)

    return attention


problem = Problem(
    reference=reference,
    inputs=inputs,
    shapes=[
        {"batch": batch, "kv_heads": 8, "group": group, "capacity": capacity, "head_dim": 128}
        for batch, group, capacity in ((32, 4, 4096), (4, 8, 32768))
    ],
    fixed=["head_dim"],
    dtype=torch.bfloat16,
    flops=flops,
    bytes=least_bytes,
    baselines={
        "padded_cudnn": padded_cudnn,
        "flash_varlen": flash_varlen,
        "flash_attention_2": with_kvcache("flash_attn"),
        "flash_attention_3": with_kvcache("flash_attn_interface"),
    },
)
