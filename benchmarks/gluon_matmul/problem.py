"""The float16 product of Triton's Gluon tutorials."""

import torch

from workbench import Problem


def reference(a, b):
    return a @ b


def inputs(m, n, k, dtype, device):
    return torch.randn(m, k, dtype=dtype, device=device), torch.randn(k, n, dtype=dtype, device=device)


problem = Problem(
    reference=reference,
    inputs=inputs,
    shapes=[{"m": 8192, "n": 8192, "k": 16384}],
    multiple_of={"n": 8, "k": 8},
    dtype=torch.float16,
)
