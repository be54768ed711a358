"""A language model's output projection with its cross-entropy, forward and backward, in bfloat16, as in TinyLlama.

The loss is summed over the tokens. A target of -100 marks one that is ignored, which here is one token in eight.
"""

import torch
import torch.nn.functional as F

from workbench import Problem


def reference(x, weight, targets):
    return F.cross_entropy(F.linear(x, weight).float(), targets, reduction="sum")


def inputs(tokens, width, vocab, dtype, device):
    targets = torch.randint(vocab, (tokens,), device=device)
    targets[1::8] = -100
    weight = torch.randn(vocab, width, dtype=dtype, device=device) * width**-0.5
    return torch.randn(tokens, width, dtype=dtype, device=device), weight, targets


problem = Problem(
    reference=reference,
    inputs=inputs,
    shapes=[{"tokens": 8192, "width": 2048, "vocab": 32000}],
    dtype=torch.bfloat16,
    backward=True,
    allow=["library"],
)
