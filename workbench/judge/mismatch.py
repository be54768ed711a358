"""Says how a candidate's results differ from the oracle's, in words that point at the fault."""

from dataclasses import dataclass

import torch

from workbench.harness.wire import bytes_of
from workbench.judge import compare
from workbench.judge.compare import Expected
from workbench.judge.oracle import OracleResult
from workbench.records import Shape


@dataclass(frozen=True)
class OutputCheck:
    excess: float
    mismatch: str = ""
    """A description of what is wrong, which is empty if the results are right."""
    slight: bool = False
    """Whether the error is small enough to be a loss of precision rather than a logic error."""
    malformed: bool = False
    """Whether the number, shapes or dtypes of the results are wrong, whatever their values."""


def examine(
    results: list[torch.Tensor], outputs: int, answer: OracleResult, mutates: list[int], shape: Shape, empty_byte: int
) -> OutputCheck:
    wanted = len(answer.expected) - len(mutates)
    if outputs != wanted or len(results) != len(answer.expected):
        also = ", gradients included," if answer.gradients else ""
        why = f"it returns {f'{outputs} tensors{also}' if outputs else 'nothing'} where the reference returns {wanted}"
        return OutputCheck(float("inf"), why, malformed=True)
    forward = wanted - len(answer.gradients)
    names = ["the output"] if forward == 1 else [f"output {place}" for place in range(forward)]
    names += [f"the gradient of {name}" for name in answer.gradients]
    names += [f"argument {position}, written in place," for position in mutates]
    worst = 0.0
    for name, got, expected in zip(names, results, answer.expected, strict=True):
        if not isinstance(got, torch.Tensor) or got.is_meta:
            return OutputCheck(float("inf"), f"{name} holds no values", malformed=True)
        if got.dtype != expected.dtype or got.shape != expected.exact.shape:
            theirs, ours = (
                f"{got.dtype} of shape {tuple(got.shape)}",
                f"{expected.dtype} of shape {tuple(expected.exact.shape)}",
            )
            return OutputCheck(float("inf"), f"{name} is {theirs} where the reference gives {ours}", malformed=True)
        excess = compare.excess(got, expected)
        if excess > 1:
            return _describe(name, got, expected, excess, shape, empty_byte)
        worst = max(worst, excess)
    return OutputCheck(worst)


def _describe(
    name: str, got: torch.Tensor, expected: Expected, excess: float, shape: Shape, empty_byte: int
) -> OutputCheck:
    wrong = compare.wrong_elements(got, expected).cpu()
    theirs, ours = got.double(), expected.exact.double().cpu()
    poisoned = (bytes_of(got.clone(memory_format=torch.contiguous_format)).view(*got.shape, -1) == empty_byte).all(-1)
    distance = (theirs - ours).abs().nan_to_num(float("inf")).masked_fill(~wrong, -1)
    index = tuple(int(i) for i in torch.unravel_index(distance.argmax(), got.shape)) if got.dim() else ()
    place = f"At {list(index)} it" if index else "It"
    example = f"{place} is {float(theirs[index]):.6g} and should be {float(ours[index]):.6g}."
    where = _where(wrong, shape)
    if got.is_floating_point() and poisoned[wrong].all():
        return OutputCheck(excess, f"{name} is left unwritten {where}")
    if not got.is_floating_point():
        return OutputCheck(excess, f"{name} is wrong {where}. {example}")
    if not theirs[wrong].isfinite().all():
        return OutputCheck(excess, f"{name} is NaN or infinite {where}. {example}")
    error = compare.measure(got, expected.exact, expected.slack, expected.least_scale)
    size = (
        f"{excess:.3g} times the error budget (worst {error.worst:.2g} of its row's scale, {expected.budget.worst:.2g} "
        f"allowed; RMS {error.rms:.2g}, {expected.budget.rms:.2g} allowed)"
    )
    return OutputCheck(
        excess, f"{name} is wrong {where}, by {size}. {example}", slight=excess < 30 or error.worst < 0.02
    )


def _where(wrong: torch.Tensor, shape: Shape) -> str:
    count, places = int(wrong.sum()), []
    for dim, size in enumerate(wrong.shape):
        hit = wrong.movedim(dim, 0).reshape(size, -1).any(1).nonzero()
        low, high = int(hit.min()), int(hit.max())
        # A few scattered errors also miss both ends, so only a contiguous or narrow range is reported.
        if high - low + 1 < size and (len(hit) == high - low + 1 or high - low < size / 2):
            unit = (
                {wrong.dim() - 1: "column", wrong.dim() - 2: "row"}.get(dim, "position")
                if wrong.dim() > 1
                else "element"
            )
            axes = [axis for axis, length in shape.items() if length == size]
            along = f"`{axes[0]}`" if len(axes) == 1 else f"dimension {dim}"
            if low == high and low in (0, size - 1):
                span = f"the {'last' if low else 'first'} {unit}"
            else:
                span = (
                    f"{unit} {low}"
                    if low == high
                    else f"{'the tail ' if high == size - 1 else ''}{unit}s {low} to {high}"
                )
            places.append(f"{span} of {size} (along {along})")
    if places:
        return f"in {count} of {wrong.numel()} elements, all in {' and '.join(places)}"
    return "everywhere" if count > 0.9 * wrong.numel() else f"in {count} of {wrong.numel()} elements, all over"
