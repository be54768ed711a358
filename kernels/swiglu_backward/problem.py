"""The gate of a feed-forward layer, silu(gate) * up, forward and backward, in bfloat16."""

import torch
import torch.nn.functional as F

from workbench import Problem


def reference(gate, up):
    return F.silu(gate) * up


def inputs(tokens, width, dtype, device):
    return tuple(torch.randn(tokens, width, dtype=dtype, device=device) for _ in range(2))


problem = Problem(
    reference=reference,
    inputs=inputs,
    shapes=[{"tokens": 4096, "width": 14336}, {"tokens": 1024, "width": 25600}],
    dtype=torch.bfloat16,
    backward=True,
)
