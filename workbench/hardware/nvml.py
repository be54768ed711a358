"""Queries NVIDIA's driver through NVML, and never changes a setting. A card is identified by its UUID, because its
CUDA index, which CUDA_VISIBLE_DEVICES changes, is not its NVML index."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import pynvml

_REASONS = {
    pynvml.nvmlClocksEventReasonSwPowerCap: "power cap",
    pynvml.nvmlClocksEventReasonHwSlowdown: "hardware slowdown",
    pynvml.nvmlClocksEventReasonSwThermalSlowdown: "heat",
    pynvml.nvmlClocksEventReasonHwThermalSlowdown: "heat",
    pynvml.nvmlClocksEventReasonHwPowerBrakeSlowdown: "power brake",
}


class Reading(NamedTuple):
    """One sample of a card's clocks, power and temperature. A value that the card does not report is None."""

    sm_clock_mhz: int | None
    memory_clock_mhz: int | None
    power_w: float | None
    temperature_c: int | None
    throttled_by: set[str]


DRIVERS_GPUS = Path("/proc/driver/nvidia/gpus")
"""The driver lists its GPUs here. A sandbox that replaces /dev still shows them."""


def names() -> list[str]:
    """Returns the names of the GPUs that the driver knows, or [] if CUDA_VISIBLE_DEVICES hides them all."""
    if _is_switched_off():
        return []
    try:
        pynvml.nvmlInit()
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        return [pynvml.nvmlDeviceGetName(handle) for handle in handles]
    except pynvml.NVMLError:
        return []


def is_hidden() -> bool:
    """Whether the kernel's driver has a GPU, for a process that can see none and has not asked for that."""
    return not _is_switched_off() and any(DRIVERS_GPUS.glob("*"))


def _is_switched_off() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")


class Card:
    def __init__(self, uuid: str) -> None:
        """Opens the card. If NVML is absent (AMD) or does not know the UUID (MIG), every query returns None."""
        self._handle, self.unread = None, ""
        try:
            pynvml.nvmlInit()
            self._handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
            self._driver = pynvml.nvmlSystemGetDriverVersion()
        except pynvml.NVMLError as error:
            self.unread = str(error)

    def _ask(self, question: str, *arguments: int) -> Any:
        """Calls nvmlDeviceGet<question>, or returns None. Driver and binding versions differ in their functions."""
        try:
            return None if self.unread else getattr(pynvml, f"nvmlDeviceGet{question}")(self._handle, *arguments)
        except (pynvml.NVMLError, AttributeError):
            return None

    def state(self) -> dict[str, str | int]:
        """Returns the driver version, the clocks and the power limit, for a run's record."""
        if self.unread:
            return {"unread": self.unread}
        now, limit_mw = self.reading(), self._ask("EnforcedPowerLimit")
        state = {
            "driver": self._driver,
            "sm_clock_mhz": now.sm_clock_mhz,
            "max_sm_clock_mhz": self._ask("MaxClockInfo", pynvml.NVML_CLOCK_SM),
            "memory_clock_mhz": now.memory_clock_mhz,
            "power_limit_w": limit_mw and limit_mw // 1000,
        }
        return {name: value for name, value in state.items() if value is not None}

    def reading(self) -> Reading:
        bits = self._ask("CurrentClocksEventReasons") or self._ask("CurrentClocksThrottleReasons") or 0
        power_mw = self._ask("PowerUsage")
        return Reading(
            sm_clock_mhz=self._ask("ClockInfo", pynvml.NVML_CLOCK_SM),
            memory_clock_mhz=self._ask("ClockInfo", pynvml.NVML_CLOCK_MEM),
            power_w=power_mw and power_mw / 1000,
            temperature_c=self._ask("Temperature", pynvml.NVML_TEMPERATURE_GPU),
            throttled_by={reason for bit, reason in _REASONS.items() if bits & bit},
        )

    def pids(self) -> set[int]:
        """Returns the PIDs with a compute context on this card. A container sees none, or the host's PIDs."""
        return {each.pid for each in self._ask("ComputeRunningProcesses") or []}

    def busy_percent(self) -> int | None:
        """Returns the GPU utilization over the driver's last sample period, which lasts from 1/6 s to 1 s."""
        rates = self._ask("UtilizationRates")
        return None if rates is None else rates.gpu
