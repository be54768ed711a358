"""Finds the arguments in which masks of -inf are usual: logits, which reach a softmax that stays finite."""

from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from workbench.judge import values
from workbench.problems.modes import Mode
from workbench.problems.problem import Problem, as_outputs
from workbench.records import Shape

_NORMALISERS = ("softmax", "logsumexp", "scaled_dot_product")


class _Watch(Mode):
    """Notes the operators that are given -inf."""

    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        tensors = [each for each in tree_leaves((args, kwargs)) if _is_wide_float(each)]
        if any(each.isneginf().any() for each in tensors):
            self.names.add(func.overloadpacket.__name__)
        return func(*args, **(kwargs or {}))

    @property
    def saw_a_softmax(self) -> bool:
        written_out = {"exp", "exp2"} & self.names and {"amax", "max"} & self.names
        return bool(written_out) or any(part in name for name in self.names for part in _NORMALISERS)


def maskable(problem: Problem, shape: Shape) -> list[int]:
    """Returns the positions of the arguments that may hold -inf. A model's weights are not tried."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        try:
            inputs = problem.make_inputs(shape, "cpu")
        except Exception:  # The tests of the problem report that.
            return []
        kept = problem.positions([*problem.keep, *problem.buffers])
        count = problem.task.input_count if problem.task else len(inputs)
        arguments = enumerate(problem.arguments_in(inputs))
        wide = [at for at, each in arguments if _is_wide_float(each) and each.dim() and at not in kept]
        return [at for at in wide if at < count and _takes_masks(problem, inputs, at)]


def apply(inputs: list[Any], positions: list[int]) -> None:
    """Masks the arguments in place. An element that a label names stays, since its loss would be infinite."""
    for logits in (inputs[position] for position in positions):
        before = logits.clone()
        values.apply(values.MASKED, [logits])
        for labels in inputs:
            if (
                isinstance(labels, torch.Tensor)
                and not labels.is_floating_point()
                and labels.shape == logits.shape[:-1]
            ):
                named = labels.long().clamp(0, logits.shape[-1] - 1)[..., None]
                logits.scatter_(-1, named, before.gather(-1, named))


def _takes_masks(problem: Problem, inputs: list[Any], position: int) -> bool:
    inputs = [each.clone() if isinstance(each, torch.Tensor) else each for each in inputs]
    try:
        apply(inputs, [position])
        with _Watch() as watch:
            outputs = as_outputs(problem.step(problem.reference)(*inputs))
    except Exception:
        return False
    return watch.saw_a_softmax and bool(outputs) and all(each.double().isfinite().all() for each in outputs)


def _is_wide_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.itemsize > 1
