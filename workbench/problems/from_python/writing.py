"""`workbench.write_problem` writes a self-contained problem file for a function, a module or a Problem."""

import copy
import dataclasses
import inspect
import keyword
import re
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from workbench.errors import ProblemError, UserError
from workbench.problems.formats.kernelbench.model import state_of
from workbench.problems.from_python.axes import InferredAxes, find_axes
from workbench.problems.from_python.drawing import Drawing
from workbench.problems.from_python.source import FunctionSource, NoSource
from workbench.problems.from_python.tracing import trace
from workbench.problems.outline import Meter
from workbench.problems.problem import Problem, as_outputs
from workbench.text import one_line

FIELDS = ("allow", "backward", "baselines", "cache", "fixed", "keep", "tf32", "tolerance")
"""The fields of a Problem that cannot be inferred from example inputs, and that the caller may give."""


def write_problem(function: Any, example_inputs: Any = None, folder: str | Path | None = None, **fields: Any) -> Path:
    """Writes a self-contained problem.py, and returns its path.

    Args:
        function: A function, a module or a Problem. A module's parameters and buffers become the last arguments.
        example_inputs: A tensor or a tuple of arguments, which give the timed shape. A Problem takes none.
        folder: The folder to write to, which must not hold a problem.py. By default it is named after the function.
        **fields: Any of the Problem fields `allow`, `backward`, `baselines`, `cache`, `fixed`, `keep`, `tf32` and
            `tolerance`. `library` is allowed if the function calls one, unless `allow` is empty.
    """
    if unknown := sorted(fields.keys() - set(FIELDS)):
        raise UserError(f"Unknown field {unknown[0]!r}. With example inputs, the fields are: {', '.join(FIELDS)}.")
    file = Path(folder or name_of(function)) / "problem.py"
    if file.exists():
        raise UserError(f"{file} exists, and is left as it is. Give another folder.")
    try:
        if not isinstance(function, Problem):
            with torch.random.fork_rng(devices=[]):
                text = _from_examples(function, example_inputs, fields)
        elif example_inputs is not None or fields:
            raise UserError("A Problem has its own inputs and fields. Give it alone.")
        else:
            text = _from_problem(function)
    except NoSource as error:
        raise UserError(
            f"{name_of(function)} cannot be written down: {error}. Or write a problem file, with `workbench new NAME`."
        ) from None
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text, "utf-8")
    return file


def name_of(function: Any) -> str:
    function = function.reference if isinstance(function, Problem) else getattr(function, "func", function)
    name = getattr(function, "__name__", type(function).__name__)
    return name if name.isidentifier() else "function"


def _from_problem(problem: Problem) -> str:
    source = FunctionSource("problem", "Problem")
    fields = {}
    for each in dataclasses.fields(problem):
        default = each.default_factory() if callable(each.default_factory) else each.default
        if each.init and (value := getattr(problem, each.name)) != default:
            fields[each.name] = source.expression(value)
    return _file(name_of(problem), source, fields)


def _file(summary: str, source: FunctionSource, fields: dict[str, str]) -> str:
    lines = "".join(f"    {name}={value},\n" for name, value in fields.items())
    return f'"""{summary}"""\n\n{source.text}\n\n\nproblem = Problem(\n{lines})\n'


def _from_examples(function: Callable[..., Any], example_inputs: Any, fields: dict[str, Any]) -> str:
    owner = getattr(function, "__self__", function)
    state = state_of(owner) if isinstance(owner, torch.nn.Module) else {}
    given = _checked(function, example_inputs)
    names = _names(function, len(given), list(state))
    examples = dict(zip(names, [*given, *state.values()], strict=True))

    def original(*arguments: Any) -> Any:
        swapped = dict(zip(map(id, state.values()), arguments[len(given) :], strict=True))
        return (copy.deepcopy(function, swapped) if state else function)(*arguments[: len(given)])

    source, used = FunctionSource("inputs", "problem", "Problem"), names
    try:
        if not inspect.isfunction(function):
            raise NoSource
        reference, origin = source.expression(function), ""
    except NoSource:
        source, reference, origin = (
            FunctionSource("inputs", "problem", "Problem"),
            "reference",
            ", traced with torch.fx",
        )
        try:
            used = trace(original, examples, names[len(given) :], source)
        except NoSource:
            raise
        except Exception as error:
            raise NoSource(f"torch.fx cannot trace it ({_blamed(error)})") from error

    arguments = {name: examples[name] for name in used}
    axes = find_axes(eval(reference, _defined_by(source.text)), arguments)
    keep = [used[each] if each in range(len(used)) else each for each in _listed(fields, "keep")]
    for field, values, known in (("keep", keep, used), ("fixed", _listed(fields, "fixed"), axes.sizes)):
        if unknown := [each for each in values if each not in known]:
            raise UserError(f"`{field}` names {unknown[0]!r}. It may name: {', '.join(known)}.")
    axes.fixed = list(dict.fromkeys([*axes.fixed, *_listed(fields, "fixed")]))
    drawing = Drawing(arguments, axes, keep, source)
    source.add(drawing.text)

    names_in_file = _defined_by(source.text)
    drawn = names_in_file["inputs"](**_small(axes), dtype=drawing.dtype, device="cpu")
    spare = {name: each.cpu() for name, each in examples.items() if name not in used}
    written = _compare(
        lambda *values: original(*(examples | spare | dict(zip(used, values, strict=True))).values()),
        eval(reference, names_in_file),
        drawn,
        backward=bool(fields.get("backward")),
    )
    with Meter() as meter, torch.no_grad():
        eval(reference, names_in_file)(*copy.deepcopy(list(drawn)))
    found = {
        "shapes": [axes.sizes],
        "dtype": drawing.dtype,
        "fixed": axes.fixed,
        "multiple_of": axes.multiple_of,
        "at_least": axes.at_least,
        "keep": [used.index(name) for name in drawing.keep],
        "mutates": written,
        "allow": list(dict.fromkeys([*_listed(fields, "allow"), *["library"] * (meter.flops > 0)]))
        if fields.get("allow", True)
        else [],
    }
    texts = {name: source.expression(value) for name, value in (fields | found).items() if value not in ([], {})}
    summary = f"{name_of(function)}{origin}, with inputs like its examples."
    return _file(summary, source, {"reference": reference, "inputs": "inputs", **texts})


def _listed(fields: dict[str, Any], name: str) -> list[Any]:
    value = fields.get(name, ())
    return [value] if isinstance(value, str) else list(value)


def _checked(function: Any, example_inputs: Any) -> list[Any]:
    given = [example_inputs] if isinstance(example_inputs, torch.Tensor) else example_inputs
    if not callable(function) or inspect.isclass(function):
        raise UserError(
            f"Give a function, a module, a Problem or a problem's path, not {one_line(repr(function), 60)}."
        )
    if not isinstance(given, tuple | list) or not any(isinstance(each, torch.Tensor) for each in given):
        raise UserError(
            "Give the example inputs as a tuple with a tensor in it, as in workbench.tune(function, (x, weight)). "
            "For keyword arguments, use functools.partial."
        )
    for position, value in enumerate(given):
        if isinstance(value, torch.Tensor):
            plain = value.layout == torch.strided and not (value.is_complex() or value.is_nested) and value.numel() > 0
        else:
            parts = value if isinstance(value, tuple | list) else [value]
            plain = all(part is None or type(part) in (bool, int, float, str) for part in parts)
        if not plain:
            raise UserError(
                f"Example input {position} must be a plain Python value, or a dense, real, non-empty tensor."
            )
    return list(given)


def _names(function: Any, count: int, state: list[str]) -> list[str]:
    try:
        parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
        given = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    except ValueError:
        given = []
    names: list[str] = []
    for wanted in (*given[:count], *("x" for _ in range(len(given), count)), *state):
        stem = name = re.sub(r"^(?=\d)", "layer_", re.sub(r"\W", "_", wanted, flags=re.ASCII))
        while name in names or keyword.iskeyword(name) or name in ("self", "torch"):
            name = f"{stem}{len(names)}" if name == stem else f"{name}_"
        names.append(name)
    return names


def _defined_by(text: str) -> dict[str, Any]:
    names: dict[str, Any] = {"__name__": "workbench_problem"}
    exec(compile(text, "problem.py", "exec"), names)
    return names


def _small(axes: InferredAxes) -> dict[str, int]:
    return {
        axis: size
        if axis in axes.fixed
        else min(size, max(axes.at_least.get(axis, 1), (5 + 2 * place) * axes.multiple_of.get(axis, 1)))
        for place, (axis, size) in enumerate(axes.sizes.items())
    }


def _compare(
    original: Callable[..., Any], written: Callable[..., Any], drawn: Sequence[Any], *, backward: bool
) -> list[int]:
    """Checks the written reference against the original. Returns the positions of the arguments that they mutate."""

    def results(function: Callable[..., Any]) -> tuple[list[Any], list[torch.Tensor]]:
        arguments = copy.deepcopy(list(drawn))
        floats = [each for each in arguments if isinstance(each, torch.Tensor) and each.is_floating_point()]
        learned = [each.requires_grad_() for each in floats if backward]
        # A leaf that needs a gradient cannot be written in place.
        arguments = [each.clone() if isinstance(each, torch.Tensor) else each for each in arguments]
        torch.default_generator.manual_seed(0)
        outputs = as_outputs(function(*arguments))
        if learned:
            total = sum(each.square().sum() for each in outputs if each.requires_grad)
            outputs += torch.autograd.grad(total, learned, materialize_grads=True)  # type: ignore[arg-type]
        return arguments, outputs

    try:
        theirs = results(original)
    except Exception as error:
        raise ProblemError(
            f"The function fails on small CPU inputs like the examples: {_blamed(error)}. If it needs the examples' "
            "sizes or values, name them in `fixed` (as in x_0, for axis 0 of x) or `keep`, or write a problem file."
        ) from error
    try:
        pairs = zip(*([*arguments, *outputs] for arguments, outputs in (results(written), theirs)), strict=True)
        same = all(_equal(*pair) for pair in pairs)
    except Exception:
        same = False
    if not same:
        raise NoSource("its text gives other results than it does. Give a plain function of tensors")
    return [position for position, pair in enumerate(zip(drawn, theirs[0], strict=True)) if not _equal(*pair)]


def _equal(one: Any, other: Any) -> bool:
    if not isinstance(one, torch.Tensor):
        return True
    alike = (one.shape, one.dtype) == (other.shape, other.dtype)
    return alike and torch.allclose(one.double(), other.double(), rtol=1e-12, atol=0, equal_nan=True)


def _blamed(error: Exception) -> str:
    ours = tuple(str(Path(each).parent) for each in (torch.__file__, Path(__file__).parents[1]))
    frames = [each for each in traceback.extract_tb(error.__traceback__) if not each.filename.startswith(ours)]
    place = f", in `{frames[-1].line}`" if frames and frames[-1].line else ""
    return f"{type(error).__name__}: {one_line(str(error)).rstrip('.')}{place}"
