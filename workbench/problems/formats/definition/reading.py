"""Reads the JSON of definitions, workloads and solutions, and writes them as Python that needs no other file."""

import json
import pprint
import re
from pathlib import Path, PurePosixPath
from typing import Any, Literal, TypeVar

from pydantic import Field, ValidationError

from workbench import bundle
from workbench.errors import UserError
from workbench.problems.task_format import FOREIGN_LANGUAGE, Translated
from workbench.records import Record
from workbench.text import MAX_SOURCE_BYTES, one_line, read_source

MAX_WORKLOADS = 16
DESTINATION_PASSING = "takes_its_outputs"
"""The attribute that marks a solution's function as one that is given tensors for its results."""
_PYTHON = {"python", "pytorch", "triton"}
Model = TypeVar("Model", bound=Record)


class _Axis(Record):
    type: Literal["const", "var", "expr"]
    value: int | None = None
    expression: str | None = None


class _Operand(Record):
    shape: list[str] | None = None
    dtype: str
    description: str | None = None


class _Definition(Record):
    name: str
    op_type: str | None = None
    description: str | None = None
    axes: dict[str, _Axis]
    inputs: dict[str, _Operand]
    outputs: dict[str, _Operand]
    constraints: list[str] | None = None
    custom_inputs_entrypoint: str | None = None
    reference: str


class _Input(Record):
    type: Literal["random", "scalar", "safetensors", "custom"]
    value: bool | int | float | None = None
    path: str = ""
    tensor_key: str = ""


class _Workload(Record):
    axes: dict[str, int]
    inputs: dict[str, _Input] = {}


class _BuildSpec(Record):
    language: str = ""
    languages: list[str] = []
    entry_point: str = Field(pattern=r"^[^:]+::\w+$")
    destination_passing_style: bool = True


class _SourceFile(Record):
    path: str
    content: str


class _Solution(Record):
    spec: _BuildSpec
    sources: list[_SourceFile]


def _parsed(model: type[Model], text: str, where: object, kind: str) -> Model:
    try:
        data = json.loads(text)
        # FlashInfer-Bench keeps each workload inside a trace.
        return model.model_validate(data.get("workload", data) if isinstance(data, dict) else data)
    except ValidationError as error:
        first = error.errors()[0]
        cause = f"{'.'.join(map(str, first['loc']))}: {first['msg']}".lstrip(": ")
    except (ValueError, RecursionError) as error:
        cause = f"it is not JSON: {error}"
    raise UserError(f"{where} is not a {kind} ({one_line(cause)}). docs/tasks.md says what is read.")


def translate(file: Path) -> Translated:
    definition = _parsed(_Definition, read_source(file, "JSON"), file, "FlashInfer-Bench or SOL-ExecBench definition")
    place = _workloads_of(file, definition.name)
    lines = enumerate(read_source(place, "JSON Lines").split("\n"), 1)
    workloads = [
        _parsed(_Workload, line, f"{place}, line {number},", "workload") for number, line in lines if line.strip()
    ]
    variable = [name for name, axis in definition.axes.items() if axis.type == "var"]
    if missing := [name for each in workloads for name in variable if name not in each.axes]:
        raise UserError(f"A workload in {place} has no size for the axis {missing[0]!r}. Give it one.")
    by_sizes = {tuple(each.axes[name] for name in variable): each for each in reversed(workloads)}
    ordered = [by_sizes[sizes] for sizes in sorted(by_sizes) if min(sizes, default=1) > 0]
    if not ordered:
        raise UserError(f"{place} holds no workload whose sizes are all 1 or more. Add one.")
    count = min(len(ordered), MAX_WORKLOADS)
    chosen = [ordered[round(step * (len(ordered) - 1) / max(count - 1, 1))] for step in range(count)]
    records = [{"axes": each.axes, "values": _values(each, definition, place)} for each in chosen]
    fields = definition.model_dump(exclude={"reference"}, exclude_none=True)
    text = (
        f"{definition.reference.rstrip()}\n\n\nDEFINITION = {pprint.pformat(fields, width=120, sort_dicts=False)}\n\n"
        + f"# These are {count} of the {len(ordered)} distinct workloads, evenly spaced by size.\n"
        * (count < len(ordered))
        + "WORKLOADS = [\n"
        + "".join(f"    {each!r},\n" for each in records)
        + "]\n"
    )
    if len(text) > MAX_SOURCE_BYTES - 2**12:
        raise UserError(f"The integer tensors of the workloads in {place} are too long for a run to keep. Use fewer.")
    return Translated(name=re.sub(r"[^\w.-]|^\.", "_", definition.name)[:120] or "task", files={"problem.py": text})


def _workloads_of(file: Path, name: str) -> Path:
    """Finds the workloads beside a SOL-ExecBench definition, or where a FlashInfer-Bench data set keeps them."""
    file = file.absolute()
    places = [file.with_suffix(".jsonl"), file.with_name("workload.jsonl")]
    for folder in (each for each in file.parents if each.name == "definitions"):
        places += sorted((folder.parent / "workloads").rglob(f"{file.stem}.jsonl"))
    found = next(filter(Path.is_file, places), None)
    if found is None:
        raise UserError(
            f"The definition {one_line(name)} has no workloads, which give its sizes. Put workload.jsonl beside it, or "
            f"{file.stem}.jsonl under the data set's workloads/."
        )
    return found


def _values(workload: _Workload, definition: _Definition, place: Path) -> dict[str, Any]:
    """Returns the scalars and the recorded integer tensors, such as page tables. Floating-point tensors are drawn."""
    values: dict[str, Any] = {}
    for name, given in workload.inputs.items():
        operand = definition.inputs.get(name)
        if given.type == "scalar":
            values[name] = given.value
        elif given.type == "safetensors" and operand and "float" not in operand.dtype:
            values[name] = _recorded(given, place)
    return values


def _recorded(given: _Input, place: Path) -> list[Any]:
    from safetensors import SafetensorError, safe_open

    file = next(filter(Path.is_file, (folder / given.path for folder in place.parents)), None)
    if file is None:
        raise UserError(f"{place} names {one_line(given.path)}, which is missing. Download the data set's blobs too.")
    try:
        with safe_open(file, "numpy") as tensors:
            return tensors.get_tensor(given.tensor_key).tolist()
    except SafetensorError as error:
        raise UserError(f"Cannot read {file}: {one_line(str(error))}. If it is a Git LFS pointer, pull it.") from None


def read_solution(file: Path) -> str:
    solution = _parsed(_Solution, read_source(file, "JSON"), file, "FlashInfer-Bench or SOL-ExecBench solution")
    spec, sources = solution.spec, {str(PurePosixPath(each.path)): each.content for each in solution.sources}
    entry, _, function = spec.entry_point.partition("::")
    if (main := sources.get(str(PurePosixPath(entry)))) is None:
        raise UserError(f"{file} has the entry point {one_line(entry)}, which is not among its sources. Add it.")
    if foreign := sorted({spec.language, *spec.languages} - _PYTHON - {""}):
        return f"{FOREIGN_LANGUAGE} = {one_line(foreign[0], 40)!r}\n"
    main = re.sub(r"\r\n?", "\n", main.removeprefix("\ufeff")).rstrip() + "\n"
    main += f"\n\nrun = {function}\n" * (function != "run")
    main += f"\nrun.{DESTINATION_PASSING} = True\n" * spec.destination_passing_style
    folder = PurePosixPath(entry).parent
    return bundle.join(main, lambda path: sources.get(str(folder / path), sources.get(path)))
