"""The kernel languages. A candidate may use any of them, and mix them."""

from collections.abc import Callable
from typing import Literal

from workbench.hardware.gpus import Gpu
from workbench.languages.cuda import launch as cuda
from workbench.languages.launch import Launch, Pause
from workbench.languages.triton import hooks as triton_hooks
from workbench.languages.triton.launch import TritonLaunch

Purpose = Literal["simulate", "inspect", "start"]
"""The method of its launches that a worker will call."""


def warm_up() -> None:
    """Imports and other work that can be done once, before a fork. Nothing here may touch a GPU or start a thread."""
    triton_hooks.warm_up()


def intercept(on_launch: Callable[[Launch], None], pause: Pause, gpu: Gpu, purpose: Purpose) -> None:
    """From now on, every launch in this process is compiled for `gpu` and goes to `on_launch` instead of a driver."""
    cuda.intercept(on_launch, pause, gpu)
    if purpose == "start":
        triton_hooks.use_present()
    else:
        triton_hooks.use_absent(gpu)
    triton_hooks.intercept(
        lambda request: on_launch(TritonLaunch(request)), pause, front_end_only=purpose == "simulate"
    )
