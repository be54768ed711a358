"""Checks that a problem is sound before any candidate runs, and that the judge catches faults planted on purpose."""

from collections.abc import Callable
from typing import Any

import torch

from workbench.errors import ProblemError
from workbench.judge import compare
from workbench.judge.cases import Case
from workbench.judge.oracle import Oracle, OracleResult, is_float
from workbench.problems.mistakes import blame
from workbench.text import format_shape

Planted = Callable[[Oracle, OracleResult], list[torch.Tensor]]

MAX_INPUT_BYTES = 2**39
MAX_LEAST_ELEMENTS = 2**28
MAX_ROUNDED_ELEMENTS = 2**24
"""The size of case above which inputs of a lower precision are not planted, since that takes many seconds."""


def examine(oracle: Oracle) -> list[str]:
    """Returns warnings about faults that would pass. Raises ProblemError if nothing can be judged on this problem."""
    problem = oracle.problem
    for shape in problem.shapes:
        tensors = [each for each in oracle.cases.outline(shape).inputs if isinstance(each, torch.Tensor)]
        if (size := sum(each.untyped_storage().nbytes() for each in tensors)) > MAX_INPUT_BYTES:
            raise ProblemError(
                f"The inputs at {format_shape(shape)} take {size >> 30:,} GiB, and the limit is "
                f"{MAX_INPUT_BYTES >> 30}, which is more than any GPU holds. Time a smaller shape."
            )
    if (
        oracle.cases.small
        and (count := oracle.cases.outline(oracle.cases.small[0].shape).elements) > MAX_LEAST_ELEMENTS
    ):
        raise ProblemError(
            f"The problem cannot be made small enough to judge: its tensors hold at least {count:,} values, and the "
            f"limit is {MAX_LEAST_ELEMENTS:,}. Let more of its sizes vary, or time a smaller shape."
        )
    if not oracle.cases.small:
        raise ProblemError("No small shape satisfies `valid`. Use `multiple_of` or `fixed` for what it demands.")
    ordinary = [case for case in oracle.cases.small if case.values == "given"]
    with oracle.seeded("soundness"):
        _check_reference(oracle, ordinary)
    if not any(isinstance(oracle.answer(case), OracleResult) for case in ordinary):
        raise ProblemError(f"No case can be judged: at {ordinary[0]}, {oracle.answer(ordinary[0])}.")
    is_large = oracle.cases.outline(ordinary[0].shape).elements > MAX_ROUNDED_ELEMENTS
    warnings = [
        f"The judge would not notice {fault} on this problem's small cases. {advice}"
        for fault, planted, advice in _PLANTED
        if not (is_large and planted is _lower_precision) and not _is_noticed(oracle, planted)
    ]
    if isinstance(oracle.answer(ordinary[0]), str):
        dropped = [case for case in ordinary if isinstance(oracle.answer(case), str)]
        if 2 * len(dropped) > len(ordinary):
            warnings.append(
                f"Only {len(ordinary) - len(dropped)} of the {len(ordinary)} small cases on ordinary values can be "
                f"judged. At {format_shape(dropped[0].shape)}: {oracle.answer(dropped[0])}."
            )
    if left_out := oracle.cases.left_out:
        tried = len([*oracle.cases.small, *oracle.cases.long, *oracle.cases.beyond])
        warnings.append(f"The problem's cases are so large that only {tried} of {tried + left_out} are tried.")
    if problem.tolerance != 1:
        warnings.append(f"The problem multiplies the error budget by {problem.tolerance:g}.")
    return warnings


def _same(first: list[torch.Tensor], second: list[torch.Tensor]) -> bool:
    """Compares up to float64 rounding error, because a reference may add in a different order each time."""
    pairs = [(a.double(), b.double()) for a, b in zip(first, second, strict=True)]
    return all(a.shape == b.shape and torch.allclose(a, b, 1e-9, 1e-13, equal_nan=True) for a, b in pairs)


def _check_reference(oracle: Oracle, cases: list[Case]) -> None:
    errors = []
    ignored: set[int] | None = None
    constant = True
    for case in cases:
        try:
            inputs = oracle.draw(case)
            result = oracle.exact(inputs)
        except Exception as error:
            errors.append(blame(error, oracle.problem.file))
            continue
        if not _same(result, oracle.exact(inputs)):
            raise ProblemError(
                "The reference is random: the same inputs gave two results. Pass the randomness in as an "
                "input, or turn dropout off."
            )
        varied = oracle.varied(inputs)
        constant &= bool(varied) and not _depends(oracle, inputs, result, varied)
        # A task cannot be edited, and may have parameters that do not matter, such as a bias before a batch norm.
        given = set() if oracle.problem.task else set(range(len(oracle.problem.arguments_in(inputs))))
        suspects = given.intersection(varied) - set(oracle.mutates) if ignored is None else ignored
        ignored = {position for position in suspects if not _depends(oracle, inputs, result, [position])}
        if not ignored and not constant:
            return
    if ignored is None:
        raise ProblemError(f"The problem fails on every small shape. {errors[0]}")
    if constant:
        raise ProblemError(
            "The reference gives a constant: its result does not change with its inputs, so a kernel need "
            "compute nothing."
        )
    name = oracle.problem.name_of(min(ignored))
    raise ProblemError(f"The reference ignores its {name}. Use it, remove it, or name it in `keep`.")


def _depends(oracle: Oracle, inputs: list[Any], result: list[torch.Tensor], positions: list[int]) -> bool:
    for scale in (1, -1, 100):
        changed = list(inputs)
        for position in positions:
            changed[position] = torch.randn_like(inputs[position], dtype=torch.float32).mul_(scale)
        try:
            if not _same(result, oracle.exact(changed)):
                return True
        except Exception:  # A reference that raises on the new values depends on them.
            return True
    return False


def _is_noticed(oracle: Oracle, planted: Planted) -> bool:
    for case in oracle.cases.small:
        if isinstance(answer := oracle.answer(case), OracleResult):
            with oracle.seeded(case):
                outputs = planted(oracle, answer)
            if not outputs or any(
                compare.excess(got, expected) > 1 for got, expected in zip(outputs, answer.expected, strict=True)
            ):
                return True
    return False


def _spoiled(spoil: Callable[[torch.Tensor], Any]) -> Planted:
    def planted(_: Oracle, answer: OracleResult) -> list[torch.Tensor]:
        outputs = [expected.exact.clone(memory_format=torch.contiguous_format) for expected in answer.expected]
        for output in outputs:
            if output.numel():
                spoil(output.view(-1, output.shape[-1] if output.dim() else 1))
        return outputs

    return planted


def _lower_precision(oracle: Oracle, answer: OracleResult) -> list[torch.Tensor]:
    """Returns the reference's results on inputs that are truncated to the mantissa of the next narrower dtype."""
    inputs = [each.to(oracle.device) if isinstance(each, torch.Tensor) else each for each in answer.inputs]
    if not oracle.varied(inputs) or not any(is_float(expected.exact) for expected in answer.expected):
        return []
    for position in oracle.varied(inputs):
        size = inputs[position].itemsize
        bits = {8: 24, 4: 8 if oracle.problem.tf32 else 11, 2: 4, 1: 2}[size]
        mantissa, exponent = torch.frexp(inputs[position].double())
        inputs[position] = torch.ldexp((mantissa * 2**bits).trunc() / 2**bits, exponent)
    return oracle.exact(inputs)


_SPREAD = "Give `inputs` that make all of the output matter, or lower `tolerance`."
_PLANTED: list[tuple[str, Planted, str]] = [
    ("an output of zeros", _spoiled(lambda rows: rows.zero_()), _SPREAD),
    ("a dropped tail", _spoiled(lambda rows: rows[:, -1].zero_()), _SPREAD),
    ("one wrong row", _spoiled(lambda rows: rows[-1].copy_(rows[0] if len(rows) > 1 else rows[0] == 0)), _SPREAD),
    ("inputs rounded to a lower precision", _lower_precision, "Review the winner's casts yourself."),
]
