"""Each token's cross-entropy, from its hidden state and the output projection's weight."""

import torch

from workbench import Problem


def reference(x, weight, target):
    wide = torch.promote_types(x.dtype, torch.float32)
    return torch.nn.functional.cross_entropy(x.to(wide) @ weight.to(wide).T, target, reduction="none")


def inputs(tokens, width, vocabulary, dtype, device):
    x = torch.randn(tokens, width, dtype=dtype, device=device)
    weight = torch.randn(vocabulary, width, dtype=dtype, device=device) * width**-0.5
    return x, weight, torch.randint(0, vocabulary, (tokens,), device=device)


problem = Problem(
    reference=reference,
    inputs=inputs,
    shapes=[{"tokens": 4096, "width": 2048, "vocabulary": 32768}],
    dtype=torch.bfloat16,
    multiple_of={"width": 16},
    flops=lambda tokens, width, vocabulary: 2 * tokens * width * vocabulary,
)
