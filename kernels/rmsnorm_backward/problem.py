"""RMSNorm with a learned weight, forward and backward, in bfloat16, at the hidden sizes of a 1B and an 8B model."""

import torch

from workbench import Problem


def reference(x, weight, eps):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype)


def inputs(rows, cols, dtype, device):
    return torch.randn(rows, cols, dtype=dtype, device=device), torch.randn(cols, dtype=dtype, device=device), 1e-5


def liger(x, weight, eps):
    from liger_kernel.transformers.functional import liger_rms_norm

    return liger_rms_norm(x, weight, eps, in_place=False)


problem = Problem(
    reference=reference,
    inputs=inputs,
    shapes=[{"rows": 16384, "cols": 2048}, {"rows": 8192, "cols": 4096}],
    at_most={"cols": 16384},
    dtype=torch.bfloat16,
    backward=True,
    baselines={"liger": liger},
)
