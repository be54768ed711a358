"""RMSNorm with a learned weight, in bfloat16, at the hidden sizes of an 8B and a 70B language model."""

import torch

from workbench import Problem


def reference(x, weight):
    wide = x.float()
    return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6) * weight.float()).to(x.dtype)


def inputs(rows, cols, dtype, device):
    return torch.randn(rows, cols, dtype=dtype, device=device), torch.randn(cols, dtype=dtype, device=device)


def fused(x, weight):
    return torch.nn.functional.rms_norm(x, weight.shape, weight, 1e-6)


def liger(x, weight):
    from liger_kernel.transformers.functional import liger_rms_norm

    return liger_rms_norm(x, weight, 1e-6, casting_mode="gemma")  # That mode computes in float32.


def quack(x, weight):
    from quack import rmsnorm

    return rmsnorm(x, weight, eps=1e-6)


problem = Problem(
    reference=reference,
    inputs=inputs,
    shapes=[{"rows": 8192, "cols": 4096}, {"rows": 4096, "cols": 8192}],
    dtype=torch.bfloat16,
    baselines={"fused": fused, "liger": liger, "quack": quack},
)
