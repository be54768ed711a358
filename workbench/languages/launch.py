"""The Launch protocol: what a child process needs from a kernel launch, whatever its language."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

import torch

from workbench.costmodel.cost_model import Workload
from workbench.costmodel.listing import Row
from workbench.hardware.gpus import Gpu
from workbench.languages.schedule import Schedule
from workbench.records import Ir, KernelInfo

Pause = Callable[[], contextlib.AbstractContextManager]
"""A context manager that suspends the checks on the candidate, so that a language may run compilers and PyTorch."""


@dataclass
class Buffer:
    """The memory behind a tensor, on the CPU. A kernel may touch no byte outside it through that tensor's pointer."""

    name: str
    address: int
    size_bytes: int
    has_data: bool
    """Whether the memory holds values. At timed shapes only integer inputs do; the others must not be filled."""


Buffers = dict[int, Buffer]
"""All the buffers that the candidate holds, by the address of the tensor's storage."""


@dataclass
class Simulated:
    """What the simulation of a launch on the CPU recorded. Line numbers are those of the candidate's file."""

    read: set[int]
    """The addresses of the buffers that were read."""
    lines: set[int] = field(default_factory=set)
    undefined_lines: set[int] = field(default_factory=set)
    """The lines that produced undefined values, such as masked loads without `other`."""
    coarse: list[str] = field(default_factory=list)
    """Descriptions of the places that compute in less precision than float32."""
    file: str = ""
    """The file that the lines are in, or nothing for the candidate's own."""
    warnings: list[str] = field(default_factory=list)


@dataclass
class Inspection:
    """What is known about a compiled launch at a timed shape without running it in full."""

    kernel: KernelInfo
    rows: Callable[[Ir], list[Row]]
    """Returns the kernel's code at a stage of compilation, which is empty if it has no such stage."""
    file: str
    """The path of the Python file that the lines are in."""
    workload: Workload = field(default_factory=lambda: Workload(0, 0, 0, 0))
    lines: set[int] = field(default_factory=set)
    """The source lines that would run at this shape. Each must also have run in some numerical test case.

    A negated line stands for a second trip of the loop there.
    """
    most_bytes_written: float = float("inf")
    guessed: bool = False
    """Whether the workload rests on a guess, such as a loop whose length depends on data."""


class Launch(Protocol):
    """One intercepted kernel launch. Its methods raise the exceptions of `workbench.languages.faults`."""

    @property
    def name(self) -> str: ...

    @property
    def grid(self) -> tuple[int, int, int]: ...

    @property
    def stream(self) -> int: ...

    @property
    def tensors(self) -> list[tuple[str, torch.Tensor]]:
        """The tensor arguments, each with the name of its parameter."""

    @property
    def plain_arguments(self) -> list[object]:
        """The arguments other than tensors, in a form whose repr tells two launches apart."""

    def start(self) -> None:
        """Queues the kernel on the GPU."""

    def simulate(self, buffers: Buffers, schedule: Schedule) -> Simulated:
        """Runs the kernel on the CPU, and writes its results into the buffers."""

    def describe(self, gpu: Gpu) -> Inspection:
        """Returns the kernel's code and resources, without a workload. This works for any kernel that compiled."""

    def inspect(self, buffers: Buffers, gpu: Gpu, *, check_bounds: bool) -> Inspection:
        """Returns the kernel's resources and workload. `check_bounds` adds a slower, fuller check of its addresses."""
