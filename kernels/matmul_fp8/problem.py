"""A linear layer in FP8, with a scale per token and per output channel: Llama 3 70B's projections, on one of 2 GPUs.

The operands are e4m3, the scales float32 and the result bfloat16. Rows are multiples of 16 bytes.
"""

import torch

from workbench import Problem


def reference(x, weight, x_scale, weight_scale):
    return (x.float() @ weight.float().T * x_scale[:, None] * weight_scale).to(torch.bfloat16)


def inputs(m, n, k, dtype, device):
    x, weight = (torch.randn(rows, k, device=device).to(dtype) for rows in (m, n))
    return x, weight, torch.rand(m, device=device) + 0.5, (torch.rand(n, device=device) + 0.5) * k**-0.5


def scaled_mm(x, weight, x_scale, weight_scale):
    """Without `use_fast_accum`, which leaves the whole sum in 13 bits. Candidates may not do that either."""
    return torch._scaled_mm(x, weight.T, x_scale[:, None], weight_scale[None, :], out_dtype=torch.bfloat16)


problem = Problem(
    reference=reference,
    inputs=inputs,
    shapes=[{"m": 4096, "n": n, "k": k} for n, k in ((5120, 8192), (8192, 14336))],
    multiple_of={"n": 16, "k": 16},
    dtype=torch.float8_e4m3fn,
    baselines={"scaled_mm": scaled_mm},
)
