"""Estimates a call to cuBLAS or cuDNN from its shape, and from the rates that they are recorded to reach on an H100."""

import math
from dataclasses import dataclass
from typing import Literal

from workbench.hardware.gpus import Gpu

TENSOR_RATE = 0.68  # cuBLAS holds 665 of 989 TFLOP/s in a large 16-bit product.
FLOAT32_RATE = 0.79  # It holds 52 of 67 TFLOP/s without tensor cores.
ATTENTION_RATE = 0.52  # cuDNN's causal attention runs at 518 TFLOP/s.
EPILOGUE_DEPTH = 50  # Starting and storing a tile takes as long as this many more terms in its sums.
TILE = 64  # The smallest tile's side, to which a product's columns are padded. Its rows go down to a quarter of that.
HALF_RATE_CHANNELS = 128  # A convolution gathers each pixel once per tile, and gets half the peak at this many outputs.
LEAST_CHANNELS = 16  # Fewer input channels than this are padded.
REORDERING = 1.3  # Tensor cores need the channels last. cuDNN copies most tensors that are not, there and back.
TRANSPOSED = 2.2  # A transposed convolution is this much slower if it has a stride, or three dimensions.
DEPTHWISE = 4  # PyTorch's own depthwise kernel takes this many times as long as moving its tensors.


@dataclass(frozen=True)
class LibraryCall:
    """Matrix products. A convolution is one too: its pixels are the rows, and its output channels the columns."""

    kind: Literal["product", "attention", "convolution"]
    flops: float
    bits: int | None
    """The width of the operands, or None if tensor cores may not take them."""
    rows: int = 4096
    columns: int = 4096
    depth: int = 4096
    channels: int = 0
    """A convolution's input channels in one group."""
    is_scattered: bool = False
    """Whether it is a transposed convolution with a stride, or with three dimensions."""
    reordered: float = 0.0
    """The part of a convolution's bytes whose channels do not lie last."""


def time_us(gpu: Gpu, call: LibraryCall, dram_us: float, clock_share: float) -> float:
    peak_us = call.flops / clock_share / (gpu.matrix_tflops(call.bits) if call.bits else gpu.fp32_tflops) / 1e6
    rate = TENSOR_RATE if call.bits else FLOAT32_RATE
    if call.kind == "attention":
        return max(dram_us, peak_us / ATTENTION_RATE)
    if call.kind == "product":
        padding = (
            _padding(call.rows, TILE // 4) * _padding(call.columns, TILE) if min(call.rows, call.columns) > 1 else 1
        )
        return max(dram_us, peak_us / rate * padding * (1 + EPILOGUE_DEPTH / max(call.depth, EPILOGUE_DEPTH)))
    if call.channels == call.columns == 1:
        return DEPTHWISE * dram_us
    if call.bits:
        rate = min(rate, call.columns / (call.columns + HALF_RATE_CHANNELS)) * min(1, call.channels / LEAST_CHANNELS)
    busy_us = peak_us / rate * (TRANSPOSED if call.is_scattered else 1)
    return math.hypot(busy_us, dram_us) + (REORDERING * call.reordered * dram_us if call.bits else 0)


def _padding(size: int, tile: int) -> float:
    return math.ceil(size / tile) * tile / size
