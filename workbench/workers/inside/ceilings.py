"""The fastest that this GPU copies memory and multiplies matrices, as plain PyTorch calls to be timed."""

from collections.abc import Callable

import torch

from workbench.hardware.gpus import Gpu


def copy(gpu: Gpu) -> tuple[Callable[[], object], float]:
    """The call, and the bytes that it moves. The buffers are far larger than L2."""
    source = torch.randn(4 * gpu.l2_bytes, device="cuda")
    target = torch.empty_like(source)
    return lambda: target.copy_(source), 2.0 * source.nbytes


def product(gpu: Gpu, matrix_bits: int | None) -> tuple[Callable[[], object], float]:
    """The call, and its FLOPs. The values are random because zeros draw less power and run faster."""
    side = 1 << (64 * gpu.sms).bit_length() - 1
    a = torch.randn(side, side, device="cuda", dtype=torch.float16 if matrix_bits == 16 else torch.float32)
    return lambda: a @ a, 2.0 * side**3
