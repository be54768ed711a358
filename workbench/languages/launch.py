"""What the workers need from a kernel launch, whatever its language."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

import torch

from workbench.costmodel.cost_model import Workload
from workbench.hardware.gpus import Gpu
from workbench.languages.schedule import Schedule
from workbench.records import KernelInfo

Pause = Callable[[], contextlib.AbstractContextManager]
"""Inside it, a language may start compilers and use PyTorch freely: the candidate is not being watched."""


@dataclass
class Buffer:
    """The memory behind a tensor, on the CPU. A kernel may touch no byte outside it through that tensor's pointer."""

    name: str
    address: int
    size_bytes: int
    has_data: bool
    """False at the timed shapes for all but integer inputs: the addresses are mapped, and must not be filled."""


Buffers = dict[int, Buffer]
"""All that the candidate holds, by the address of the tensor's storage."""


@dataclass
class Simulated:
    """What was seen while a launch ran on the CPU. Lines are those of the candidate's file."""

    read: set[int]
    """The addresses of the buffers that were read."""
    lines: set[int] = field(default_factory=set)
    undefined_lines: set[int] = field(default_factory=set)
    """Masked loads that gave undefined lanes."""
    coarse: list[str] = field(default_factory=list)
    """Places that compute in less than float32, in words."""


@dataclass
class Inspection:
    """What a compiled launch at a timed shape tells without being run in full."""

    kernel: KernelInfo
    listing: str
    """Its machine code, as text."""
    workload: Workload
    lines: set[int] = field(default_factory=set)
    """Those that would run. Each must also have run in some numerical case."""
    most_bytes_written: float = float("inf")
    guessed: bool = False
    """Whether the workload rests on a guess, such as a loop whose length depends on data."""


class Launch(Protocol):
    """Its methods raise the exceptions of `workbench.languages.faults`."""

    @property
    def name(self) -> str: ...

    @property
    def grid(self) -> tuple[int, int, int]: ...

    @property
    def stream(self) -> int: ...

    @property
    def tensors(self) -> list[tuple[str, torch.Tensor]]:
        """With the names of their parameters."""

    @property
    def plain_arguments(self) -> list[object]:
        """All else that it is given, in a form whose repr tells two launches apart."""

    def start(self) -> None:
        """Queues it on the GPU."""

    def simulate(self, buffers: Buffers, schedule: Schedule) -> Simulated:
        """Computes its results on the CPU, in place."""

    def inspect(self, buffers: Buffers, gpu: Gpu, *, check_bounds: bool) -> Inspection:
        """`check_bounds` asks for a slower and more thorough look at the addresses that it touches."""
