"""Counts a step's launches and bytes from the operators that PyTorch runs, and estimates their time on the GPU."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import _disable_current_modes

from workbench.costmodel import cost_model, operator_work, whole_call
from workbench.costmodel.cost_model import Workload
from workbench.hardware.gpus import Gpu
from workbench.optimizing.regions import Region
from workbench.optimizing.steps import tensors_in
from workbench.problems.modes import Mode
from workbench.records import EstimatedTime, ShapeResult

FORWARD_SHARE = 1 / 3
"""The part of a kernel's cost in its forward pass. It matters only where a checkpoint runs that pass twice."""
_TWO_LAUNCHES = ("native_layer_norm_backward", "_fused_rms_norm_backward")  # The second is for the weights.
_NO_LAUNCH = ("empty", "new_empty", "empty_like", "empty_strided", "new_empty_strided", "_unsafe_view", "lift_fresh")


@dataclass(frozen=True)
class Cost:
    launches: float
    bytes: float
    time: EstimatedTime

    def __add__(self, other: "Cost") -> "Cost":
        low, high = np.add(self.time.range_us, other.time.range_us)
        time = EstimatedTime(time_us=self.time.time_us + other.time.time_us, range_us=(low, high))
        return Cost(self.launches + other.launches, self.bytes + other.bytes, time)

    def __mul__(self, factor: float) -> "Cost":
        return Cost(self.launches * factor, self.bytes * factor, _scaled(self.time, self.time.time_us * factor))


def _scaled(time: EstimatedTime, time_us: float) -> EstimatedTime:
    low, high = (each * time_us / (time.time_us or 1) for each in time.range_us)
    return EstimatedTime(time_us=time_us, range_us=(low, high))


def _in_a_step(time: EstimatedTime) -> EstimatedTime:
    """Returns a call's time without what the stopwatch adds to it."""
    return _scaled(time, max(time.time_us - whole_call.STOPWATCH_US, 0))


NOTHING = Cost(0, 0, EstimatedTime(time_us=0, range_us=(0, 0)))


class Tally(Mode):
    """Notes each operator that would launch a kernel, and each pass of a region's kernel."""

    def __init__(self, gpu: Gpu) -> None:
        super().__init__()
        self.gpu, self.work = gpu, list[Workload | None]()
        """None stands for a region's kernel."""
        self.kernels, self.compiled = NOTHING, NOTHING

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        """On a CPU, dropout is several operators and keeps attention from its fused kernel. Here it does neither."""
        attention: Callable[..., torch.Tensor] = F.scaled_dot_product_attention
        dropout = F.dropout

        def fused_attention(*args: Any, **kwargs: Any) -> torch.Tensor:
            return (
                attention(*args[:4], 0.0, *args[5:], **kwargs)
                if args[4:]
                else attention(*args, **kwargs | {"dropout_p": 0.0})
            )

        def fused_dropout(input: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
            return torch.native_dropout(input, p, True)[0] if training and p else dropout(input, p, training, inplace)

        with mock.patch.multiple(F, scaled_dot_product_attention=fused_attention, dropout=fused_dropout), self:
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not (func.is_view or func.overloadpacket.__name__ in _NO_LAUNCH) and any(
            map(torch.numel, tensors_in(result))
        ):
            read = [] if func.overloadpacket.__name__.endswith("_like") else tensors_in((args, kwargs))
            self.work.append(
                operator_work.of(func, args, kwargs or {}, read, result, tf32=operator_work.has_tf32_on(func))
            )
            if func.overloadpacket.__name__ in _TWO_LAUNCHES:
                self.work.append(Workload(0, 0, 0, sum(each.nbytes for each in read[:2])))
        return result

    def _cost(self, work: list[Workload]) -> Cost:
        moved = sum(each.dram_bytes for each in work)
        return Cost(len(work), moved, _in_a_step(whole_call.estimate(self.gpu, work)))

    @property
    def total(self) -> Cost:
        return self._cost(list(filter(None, self.work))) + self.kernels

    @property
    def if_compiled(self) -> EstimatedTime:
        """Each region runs TorchInductor's kernels, and each other run of operators between two calls is one launch."""
        merged: list[Workload | None] = [None]
        for each in self.work:
            if each and not each.library and (last := merged[-1]) and not last.library:
                moved, written = last.dram_bytes + each.dram_bytes, last.written_bytes + each.written_bytes
                merged[-1] = replace(last, dram_bytes=moved, written_bytes=written)
            else:
                merged.append(each)
        return (self._cost(list(filter(None, merged))) + self.compiled).time


def eager_pass(region: Region, tensors: list[torch.Tensor]) -> Callable[[], None]:
    """Returns a function that runs a region in eager PyTorch, with its backward pass if it has one."""
    upstream = [torch.ones_like(each) for each in region.results_for(tensors)]

    def run() -> None:
        with torch.enable_grad():
            pairs = [each for each in zip(region.results_for(tensors), upstream, strict=True) if each[0].requires_grad]
            if pairs:
                ends, gradients = zip(*pairs, strict=True)
                torch.autograd.grad(
                    ends, [each for each in tensors if each.requires_grad], gradients, allow_unused=True
                )

    return run


def of_a_region(region: Region, gpu: Gpu) -> tuple[float, float]:
    """Returns the estimated microseconds that a region takes of a step, and those that one launch a pass would take."""
    eager_us = least_us = 0.0
    for shape, calls in region.shapes:
        run = eager_pass(region, tensors := region.examples(shape, "meta"))
        with Tally(gpu) as tally:
            run()
        moved = sum(each.nbytes for each in (*tensors, *region.results_for(tensors)))
        least = [Workload(0, 0, 0, moved)] * (1 + region.backward) + [
            each for each in tally.work if each and each.library
        ]
        eager_us += calls * tally.total.time.time_us
        least_us += calls * sum(cost_model.estimate(gpu, each).time_us for each in least)
    return eager_us, least_us


def of_a_kernel(result: ShapeResult) -> Cost:
    time = EstimatedTime(time_us=result.estimate_us, range_us=result.range_us or (result.estimate_us,) * 2)
    return Cost(result.launches or 1, result.moved_bytes or 0, _in_a_step(time))


def stand_in(region: Region, results: list[ShapeResult], compiled: float, tally: Tally) -> Callable[..., Any]:
    """Returns a `run` that computes a region with PyTorch, unseen, and tallies what its kernel would cost.

    `compiled` is the estimated time of TorchInductor's kernels, as a multiple of this one's.
    """

    def charge(tensors: Any, *, is_forward: bool) -> None:
        cost = of_a_kernel(min(results, key=lambda each: abs(np.log(np.prod(each.sizes[0]) / tensors[0].numel()))))
        if region.backward:
            launches = 1 if is_forward else cost.launches - 1
            cost = replace(cost * (FORWARD_SHARE if is_forward else 1 - FORWARD_SHARE), launches=launches)
        tally.work.append(None)
        tally.kernels, tally.compiled = tally.kernels + cost, tally.compiled + cost * compiled

    class Unseen(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *tensors: torch.Tensor) -> tuple:
            charge(tensors, is_forward=True)
            ctx.save_for_backward(*tensors)
            with _disable_current_modes():
                return tuple(each.contiguous() for each in region.results_for(list(tensors)))

        @staticmethod
        def backward(ctx: Any, *upstream: torch.Tensor) -> tuple:
            charge(saved := ctx.saved_tensors, is_forward=False)
            with _disable_current_modes():
                pairs = zip(saved, ctx.needs_input_grad, strict=True)
                return tuple(torch.zeros_like(each) if is_needed else None for each, is_needed in pairs)

    return lambda *values, **config: Unseen.apply(*values[: len(region.arguments)])
