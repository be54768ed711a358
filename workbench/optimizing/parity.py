"""Compares a patched model's outputs, loss and gradients with the original's, against its own rounding error."""

import contextlib
import re
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import torch

from workbench.optimizing.steps import ModelStep, tensors_in
from workbench.records import Record
from workbench.text import one_line

BUDGET = 4
"""How many times the original's own rounding error a patched model may be off."""


class Parity(Record):
    ok: bool
    reason: str
    budget_used: float | None = None
    """The largest error of any tensor, as a fraction of its budget."""
    tensors: int = 0
    batch: list[int] = []
    """The sizes of the first input, which may be cut down for the CPU."""
    unreached: list[str] = []
    """The regions whose kernels this batch did not call, so that the check says nothing of them."""

    @property
    def verdict(self) -> str:
        if not self.tensors:
            return self.reason
        return (
            f"The patched model {'agrees' if self.ok else 'does NOT agree'} with the original. {self.tensors} "
            f"outputs and gradients were compared, on a batch of {' x '.join(map(str, self.batch))}. {self.reason}"
        )


class Baseline:
    """One batch's results in a wider dtype, and how far the original is from them. Dropout is switched off."""

    def __init__(self, step: ModelStep) -> None:
        self._step = step
        dtypes = {each.dtype for each in step.model.parameters() if each.is_floating_point()}
        dtypes |= {call.autocast for call in step.calls if call.autocast}
        coarsest = max(torch.finfo(each).eps for each in dtypes or {torch.float32})
        self._truth = self._results(torch.float32 if coarsest > torch.finfo(torch.float32).eps else torch.float64)
        errors, sizes = self._errors(self._results()), {name: _norm(each) for name, each in self._truth.items()}
        # One tensor's own error may be small by chance. So each is allowed the worst of its kind in any layer, and none
        # less than the typical one.
        relative, worst = {name: errors[name] / size for name, size in sizes.items() if size}, dict[str, float]()
        typical = max(coarsest / 2, statistics.median(relative.values() or [0]))
        for name, error in relative.items():
            worst[_kind(name)] = max(error, worst.get(_kind(name), 0))
        self._allowed = {
            name: BUDGET * max(errors[name], size * max(typical, worst.get(_kind(name), 0)))
            for name, size in sizes.items()
        }

    def check(self, apply: Callable[[], Any]) -> Parity:
        first = tensors_in((self._step.calls[0].args, self._step.calls[0].kwargs))[:1]
        batch = [size for each in first for size in each.shape]
        try:
            with apply() as handle:
                errors, calls = self._errors(self._results()), handle.stats()
        except Exception as error:
            return Parity(
                ok=False, reason=f"The model fails: {type(error).__name__}: {one_line(str(error))}", batch=batch
            )
        if not errors:
            return Parity(ok=False, reason="The model returns no floating-point tensor to compare.", batch=batch)
        used = {name: error and error / (self._allowed[name] or 1e-300) for name, error in errors.items()}
        worst = max(used, key=used.__getitem__)
        failure = next((f"{name}: {each.failure}" for name, each in handle.kernels.items() if each.failure), "")
        largest = min(used[worst], 1e9)
        return Parity(
            ok=largest <= 1 and not failure,
            reason=one_line(failure, 300) or f"The largest error is {largest:.2g} times its budget, in {worst}.",
            budget_used=largest,
            tensors=len(errors),
            batch=batch,
            unreached=[name for name, each in calls.items() if not each["kernel"]],
        )

    def _results(self, wide: torch.dtype | None = None) -> dict[str, torch.Tensor]:
        step = self._step
        with step.leaving_no_trace(), _widened(step.model, wide):
            step.model.eval()
            torch.manual_seed(0)
            results = [each for each in step.run(wide=wide) if each.is_floating_point()]
            found = {f"output {at}" if each.dim() else "the loss": each.detach() for at, each in enumerate(results)}
            gradients = ((name, each.grad) for name, each in step.model.named_parameters())
            return found | {f"the gradient of {name}": each for name, each in gradients if each is not None}

    def _errors(self, results: dict[str, torch.Tensor]) -> dict[str, float]:
        def error(found: torch.Tensor | None, truth: torch.Tensor) -> float:
            if found is None or found.shape != truth.shape or (found.isfinite() != truth.isfinite()).any():
                return float("inf")
            return _norm(found.to(truth.dtype) - truth)

        return {name: error(results.get(name), truth) for name, truth in self._truth.items()}


class Checker:
    """Checks on the smallest batch that runs and reaches every kernel. On a GPU, that is the script's own."""

    def __init__(self, step: ModelStep) -> None:
        self._steps = [step] if step.device.type == "cuda" else list(step.smaller())
        self._baseline: Baseline | None = None

    def check(self, apply: Callable[[], Any]) -> Parity:
        while True:
            try:
                self._baseline = self._baseline or Baseline(self._steps[0])
                found = self._baseline.check(apply)
            except Exception as error:
                cause = f"{type(error).__name__}: {one_line(str(error))}"
                found = Parity(ok=False, reason=f"The original model fails in a wider dtype, with {cause}")
            if len(self._steps) == 1 or (self._baseline and not (found.ok and found.unreached)):
                return found
            self._steps, self._baseline = self._steps[1:], None


def _kind(name: str) -> str:
    return re.sub(r"\.\d+\.", ".", name)


def _norm(tensor: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor.to_dense().nan_to_num(0, 0, 0)))


@contextlib.contextmanager
def _widened(model: torch.nn.Module, wide: torch.dtype | None) -> Iterator[None]:
    tensors = [each for each in (*model.parameters(), *model.buffers()) if wide and each.is_floating_point()]
    originals = [each.data for each in tensors]
    try:
        for each in tensors:
            each.data = each.data.to(wide)
        yield
    finally:
        model.zero_grad(set_to_none=True)
        for each, original in zip(tensors, originals, strict=True):
            each.data = original
