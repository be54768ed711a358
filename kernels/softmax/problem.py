"""Softmax over the last axis, in bfloat16: attention scores of 4k keys, and the logits of a 32k vocabulary."""

import torch

from workbench import Problem


def reference(x):
    return torch.softmax(x, dim=-1)


def inputs(rows, cols, dtype, device):
    return (torch.randn(rows, cols, dtype=dtype, device=device),)


def quack(x):
    from quack import softmax

    return softmax(x)


problem = Problem(
    reference=reference,
    inputs=inputs,
    shapes=[{"rows": 8192, "cols": 4096}, {"rows": 2048, "cols": 32768}],
    dtype=torch.bfloat16,
    baselines={"quack": quack},
)
