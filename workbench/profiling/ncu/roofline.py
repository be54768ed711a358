"""Places a launch on the roofline of the units that did its arithmetic."""

import re
from collections import defaultdict

from workbench.hardware.gpus import Gpu, by_device_name
from workbench.profiling.ncu import metrics
from workbench.profiling.ncu.launch import ProfiledLaunch
from workbench.records import Record

# Each pipe's opcode letter and values per instruction. ncu's own roofline assumes that fp16 values come in pairs.
_SCALAR_PIPES = {"fp32": ("f", 1), "fp64": ("d", 1), "fp16": ("h", 2)}
_TENSOR_COUNTER = re.compile(r"(sm__ops_path_tensor_(op_\w+?_)?src_(\w+?)(_dst_[a-z\d]+)?(_sparsity_o[nf]+)?)\.sum")
_TENSOR_INSTRUCTIONS = re.compile(r"inst_executed_pipe_tensor\w*\.(?:sum|avg)(?:$|\.pct)")
_TENSOR_DTYPES = {"fp16_bf16_tf32": "fp16", "fp4_fp6_fp8": "fp8"}
_TENSOR_BITS = {"tensor fp16": 16, "tensor bf16": 16, "tensor tf32": 32, "tensor fp8": 8, "tensor int8": 8}
LEAST_TO_SCALE = 0.01
"""Lowest utilization from which a peak is extrapolated. ncu prints two decimals, so a lower one is too imprecise."""


class RooflinePoint(Record):
    """A launch's place on the roofline. None means unknown. Peaks come from the report, at the launch's clocks."""

    ceiling: str | None
    """The arithmetic pipe whose peak applies, such as "fp32" or "tensor bf16"."""
    tflops: float | None
    bandwidth_gbps: float | None
    flops_per_byte: float | None
    peak_tflops: float | None
    peak_bandwidth_gbps: float | None
    sheet_tflops: float | None
    sheet_bandwidth_gbps: float | None


def place(launch: ProfiledLaunch) -> RooflinePoint:
    ceiling, flops = _arithmetic(launch)
    traffic = _dram_bytes_per_s(launch)
    gpu = by_device_name(launch.gpu)
    return RooflinePoint(
        ceiling=ceiling,
        tflops=_over(flops, 1e12),
        bandwidth_gbps=_over(traffic, 1e9),
        flops_per_byte=_over(flops, traffic),
        peak_tflops=_over(_peak_flops(launch, ceiling, flops), 1e12),
        peak_bandwidth_gbps=_over(_peak_bytes_per_s(launch, traffic), 1e9),
        sheet_tflops=_sheet_tflops(gpu, ceiling) if gpu and ceiling else None,
        sheet_bandwidth_gbps=gpu.bandwidth_gbps if gpu else None,
    )


def _over(above: float | None, below: float | None) -> float | None:
    return above / below if above is not None and below else None


def _per_second(launch: ProfiledLaunch, count: float | None) -> float | None:
    return _over(count, _over(launch.time_ns, 1e9))


def _rate(launch: ProfiledLaunch, counter: str) -> float | None:
    """Returns a counter's rate per second, from whichever form of the counter was collected."""
    per_cycle, clock = launch.get(f"{counter}.sum.per_cycle_elapsed"), launch.get(metrics.SM_CLOCK)
    forms = (
        _per_second(launch, launch.get(f"{counter}.sum")),
        launch.get(f"{counter}.sum.per_second"),
        per_cycle * clock if per_cycle is not None and clock else None,
    )
    return next((rate for rate in forms if rate is not None), None)


def scalar_flops(launch: ProfiledLaunch, pipe: str) -> tuple[float, float] | None:
    """Returns the FLOP/s of a pipe outside the tensor cores: the total, and the part from fused multiply-adds."""
    letter, width = _SCALAR_PIPES[pipe]
    for unit in ("smsp", "sm"):
        add, mul, fma = (
            _rate(launch, f"{unit}__sass_thread_inst_executed_op_{letter}{op}_pred_on") for op in ("add", "mul", "fma")
        )
        if add is not None and mul is not None and fma is not None:
            return width * (add + mul + 2 * fma), width * 2 * fma
    return None


def _tensor_flops(launch: ProfiledLaunch) -> dict[str, float]:
    """Returns tensor FLOP/s by dtype. A report may hold a total beside its breakdowns, so each is summed separately."""
    levels: dict[tuple, float] = defaultdict(float)
    for counter, op, dtype, result, sparsity in {m.groups() for m in map(_TENSOR_COUNTER.match, launch.values) if m}:
        levels[_TENSOR_DTYPES.get(dtype, dtype), bool(op), bool(result), bool(sparsity)] += _rate(launch, counter) or 0
    return {f"tensor {level[0]}": flops for level, flops in sorted(levels.items(), key=lambda item: item[1]) if flops}


def _arithmetic(launch: ProfiledLaunch) -> tuple[str | None, float | None]:
    """Returns the pipe that does the most FLOPs, and its FLOP/s."""
    tensor = _tensor_flops(launch)
    issued = any(value for name, value in launch.values.items() if _TENSOR_INSTRUCTIONS.search(name))
    if not tensor and (launch.tensor_busy or issued):
        return "tensor", None
    pipes = {pipe: flops[0] for pipe in _SCALAR_PIPES if (flops := scalar_flops(launch, pipe))} | tensor
    return max(pipes.items(), key=lambda item: item[1], default=(None, None))


def _peak_flops(launch: ProfiledLaunch, ceiling: str | None, flops: float | None) -> float | None:
    if ceiling not in _SCALAR_PIPES:
        # The peak that ncu gives for its tensor totals is the sparse one, which a dense product cannot reach.
        return _scaled_up(flops, launch.fraction(metrics.TENSOR_BUSY))
    letter, width = _SCALAR_PIPES[ceiling]
    per_cycle = launch.get(f"sm__sass_thread_inst_executed_op_{letter}fma_pred_on.sum.peak_sustained")
    clock = launch.get(metrics.SM_CLOCK)
    return 2 * width * per_cycle * clock if per_cycle and clock else None


def _scaled_up(achieved: float | None, busy: float | None) -> float | None:
    return achieved / busy if achieved and busy and busy >= LEAST_TO_SCALE else None


def _dram_bytes_per_s(launch: ProfiledLaunch) -> float | None:
    whole = _rate(launch, metrics.DRAM_BYTES.removesuffix(".sum"))
    return whole if whole is not None else _per_second(launch, launch.total(metrics.DRAM_READ, metrics.DRAM_WRITTEN))


def _peak_bytes_per_s(launch: ProfiledLaunch, traffic: float | None) -> float | None:
    per_cycle, clock = launch.get(metrics.DRAM_PEAK), launch.get(metrics.DRAM_CLOCK)
    return per_cycle * clock if per_cycle and clock else _scaled_up(traffic, launch.fraction(metrics.DRAM_BUSY))


def _sheet_tflops(gpu: Gpu, ceiling: str) -> float | None:
    if ceiling in _TENSOR_BITS:
        return gpu.matrix_tflops(_TENSOR_BITS[ceiling])
    return gpu.fp32_tflops if ceiling == "fp32" else None
