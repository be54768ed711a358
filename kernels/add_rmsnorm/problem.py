"""A residual connection and the RMSNorm after it, forward and backward, in bfloat16. The sum is a result too."""

import torch

from workbench import Problem


def reference(x, residual, weight, eps):
    total = x + residual
    wide = total.float()
    return total, weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)).to(total.dtype)


def inputs(rows, cols, dtype, device):
    x, residual = (torch.randn(rows, cols, dtype=dtype, device=device) for _ in range(2))
    return x, residual, torch.randn(cols, dtype=dtype, device=device), 1e-5


problem = Problem(
    reference=reference,
    inputs=inputs,
    shapes=[{"rows": 16384, "cols": 2048}, {"rows": 8192, "cols": 4096}],
    at_most={"cols": 16384},
    dtype=torch.bfloat16,
    backward=True,
)
