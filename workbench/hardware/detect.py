"""Decides which GPU is the target, and whether it is present, so that times are measured and not estimated."""

from typing import Any

from workbench.errors import DeviceError
from workbench.hardware import gpus, nvml
from workbench.hardware.gpus import Gpu
from workbench.records import Evaluation, Evidence, Record

HIDDEN = (
    "This machine has an NVIDIA GPU that this process cannot reach, so every time is an estimate. A coding agent's "
    "sandbox or a container usually hides /dev/nvidia* or the driver's libraries. Run the workbench outside it, as its "
    "MCP server does, or set CUDA_VISIBLE_DEVICES= (empty) to choose estimates."
)


class Target(Record):
    gpu: Gpu
    evidence: Evidence
    announcement: str
    """The first line of output, which names the GPU and says whether times are measured or estimated."""
    uuid: str | None = None
    """The UUID of the GPU that measures, or None if times are estimated."""
    warnings: list[str] = []

    def state(self) -> dict[str, str | int]:
        """Returns the driver version, the clocks and the power limit, for a run's record."""
        return nvml.Card(self.uuid).state() if self.uuid else {}

    def error(self, reason: str) -> Evaluation:
        """Returns the evaluation of a candidate that could not be judged here."""
        return Evaluation(verdict="error", reason=reason, evidence=self.evidence, gpu=self.gpu.name)


def choose_target(key: str | None, *, remote: bool = False) -> Target:
    """Chooses the GPU that `key` names, or else the one present. `remote` words the announcement for a cluster."""
    here, owner = ("on the cluster", "the cluster") if remote else ("here", "this machine")
    wanted = gpus.named(key) if key else None
    seen = nvml.names()
    if wanted and seen and wanted not in map(gpus.by_device_name, seen):
        return _estimated(wanted, f"The GPU {here} is of another kind")
    present = _present_gpu(seen)
    if present is None and nvml.is_hidden():
        target = _estimated(wanted or gpus.DEFAULT, f"The GPU {here} is out of this process's reach")
        return target.model_copy(update={"warnings": [HIDDEN]})
    if present is None:
        return _estimated(wanted or gpus.DEFAULT, f"No GPU {here}")
    if wanted and wanted.key != present.key:
        return _estimated(wanted, f"The GPU {here} is of another kind")
    announcement = f"Measuring on {owner}'s {present.name}."
    return Target(gpu=present, evidence="measured", announcement=announcement, uuid=device_uuid())


def device_uuid() -> str:
    """Returns device 0's UUID. Only CUDA knows which GPU that is under CUDA_VISIBLE_DEVICES and CUDA_DEVICE_ORDER."""
    import torch

    return f"GPU-{torch.cuda.get_device_properties(0).uuid}"


def _estimated(gpu: Gpu, why: str) -> Target:
    line = f"{why}: compiling for the {gpu.name}. Every time is an estimate from a cost model, not a measurement."
    return Target(gpu=gpu, evidence="estimated", announcement=line)


def _present_gpu(seen: list[str]) -> Gpu | None:
    import torch

    if not seen and not torch.cuda.is_available():
        return None
    try:
        torch.ones(1, device="cuda").add(1).item()
    except (RuntimeError, AssertionError) as error:  # A CPU-only build of PyTorch raises AssertionError.
        raise DeviceError(
            f"This machine has a GPU ({', '.join(seen) or 'unnamed'}), but PyTorch {torch.__version__} cannot use it: "
            f"{str(error).strip().splitlines()[0]}. Install a build that matches the driver, as `make install` "
            "does, or set CUDA_VISIBLE_DEVICES= (empty) to work with estimates."
        ) from None
    return describe(torch.cuda.get_device_properties(0), rocm=bool(torch.version.hip))


def describe(device: Any, *, rocm: bool) -> Gpu:
    """Builds a Gpu from CUDA's device properties, with peak rates from its row in GPUS or from the nearest row."""
    arch, sms = 0 if rocm else 10 * device.major + device.minor, device.multi_processor_count
    row = gpus.by_device_name(device.name)
    relative = row or min(gpus.GPUS.values(), key=lambda gpu: (abs(gpu.arch - arch), abs(gpu.sms - sms)))
    answers = {
        "arch": arch,
        "gfx": device.gcnArchName.partition(":")[0] if rocm else None,
        "sms": sms,
        "memory_bytes": device.total_memory,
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
