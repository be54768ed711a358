"""RMSNorm with a learned weight, in bfloat16, at the hidden sizes of an 8B and a 70B language model."""

import torch

from workbench import Problem


def reference(x, weight):
    wide = x.float()
    return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6) * weight.float()).to(x.dtype)


def inputs(rows, cols, dtype, device):
    return torch.randn(rows, cols, dtype=dtype, device=device), torch.randn(cols, dtype=dtype, device=device)


problem = Problem(
    reference=reference,
    inputs=inputs,
    shapes=[{"rows": 8192, "cols": 4096}, {"rows": 4096, "cols": 8192}],
    dtype=torch.bfloat16,
)
