"""Cross-entropy for each token, forward and backward, over bfloat16 logits of Llama 3's and Qwen3's vocabularies.

A target of -100 marks a token that is ignored: its loss and its gradient are 0. Here that is one token in eight.
"""

import torch
import torch.nn.functional as F

from workbench import Problem


def reference(logits, targets):
    return F.cross_entropy(logits.float(), targets, reduction="none")


def inputs(tokens, vocab, dtype, device):
    targets = torch.randint(vocab, (tokens,), device=device)
    targets[1::8] = -100
    return torch.randn(tokens, vocab, dtype=dtype, device=device), targets[torch.randperm(tokens, device=device)]


def least_bytes(tokens, vocab):
    """The logits are read in each pass, because the loss's own gradient comes only after the first."""
    counted = tokens - len(range(1, tokens, 8))
    return 2 * vocab * (2 * counted + tokens)


def liger(logits, targets):
    from liger_kernel.transformers.functional import liger_cross_entropy

    return liger_cross_entropy(logits, targets, reduction="none", loss_dtype=torch.float32)


def quack(logits, targets):
    from quack import cross_entropy

    return cross_entropy(logits, targets, reduction="none")


problem = Problem(
    reference=reference,
    inputs=inputs,
    shapes=[{"tokens": 1024, "vocab": 128256}, {"tokens": 256, "vocab": 151936}],
    dtype=torch.bfloat16,
    backward=True,
    bytes=least_bytes,
    baselines={"liger": liger, "quack": quack},
)
