"""Decides which GPU is the target, and whether it is here to be measured."""

import os
from typing import Any

import pynvml

from workbench.errors import UserError
from workbench.hardware import gpus
from workbench.hardware.gpus import Gpu
from workbench.records import Evidence, Record


class Target(Record):
    gpu: Gpu
    evidence: Evidence
    announcement: str
    """The first line of output."""


def choose_target(key: str | None) -> Target:
    wanted = gpus.named(key) if key else None
    seen = nvml_names()
    if wanted and seen and wanted not in map(gpus.by_device_name, seen):
        return _estimated(wanted, "The GPU here is of another kind")
    present = _present_gpu(seen)
    if present is None:
        return _estimated(wanted or gpus.DEFAULT, "No GPU here")
    if wanted and wanted.key != present.key:
        return _estimated(wanted, "The GPU here is of another kind")
    return Target(gpu=present, evidence="measured", announcement=f"Measuring on this machine's {present.name}.")


def _estimated(gpu: Gpu, why: str) -> Target:
    line = f"{why}: compiling for the {gpu.name}. Every time is an estimate from a cost model, not a measurement."
    return Target(gpu=gpu, evidence="estimated", announcement=line)


def nvml_names() -> list[str]:
    """The GPUs that the driver knows, unless the user has hidden them all."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return []
    try:
        pynvml.nvmlInit()
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        return [pynvml.nvmlDeviceGetName(handle) for handle in handles]
    except pynvml.NVMLError:
        return []


def device_state() -> dict[str, str | int]:
    """The driver and the clocks of the GPU in use, for a run's record. They are read, never set."""
    import torch

    try:
        pynvml.nvmlInit()
        handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(0).uuid}")
        return {
            "driver": pynvml.nvmlSystemGetDriverVersion(),
            "sm_clock_mhz": pynvml.nvmlDeviceGetClockInfo(handle, pynvml.NVML_CLOCK_SM),
            "max_sm_clock_mhz": pynvml.nvmlDeviceGetMaxClockInfo(handle, pynvml.NVML_CLOCK_SM),
            "memory_clock_mhz": pynvml.nvmlDeviceGetClockInfo(handle, pynvml.NVML_CLOCK_MEM),
            "power_limit_w": pynvml.nvmlDeviceGetEnforcedPowerLimit(handle) // 1000,
        }
    except pynvml.NVMLError as error:
        return {"unread": str(error)}


def _present_gpu(seen: list[str]) -> Gpu | None:
    import torch

    if not seen and not torch.cuda.is_available():
        return None
    try:
        torch.ones(1, device="cuda").add(1).item()
    except (RuntimeError, AssertionError) as error:  # A CPU-only build of PyTorch raises AssertionError.
        raise UserError(
            f"This machine has a GPU ({', '.join(seen) or 'unnamed'}), but PyTorch {torch.__version__} cannot use it: "
            f"{str(error).strip().splitlines()[0]}. Run `make install` for a build that matches the driver, "
            "or set CUDA_VISIBLE_DEVICES= (empty) to work with estimates."
        ) from None
    return describe(torch.cuda.get_device_properties(0), rocm=bool(torch.version.hip))


def describe(device: Any, *, rocm: bool) -> Gpu:
    """The device's own answers, with the rates of its row in the table or else of its nearest relative."""
    arch, sms = 0 if rocm else 10 * device.major + device.minor, device.multi_processor_count
    row = gpus.by_device_name(device.name)
    relative = row or min(gpus.GPUS.values(), key=lambda gpu: (abs(gpu.arch - arch), abs(gpu.sms - sms)))
    answers = {
        "arch": arch,
        "gfx": device.gcnArchName.partition(":")[0] if rocm else None,
        "sms": sms,
        "warp_size": device.warp_size,
        "warps_per_sm": device.max_threads_per_multi_processor // device.warp_size,
        **{
            rate: getattr(relative, rate) * sms / relative.sms for rate in ("half_tflops", "tf32_tflops", "fp32_tflops")
        },
    }
    if not rocm:  # ROCm reports the L2 of one die, and not the cache that all of them share.
        answers |= {
            "l2_bytes": device.L2_cache_size,
            "shared_bytes_per_sm": device.shared_memory_per_multiprocessor,
            "shared_bytes_per_block": device.shared_memory_per_block_optin,
        }
    if row is None:
        bandwidth_gbps = 2 * device.memory_clock_rate * 1e3 * device.memory_bus_width / 8 / 1e9
        answers |= {"key": "device", "name": device.name, "bandwidth_gbps": bandwidth_gbps or relative.bandwidth_gbps}
    return relative.model_copy(update=answers)
