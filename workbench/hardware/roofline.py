"""Places a timing on the roofline: the least time that the data sheet allows for a given amount of work."""

from workbench.hardware.gpus import Gpu
from workbench.records import Roofline, Work


def place(gpu: Gpu, work: Work, time_us: float) -> Roofline:
    tflops = gpu.matrix_tflops(work.matrix_bits) if work.matrix_bits else gpu.fp32_tflops
    compute_us, memory_us = work.flops / tflops / 1e6, work.bytes / gpu.bandwidth_gbps / 1e3
    floor_us = max(compute_us, memory_us)
    return Roofline(
        bound="compute" if compute_us > memory_us else "memory",
        floor_us=floor_us,
        share=floor_us / time_us,
        tflops=work.flops / time_us / 1e6,
        bandwidth_gbps=work.bytes / time_us / 1e3,
        flops_per_byte=work.flops / max(work.bytes, 1),
        data_sheet=tflops if compute_us > memory_us else gpu.bandwidth_gbps,
    )
