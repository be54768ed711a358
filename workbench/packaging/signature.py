"""Builds an export's operator.json: the operator's arguments and outputs, and how to read its axes from them."""

import dataclasses
import inspect
import keyword
import math
import re
from collections.abc import Sequence
from typing import Any

import torch

from workbench.errors import ProblemError, UserError
from workbench.judge.budget import LOST
from workbench.judge.cases import Case, Cases
from workbench.judge.compare import Expected
from workbench.judge.oracle import Oracle
from workbench.packaging.runtime.coverage import numbers_of, span
from workbench.problems.mistakes import blame
from workbench.problems.problem import Problem, as_outputs
from workbench.records import Shape

DRAWS = 8
_SCALARS = {bool: "bool", int: "SymInt", float: "float", str: "str"}
Numbers = dict[str, Any]
Rule = tuple[str, float, float, str | None]
"""A tuple (key, slope, offset, other): the number at `key` is slope * axis * the other axis, if any, + offset."""


def describe(problem: Problem) -> dict[str, Any]:
    forward = dataclasses.replace(problem, backward=False)
    forward.file = problem.file
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        try:
            return _describe(forward, Cases(forward, seed=0), problem.backward)
        except UserError:
            raise
        except Exception as error:
            raise ProblemError(blame(error, problem.file)) from error


def _describe(problem: Problem, cases: Cases, backward: bool) -> dict[str, Any]:
    shapes = _distinct([case.shape for case in (*cases.small, *cases.long)] + problem.shapes)
    probes = [(shape, numbers_of(cases.outline(shape).inputs)) for shape in shapes]
    calls = _calls(problem, [case.shape for case in cases.one_per_shape])
    first_shape, args, result = calls[0]
    redrawn = [numbers_of(problem.make_inputs(first_shape, "cpu")) for _ in range(DRAWS)]
    drawn = [key for key, value in redrawn[0].items() if any(each.get(key) != value for each in redrawn)]
    mutates, kept = problem.positions(problem.mutates), problem.positions([*problem.keep, *problem.buffers])
    floats = [at for at, each in enumerate(args) if isinstance(each, torch.Tensor) and each.is_floating_point()]
    timed = [cases.outline(shape) for shape in problem.shapes]
    return {
        "arguments": _arguments(problem, args),
        "tuples": [position for position, value in enumerate(args) if isinstance(value, tuple)],
        "mutates": mutates,
        "buffers": problem.positions(problem.buffers),
        "differentiable": [at for at in floats if at not in kept] if backward else [],
        "returns": "none" if result is None else "tensor" if isinstance(result, torch.Tensor) else "tuple",
        "outputs": [_output(place, calls, mutates) for place in range(len(as_outputs(result)))],
        "traceable": all(each.outputs is not None for each in timed),
        "drawn": drawn,
        "largest_span": max(span(each) for one in timed for each in one.inputs if isinstance(each, torch.Tensor)),
        "dtype": str(problem.dtype).removeprefix("torch."),
        "tf32": problem.tf32,
        "tolerance": problem.tolerance,
        "shapes": [{"shape": shape, "axes": _axes(problem, shape, probes, drawn)} for shape in problem.shapes],
        "checked_shapes": [
            {"shape": shape, "axes": _axes(problem, shape, probes, drawn)}
            for shape in problem.check_shapes
            if not any(all(shape[axis] == each[axis] for axis in problem.fixed) for each in problem.shapes)
        ],
        "test_shapes": [shape for shape, _, _ in calls[:2]],
    }


def noise_floors(cases: Cases, shapes: list[Shape]) -> list[list[float]]:
    """Returns, for each shape of an export's tests, the norm of the error that the judge allows in each result.

    It is on the very inputs that the tests draw, and from PyTorch's result, with which they compare.
    """
    problem, floors = cases.problem, []
    oracle = Oracle(problem, cases, seed=0, device="cpu")
    for shape in shapes:
        with oracle.seeded("floors"):
            torch.default_generator.manual_seed(0)
            inputs = problem.make_inputs(shape, "cpu")
            expected = oracle.expect(Case(tuple(shape.items())), inputs, drops=False)
            assert not isinstance(expected, str)
            floors.append([_allowed_norm(*pair) for pair in zip(oracle.own(inputs), expected, strict=True)])
    return floors


def _allowed_norm(own: torch.Tensor, expected: Expected) -> float:
    if not own.is_floating_point():
        return 0.0
    exact, root = expected.exact.nan_to_num(0, 1, -1), math.sqrt(own.numel())
    scale = max(float(exact.norm()), expected.least_scale * root)
    relative = min(expected.budget.rms, LOST) * scale
    return relative + expected.slack * root + 3 * float((own.double().nan_to_num(0, 1, -1) - exact).norm())


def _distinct(shapes: list[Shape]) -> list[Shape]:
    return list({tuple(shape.items()): shape for shape in shapes}.values())


def _calls(problem: Problem, shapes: list[Shape]) -> list[tuple[Shape, list[Any], Any]]:
    """Calls the reference on small inputs. As in the judge, a shape at which it raises is skipped."""
    calls = []
    for shape in shapes:
        args = problem.make_inputs(shape, "cpu")
        try:
            calls.append((shape, args, problem.reference(*args)))
        except Exception:
            if shape is shapes[-1] and not calls:
                raise
    return calls


def _arguments(problem: Problem, args: list[Any]) -> list[dict[str, Any]]:
    try:
        parameters = list(inspect.signature(problem.reference).parameters.values())
    except ValueError:
        parameters = []
    parameters = [each for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    described = []
    for position, value in enumerate(args):
        name = parameters[position].name if position < len(parameters) else ""
        if not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII) or keyword.iskeyword(name):
            name = f"argument_{position}"
        tensor = isinstance(value, torch.Tensor)
        described.append(
            {
                "name": name,
                "type": _schema_type(name, value),
                "dtype": _dtype_name(value) if tensor else None,
                "rank": value.dim() if tensor else None,
            }
        )
    for argument, parameter in reversed(list(zip(described, parameters, strict=False))):
        if len(parameters) < len(args) or not _is_literal(parameter.default):
            break
        argument["default"] = repr(parameter.default)
    return described


def _is_literal(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_literal, value))
    return value is None or (type(value) in _SCALARS and repr(value) not in ("inf", "-inf", "nan"))


def _dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _schema_type(name: str, value: Any) -> str:
    if isinstance(value, torch.Tensor) or value is None:
        return "Tensor?" if value is None else "Tensor"
    parts = value if isinstance(value, tuple | list) else [value]
    kinds = {next(word for kind, word in _SCALARS.items() if isinstance(p, kind)) for p in parts if p is not None}
    kinds = {"float"} if kinds == {"float", "SymInt"} else kinds or {"SymInt"}
    if len(kinds) > 1:
        raise UserError(
            f"`{name}` is {value!r}, and a custom op takes no list of mixed types. Split it into arguments."
        )
    return kinds.pop() + ("?" if None in parts else "") + ("[]" if parts is value else "")


def _output(place: int, calls: list[tuple[Shape, list[Any], Any]], mutates: list[int]) -> dict[str, Any]:
    """Describes an output. The fake implementation uses its sizes and dtype if the reference needs real values."""
    seen = [(numbers_of(args), as_outputs(result)[place]) for _, args, result in calls]
    args, (numbers, output) = calls[0][1], seen[0]

    def size_rule(dim: int) -> tuple[str | None, int] | None:
        """Returns an output size as (the key of an argument's size or None, a constant to add), or None."""
        keys = [None, *(key for key, value in numbers.items() if type(value) is int)]
        for key in keys:
            offsets = {each.shape[dim] - (others[key] if key else 0) for others, each in seen}
            if len(offsets) == 1:
                return key, offsets.pop()
        return None

    alike = [at for at, each in enumerate(args) if isinstance(each, torch.Tensor) and each.dtype == output.dtype]
    return {
        "argument": next((position for position in mutates if args[position] is output), None),
        "dtype": _dtype_name(output),
        "dtype_of": alike[0] if alike and output.is_floating_point() else None,
        "sizes": [size_rule(dim) for dim in range(output.dim())],
    }


def _axes(problem: Problem, timed: Shape, probes: list[tuple[Shape, Numbers]], drawn: list[str]) -> dict[str, Rule]:
    """Fits a Rule to each free axis. A wrong one costs only a fall-back, since the export checks against `inputs`."""
    probes = [probe for probe in probes if all(probe[0][axis] == timed[axis] for axis in problem.fixed)]
    keys = [key for key in probes[0][1] if key not in drawn and all(type(n.get(key)) is int for _, n in probes)]
    rules: dict[str, Rule] = {}
    for multiplied in (False, True):
        for axis in (axis for axis in timed if axis not in problem.fixed and axis not in rules):
            for times, key in ((times, key) for times in (list(rules) if multiplied else [None]) for key in keys):
                points = [(shape[axis] * (shape[times] if times else 1), numbers[key]) for shape, numbers in probes]
                if line := _line(points):
                    rules[axis] = (key, *line, times)
                    break
    return rules


def _line(points: Sequence[tuple[int, int]]) -> tuple[float, float] | None:
    (x0, y0), (x1, y1) = min(points), max(points)
    if x0 == x1 or y0 == y1 or any((y - y0) * (x1 - x0) != (y1 - y0) * (x - x0) for x, y in points):
        return None
    slope = (y1 - y0) / (x1 - x0)
    return slope, y0 - slope * x0
