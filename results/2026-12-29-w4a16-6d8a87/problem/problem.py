"""A product of float16 activations and 4-bit weights, with one scale for each group of 128, as in decoding."""

import torch

from workbench import Problem

GROUP = 128


def reference(x, packed, scales):
    """`packed` is [k / 2, n] bytes: row 2i of the weight is in the low four bits, and row 2i + 1 in the high four."""
    levels = torch.stack([packed & 15, packed >> 4], dim=1).flatten(0, 1)
    weight = (levels.to(x.dtype) - 8) * scales.repeat_interleave(GROUP, dim=0)
    return x @ weight


def inputs(m, n, k, dtype, device):
    x = torch.randn(m, k, dtype=dtype, device=device)
    packed = torch.randint(0, 256, (k // 2, n), dtype=torch.uint8, device=device)
    scales = (torch.rand(k // GROUP, n, device=device) * 0.02 + 0.005).to(dtype)
    return x, packed, scales


problem = Problem(
    reference=reference,
    inputs=inputs,
    shapes=[{"m": 16, "n": 8192, "k": 4096}],
    dtype=torch.float16,
    multiple_of={"k": GROUP, "n": 16},
)
