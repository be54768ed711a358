"""Starts workers, either on this machine's GPUs and cores or wherever Ray places them."""

import os
from typing import Protocol

from workbench.cluster.connection import Connection
from workbench.errors import UserError
from workbench.evaluation.jobs import WorkerInfo
from workbench.hardware import nvml


class Launcher(Protocol):
    def open(self, slot: int, like: WorkerInfo | None) -> Connection:
        """Starts a worker for one of the pool's slots. Raises UserError if no GPU is left for it."""

    def set_aside(self, slot: int) -> None:
        """Stops new workers from being placed on the GPU of this slot's worker."""

    def close(self) -> None: ...


class LocalLauncher:
    def __init__(self, gpu: str | None, slots: int) -> None:
        self._gpu, self._slots = gpu, slots
        self._devices = _devices_like_the_first()
        self._has_gpus = bool(self._devices)
        self._given: dict[int, str] = {}

    def open(self, slot: int, like: WorkerInfo | None) -> Connection:
        """Starts a worker on cores of its own, so that one job's compiling cannot make another job time out."""
        cores = sorted(os.sched_getaffinity(0))
        arguments = {"gpu": self._gpu, "cores": cores[slot % len(cores) :: self._slots]}
        if not self._has_gpus:
            return Connection.to_a_worker(arguments)
        if not self._devices:
            raise UserError("No other GPU is left.")
        self._given.pop(slot, None)
        self._given[slot] = min(self._devices, key=list(self._given.values()).count)
        return Connection.to_a_worker(arguments, **{_visibility(): self._given[slot]})

    def set_aside(self, slot: int) -> None:
        self._devices = [each for each in self._devices if each != self._given.get(slot)]

    def close(self) -> None:
        pass


def _visibility() -> str:
    return "HIP_VISIBLE_DEVICES" if "HIP_VISIBLE_DEVICES" in os.environ else "CUDA_VISIBLE_DEVICES"


def _devices_like_the_first() -> list[str]:
    """Returns the *_VISIBLE_DEVICES values of GPUs of the same model as the first, so that their times compare."""
    if not (nvml.names() or os.path.exists("/dev/kfd")):  # noqa: PTH110  /dev/kfd is AMD's driver.
        return []
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    visible = os.environ.get(_visibility())
    values = [each.strip() for each in visible.split(",")] if visible else [str(index) for index in range(count)]
    names = [torch.cuda.get_device_properties(index).name for index in range(count)]
    return [value for value, name in zip(values, names, strict=False) if name == names[0]]
