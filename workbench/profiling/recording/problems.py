"""Writes a watched step's hottest operators and fusable modules as problems."""

import inspect
import json
import re
from collections import defaultdict
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import torch

from workbench.errors import UserError
from workbench.problems.from_python.writing import write_problem
from workbench.profiling.recording.plan import WrittenProblem
from workbench.profiling.recording.watch import Example, Observed, OperatorCall, tensors_in
from workbench.text import one_line

MOST_PROBLEMS, LEAST_WEIGHT = 8, 0.002
INDEX_NAME = "weights.json"
_PRODUCT = re.compile(r"linear|matmul|mm$|conv|attention|einsum|lstm|gru|rnn|embedding")
_ONLY_MOVES = re.compile(
    r"(to|cpu|cuda|contiguous|reshape|flatten|float|half|bfloat16|type|type_as|__getitem__|pin_memory)"
)


def write_problems(seen: Observed, folder: Path) -> tuple[list[WrittenProblem], list[str]]:
    """Writes the hottest calls as problems. Returns them, and a warning for each that could not be written."""
    written: list[WrittenProblem] = []
    warnings: list[str] = []
    for signature, times_ns in sorted(_candidates(seen).items(), key=lambda pair: -sum(pair[1])):
        example, weight = seen.examples[signature], sum(times_ns) / seen.step_ns
        if len(written) == MOST_PROBLEMS or len(warnings) == MOST_PROBLEMS or weight < LEAST_WEIGHT:
            break
        tensors = tensors_in((example.args, example.kwargs))
        if not all(each.numel() for each in tensors):  # Skips empty tensors, as in the first append to a cache.
            continue
        name = re.sub(r"\W", "", getattr(example.function, "__name__", type(example.function).__name__)).strip("_")
        shapes = ", ".join("x".join(map(str, each.shape)) or "1" for each in tensors)
        summary = f"{name}({shapes})"
        try:
            file = _write(example, name, folder / f"{len(written) + 1}_{name}")
        except UserError as error:
            warnings.append(
                f"{summary}, {weight:.0%} of a step, is not written as a problem. {one_line(str(error), 300)}"
            )
            continue
        where = f", from {example.location}" if example.location else ""
        heading = one_line(f"{summary}: {weight:.1%} of a profiled step, in {len(times_ns)} of its calls{where}.")
        body = file.read_text("utf-8").partition("\n")[2]
        file.write_text(f'""{json.dumps(heading)}""\n{body}', "utf-8")
        written.append(
            WrittenProblem(file=file, summary=summary, weight=weight, calls=len(times_ns), location=example.location)
        )
    if written:
        weights = {each.file.parent.name: round(each.weight, 4) for each in written}
        (folder / INDEX_NAME).write_text(json.dumps(weights, indent=2) + "\n")
    else:
        warnings.append("No operator of the forward pass could be written as a problem.")
    return written, warnings


def _candidates(seen: Observed) -> dict[Hashable, list[int]]:
    """Returns the time of each call, by signature. An operator inside a fusable module counts only for the module."""
    found, taken = defaultdict(list), set[int]()
    on_gpu = any(call.on_gpu for call in seen.calls)
    for module in seen.modules:  # Outer modules come first.
        calls = seen.calls[module.first : max(module.first, module.last)]
        if module.first not in taken and _is_fusable(calls) and calls[0].on_gpu == on_gpu:
            found[module.signature].append(sum(call.stopwatch.time_ns for call in calls))
            taken.update(range(module.first, module.last))
    for place, call in enumerate(seen.calls):
        if place not in taken and call.is_pure and call.on_gpu == on_gpu and not _ONLY_MOVES.fullmatch(call.name):
            found[call.signature].append(call.stopwatch.time_ns)
    return found


def _is_fusable(calls: list[OperatorCall]) -> bool:
    return len(calls) > 1 and all(call.is_pure and not _PRODUCT.search(call.name) for call in calls)


def _write(example: Example, name: str, folder: Path) -> Path:
    function: Any
    if isinstance(example.function, torch.nn.Module):
        function, given = example.function, list(example.args)
    else:
        function, given = _OfTensors(example, name), tensors_in((example.args, example.kwargs))
    given = [_as_computed(each, example.autocast) for each in given]
    try:
        return write_problem(function, given, folder)
    except UserError:
        if all(each.is_contiguous() for each in tensors_in(given)):
            raise
    return write_problem(function, [each.contiguous() if torch.is_tensor(each) else each for each in given], folder)


def _as_computed(value: Any, autocast: torch.dtype | None) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return value.detach().to(autocast) if autocast and value.is_floating_point() else value.detach()


class _OfTensors:
    """Wraps a recorded call as a function of its tensors alone, with the other arguments filled in."""

    def __init__(self, example: Example, name: str) -> None:
        self._example, self.__name__ = example, name
        count = len(tensors_in((example.args, example.kwargs)))
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        names = [chr(ord("a") + place) if place < 26 else f"x{place}" for place in range(count)]
        self.__signature__ = inspect.Signature([inspect.Parameter(each, kind) for each in names])

    def __call__(self, *tensors: Any) -> Any:
        left = iter(tensors)

        def filled(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: filled(each) for key, each in value.items()}
            if isinstance(value, tuple | list):
                return (list if isinstance(value, list) else tuple)(map(filled, value))
            return next(left) if isinstance(value, torch.Tensor) else value

        function, args = self._example.function, filled(self._example.args)
        name = getattr(function, "__name__", "")
        if getattr(torch.Tensor, name, None) is function:  # Call it as a method: a tracer's proxy is no Tensor.
            function, args = getattr(args[0], name), args[1:]
        return function(*args, **filled(self._example.kwargs))
