"""Liger's Kullback-Leibler divergence, forward."""

import torch
import triton
import triton.language as tl

from workbench import Problem


@triton.jit
def _kernel(logs, targets, losses, width, BLOCK: tl.constexpr):
    row, total = tl.program_id(0).to(tl.int64), 0.0
    for first in range(0, width, BLOCK):
        at = first + tl.arange(0, BLOCK)
        guess, target = (
            tl.load(logs + row * width + at, at < width, 0),
            tl.load(targets + row * width + at, at < width, 0),
        )
        total += tl.sum(target * (tl.log(tl.maximum(target, 1e-10)) - guess))
    tl.store(losses + row, total)


def run(logs, targets, *, num_warps=4):
    (rows, width), losses = logs.shape, logs.new_zeros(len(logs))
    _kernel[(rows,)](logs, targets, losses, width, min(triton.next_power_of_2(width), 16384), num_warps=num_warps)
    return losses.sum() / rows


def reference(logs, targets):
    return (targets * (targets.clamp(min=1e-10).log() - logs)).sum() / len(logs)


def inputs(rows, width, dtype, device):
    return tuple(torch.rand(rows, width, dtype=dtype, device=device) + 0.01 for _ in range(2))


problem = Problem(
    reference=reference, inputs=inputs, shapes=[{"rows": 4096, "width": 4096}], dtype=torch.float32, allow=["torch"]
)
