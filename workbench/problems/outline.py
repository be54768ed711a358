"""Finds a problem's tensors, FLOPs and bytes at a shape, without allocating the large tensors."""

import math
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.flop_counter import flop_registry

from workbench.errors import ProblemError
from workbench.problems.mistakes import blame
from workbench.problems.modes import Mode, WholeRecurrence
from workbench.problems.problem import Problem, as_outputs, to_meta
from workbench.records import Shape, Work

MAX_REAL_INTEGERS = 2**24


@dataclass(frozen=True)
class Outline:
    inputs: list[Any]
    """The inputs. Float tensors are on the meta device; integer ones keep their values, which loop bounds may need."""
    outputs: list[torch.Tensor] | None
    """The outputs as meta tensors, or None if the reference needs real values to run."""
    work: Work
    counted_flops: float
    """The matrix FLOPs of the reference as it is written."""
    operators: Counter[str]
    """How often the reference calls each operator, as far as it runs without values."""
    quantises: bool
    """Whether the reference rounds to an 8-bit floating-point type."""
    convolved: int
    """The elements that the reference's convolutions give, which are often many more than its inputs and outputs."""

    @property
    def elements(self) -> int:
        tensors = [each for each in (*self.inputs, *(self.outputs or [])) if isinstance(each, torch.Tensor)]
        return max(sum(each.numel() for each in tensors), 2 * self.convolved)


class _FloatsOnMeta(Mode):
    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(isinstance(each, torch.Tensor) and each.is_meta for each in tree_leaves((args, kwargs))):
            args, kwargs = tree_map(to_meta, (args, kwargs))
            return func(*args, **{**kwargs, **({"device": torch.device("meta")} if "device" in kwargs else {})})
        if "device" in kwargs and not any(isinstance(each, torch.Tensor) for each in args):
            shaped = func(*args, **{**kwargs, "device": torch.device("meta")})
            if shaped.numel() > (4096 if shaped.is_floating_point() else MAX_REAL_INTEGERS):
                return shaped
        return func(*args, **kwargs)


def matrix_flops(func: Any, args: tuple, kwargs: dict[str, Any], result: Any) -> float:
    """Returns the FLOPs of one operator if it is a matrix product, a convolution or attention, and otherwise 0."""
    name = func.overloadpacket.__name__
    if name.startswith("_scaled_dot_product_flash_attention_for_cpu"):  # PyTorch's counter lacks this one.
        backward = name.endswith("backward")
        query, key = args[backward : backward + 2]
        causal = any(each is True for each in (*args, kwargs.get("is_causal")))
        return (10 if backward else 4) * query.numel() * key.shape[-2] / (1 + causal)
    if name in ("mv", "addmv", "dot"):
        return 2 * args[name == "addmv"].numel()
    if func.overloadpacket not in flop_registry:
        return 0
    options = {key: value for key, value in kwargs.items() if key != "out"}
    return flop_registry[func.overloadpacket](*args, **options, out_val=result)


class Meter(Mode):
    """Counts the matrix FLOPs of what runs, and the most bytes that its tensors hold at once."""

    def __init__(self) -> None:
        super().__init__()
        self.flops = 0.0
        self.peak_bytes = 0
        self.operators: Counter[str] = Counter()
        self.quantises, self.convolved = False, 0
        self._alive: weakref.WeakSet = weakref.WeakSet()

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.operators[func.overloadpacket.__name__] += 1
        if func.overloadpacket.__name__ in ("_to_copy", "copy_"):
            self.quantises |= result.is_floating_point() and result.itemsize == 1
        self.convolved += result.numel() if func.overloadpacket.__name__ == "convolution" else 0
        self.flops += matrix_flops(func, args, kwargs or {}, result)
        self._alive.update(each.untyped_storage() for each in tree_leaves(result) if isinstance(each, torch.Tensor))
        self.peak_bytes = max(self.peak_bytes, sum(storage.nbytes() for storage in self._alive))
        return result


class _CausalWaste(TorchFunctionMode):
    """Counts the FLOPs of causal attention's masked part, which PyTorch's counter includes and no kernel needs."""

    flops = 0.0

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if (
            func is torch.nn.functional.scaled_dot_product_attention
            and len(args) >= 2
            and (kwargs or {}).get("is_causal")
        ):
            (queries, width), keys = args[0].shape[-2:], args[1].shape[-2]
            side = min(queries, keys)
            hidden_pairs = side * keys - side * (side + 1) // 2
            passes = 3 if result.requires_grad else 1  # The backward pass has two matmuls for each forward one.
            self.flops += passes * 2 * math.prod(result.shape[:-2]) * hidden_pairs * (width + result.shape[-1])
        return result


def outline(problem: Problem, shape: Shape) -> Outline:
    inputs = _inputs(problem, shape)
    with Meter() as meter, _CausalWaste() as waste, WholeRecurrence(), torch.no_grad():
        try:
            outputs = as_outputs(problem.step(problem.reference)(*map(to_meta, inputs)))
        except Exception:  # The reference may only need real values. If it is broken, a run on them will say so.
            outputs = None
    buffers = problem.positions(problem.buffers)
    tensors = [each for at, each in enumerate(inputs) if isinstance(each, torch.Tensor) and at not in buffers]
    written = [*(outputs or []), *(inputs[position] for position in problem.positions(problem.mutates))]
    least_bytes = sum(min(each.nbytes, each.untyped_storage().nbytes()) for each in (*tensors, *written))
    bits = min((8 * each.element_size() for each in tensors if each.is_floating_point() and each.dim() > 1), default=32)
    flops = _declared(problem, problem.flops, shape, meter.flops - waste.flops)
    work = Work(
        flops=flops,
        bytes=_declared(problem, problem.bytes, shape, least_bytes),
        matrix_bits=bits if meter.flops and (bits < 32 or (bits == 32 and problem.tf32)) else None,
    )
    return Outline(inputs, outputs, work, max(meter.flops, flops), meter.operators, meter.quantises, meter.convolved)


def _inputs(problem: Problem, shape: Shape) -> list[Any]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        try:
            with _FloatsOnMeta():
                return problem.make_inputs(shape, "cpu")
        except Exception as error:
            if math.prod(shape.values()) > 2**28:
                raise ProblemError(blame(error, problem.file)) from None
        try:  # `inputs` may need its own values, to sort or to normalise them.
            values = problem.make_inputs(shape, "cpu")
        except Exception as error:
            raise ProblemError(blame(error, problem.file)) from None
    return [to_meta(each) if isinstance(each, torch.Tensor) and each.is_floating_point() else each for each in values]


def _declared(problem: Problem, function: Callable[..., float] | None, shape: Shape, counted: float) -> float:
    try:
        return float(function(**shape)) if function else counted
    except Exception as error:
        raise ProblemError(f"{blame(error, problem.file)}. `flops` and `bytes` take one keyword per axis.") from None
