"""A linear layer in bfloat16: Llama 3 8B's QKV, up and down projections of 4096 tokens.

The weight is [n, k], as `torch.nn.Linear` keeps it. Rows are multiples of 16 bytes, which the TMA unit needs.
"""

import torch
import torch.nn.functional as F

from workbench import Problem


def reference(x, weight):
    return F.linear(x, weight)


def inputs(m, n, k, dtype, device):
    return torch.randn(m, k, dtype=dtype, device=device), torch.randn(n, k, dtype=dtype, device=device)


def through(library):
    def linear(x, weight):
        before = torch.backends.cuda.preferred_blas_library()
        torch.backends.cuda.preferred_blas_library(library)
        try:
            return reference(x, weight)
        finally:
            torch.backends.cuda.preferred_blas_library(before)

    return linear


problem = Problem(
    reference=reference,
    inputs=inputs,
    shapes=[{"m": 4096, "n": n, "k": k} for n, k in ((6144, 4096), (14336, 4096), (4096, 14336))],
    multiple_of={"n": 8, "k": 8},
    dtype=torch.bfloat16,
    weights=[1, 2, 1],  # A layer has the second shape twice: as its gate, and as its up projection.
    baselines={"cublas": through("cublas"), "cublaslt": through("cublaslt")},
)
