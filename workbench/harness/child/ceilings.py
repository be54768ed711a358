"""Measures this GPU's peak copy bandwidth and matmul throughput, with the stopwatch that times the kernels."""

from statistics import median

import torch

from workbench.hardware.gpus import Gpu
from workbench.harness.child.stopwatch import Stopwatch, TimedCall

SAMPLES = 20


def copy_gbps(gpu: Gpu, moved_bytes: float, *, cold: bool) -> float:
    """Times a copy that reads and writes `moved_bytes` in all, since a short kernel cannot match a long copy's rate."""
    source = torch.randn(max(round(moved_bytes / 8), 1), device="cuda")
    target = torch.empty_like(source)
    stopwatch = Stopwatch(gpu, cold=cold)
    stopwatch.stage([[source]], [source])
    return 2 * source.nbytes / _time_us(stopwatch, lambda arguments: [target.copy_(arguments[0])]) / 1e3


def product_tflops(gpu: Gpu, matrix_bits: int | None) -> float:
    """Times a large square matmul. The values are random because zeros draw less power and run faster."""
    side = 1 << (64 * gpu.sms).bit_length() - 1
    a = torch.randn(side, side, device="cuda", dtype=torch.float16 if matrix_bits == 16 else torch.float32)
    stopwatch = Stopwatch(gpu, cold=False)
    stopwatch.stage([[]], [])
    return 2 * side**3 / _time_us(stopwatch, lambda _: [a @ a]) / 1e6


def _time_us(stopwatch: Stopwatch, call: TimedCall) -> float:
    """Returns the median time of a call. The first half of the samples is discarded as warm-up."""
    return median(stopwatch.time("ceiling", call, [0] * 2 * SAMPLES, None, [])[0].samples_us[SAMPLES:])
