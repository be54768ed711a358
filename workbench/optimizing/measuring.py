"""Times whole steps on the GPU, in turn, by the host's clock, so that the cost of launching counts."""

import contextlib
import statistics
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from workbench.optimizing.steps import ModelStep
from workbench.records import Record

WARM_UPS, BLOCKS, STEPS_IN_A_BLOCK = 3, 7, 3
Variant = Callable[[], AbstractContextManager[Callable[[], Any]]]
"""Sets the model up, and gives the function that runs one step."""


class Measured(Record):
    time_us: float
    """The median of the blocks."""
    range_us: tuple[float, float]
    """The fastest and the slowest block."""
    peak_bytes: int


def in_turn(variants: dict[str, Variant]) -> dict[str, Measured]:
    blocks: dict[str, list[float]] = {name: [] for name in variants}
    peaks = {}
    for block in range(BLOCKS):
        for name, variant in variants.items():
            with variant() as run:
                for _ in range(1 if block else WARM_UPS):
                    run()
                torch.cuda.synchronize()
                torch.cuda.reset_peak_memory_stats()
                began = time.perf_counter()
                for _ in range(STEPS_IN_A_BLOCK):
                    run()
                torch.cuda.synchronize()
                blocks[name].append((time.perf_counter() - began) * 1e6 / STEPS_IN_A_BLOCK)
                peaks[name] = torch.cuda.max_memory_allocated()
    return {
        name: Measured(time_us=statistics.median(each), range_us=(min(each), max(each)), peak_bytes=peaks[name])
        for name, each in blocks.items()
    }


def alone(run: Callable[[], Any]) -> float:
    return in_turn({"": lambda: contextlib.nullcontext(run)})[""].time_us


def variant(step: ModelStep, apply: Callable[[], Any] | None = None, forward: Any = None) -> Variant:
    """Returns the step as a variant: with the patches that `apply` makes, or through another `forward`."""

    def run() -> None:
        step.model.zero_grad(set_to_none=True)
        step.run(forward)

    @contextlib.contextmanager
    def set_up() -> Any:
        with step.leaving_no_trace(), apply() if apply else contextlib.nullcontext():
            yield run

    return set_up


def helping(step: ModelStep, apply: Callable[[list[str]], Any], names: list[str]) -> list[str]:
    """Returns the regions without which the step is slower. They are tried from the last, the lightest."""
    kept = list(names)
    for name in reversed(names):
        fewer = [each for each in kept if each != name]
        choices = {"with": kept, "without": fewer}
        times = in_turn({key: variant(step, lambda own=own: apply(own)) for key, own in choices.items()})  # type: ignore[misc]
        kept = kept if times["with"].time_us < times["without"].time_us else fewer
    return kept
