"""Times the exported operator against its reference as a caller sees them, host overhead included."""

import json
import math
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from .operator import KernelFailed, Operator, mode_name
from .problem import as_list

BLOCKS = 9
BLOCK_S = 0.02
WARM_UP_S = 0.2
MAX_CALLS = 2000
Call = Callable[[], object]


def block_us(call: Call, calls: int) -> float:
    """Returns the mean time of back-to-back calls. As in a model, the slower of the host and the GPU sets it."""
    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(calls):
        call()
    torch.cuda.synchronize()
    return (time.perf_counter() - began) * 1e6 / calls


def compare(ours: Call, theirs: Call) -> dict[str, Any]:
    """Times two calls in alternating blocks, so that clock drift affects both alike."""
    calls = []
    for call in (ours, theirs):
        block_us(call, 2)
        once_s = block_us(call, 2) / 1e6
        once_s = block_us(call, min(MAX_CALLS, math.ceil(WARM_UP_S / once_s))) / 1e6
        calls.append(min(MAX_CALLS, max(3, math.ceil(BLOCK_S / once_s))))
    pairs = [(block_us(ours, calls[0]), block_us(theirs, calls[1])) for _ in range(BLOCKS)]
    ratios = sorted(reference_us / op_us for op_us, reference_us in pairs)
    return {
        "op_us": statistics.median(pair[0] for pair in pairs),
        "reference_us": statistics.median(pair[1] for pair in pairs),
        "speedup": statistics.median(ratios),
        # By the sign test, the second and the eighth of nine hold the median with 96% confidence.
        "speedup_interval": [ratios[1], ratios[-2]],
    }


def _caller(function: Callable[..., Any], args: list[Any], learned: list[int], written: list[int]) -> Call:
    """Returns the call to time. It runs `function` once, so that compile and out-of-memory errors are raised here."""
    args = [each.detach().requires_grad_() if at in learned else each for at, each in enumerate(args)]

    def differentiable() -> list[torch.Tensor]:
        # A leaf cannot be written in place, so both sides pay for a copy.
        given = [each.clone() if at in learned and at in written else each for at, each in enumerate(args)]
        outputs = as_list(function(*given)) or [given[at] for at in written]
        return [each for each in outputs if each.requires_grad]

    gradients = [torch.randn(each.shape, dtype=each.dtype, device=each.device) for each in differentiable()]
    if not learned:
        return lambda: function(*args)
    leaves = [args[position] for position in learned]
    return lambda: torch.autograd.grad(differentiable(), leaves, gradients, allow_unused=True)


def rows(operator: Operator, function: Callable[..., Any]) -> Iterator[dict[str, Any]]:
    differentiable: list[int] = operator.spec["differentiable"]
    written: list[int] = operator.spec["mutates"]
    for timed in operator.spec["shapes"]:
        args = operator.problem.make_inputs(timed["shape"], operator.device_type)
        if reason := operator.explain(*args):
            raise RuntimeError(f"the kernel does not take the timed shape {timed['shape']}: {reason}")
        sizes = [list(each.shape) for each in args if isinstance(each, torch.Tensor)]
        for compiled in (False, True) if operator.spec["traceable"] else (False,):
            for learned in [[], differentiable] if differentiable else [differentiable]:
                torch.compiler.reset()
                ours, theirs = (
                    torch.compile(each, fullgraph=True, dynamic=False) if compiled else each
                    for each in (function, operator.reference)
                )
                mode, call = mode_name(compiled, bool(learned)), _caller(ours, args, learned, written)
                try:
                    baseline = _caller(theirs, args, learned, written)
                except Exception as error:
                    print(f"{timed['shape']}, {mode}: the reference fails ({type(error).__name__})", flush=True)
                    continue
                yield {"shape": timed["shape"], "sizes": sizes, "mode": mode, **compare(call, baseline)}


def main(operator: Operator, function: Callable[..., Any]) -> None:
    if not torch.cuda.is_available():
        sys.exit("There is no GPU here, so nothing was measured. Run this on the GPU that will run the operator.")
    operator.heeds_measurements = False
    warnings.simplefilter("error", KernelFailed)
    torch.set_float32_matmul_precision("high" if operator.spec["tf32"] else "highest")
    torch.backends.cudnn.allow_tf32 = operator.spec["tf32"]
    gpu, file, found = torch.cuda.get_device_name(), Path(operator.measured_file), []
    print(f"Measuring on the {gpu}, host overhead included.", flush=True)
    for row in rows(operator, function):
        found.append(row)
        print(
            f"{row['shape']}, {row['mode']}: {row['op_us']:.1f} us against {row['reference_us']:.1f} us, "
            f"{row['speedup']:.2f}x, so the {'reference' if row['speedup'] < 1 else 'kernel'} is used",
            flush=True,
        )
    measured = json.loads(file.read_text())
    measured["gpus"][gpu] = {"torch": str(torch.__version__), "rows": found}
    partial = file.with_suffix(".partial")
    try:
        partial.write_text(json.dumps(measured, indent=1) + "\n")
        partial.replace(file)
    except OSError as error:
        sys.exit(f"Cannot write {file}: {error.strerror}. Measure in a copy that you can write to, and install that.")
    print(f"Written to {file}. Processes that start from now on will use it.")
