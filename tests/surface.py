"""Lists what programs may rely on: exported names and their arguments, flags, JSON fields and MCP tools.

At a release, run `python tests/surface.py` to add the new entries to tests/fixtures/released-surface.txt.
"""

import asyncio
import dataclasses
import inspect
import json
import tempfile
from pathlib import Path

import typer
from typer.testing import CliRunner

import workbench
from workbench import errors, search
from workbench.cli.app import app
from workbench.mcp_server.tools import server
from workbench.packaging.export import Export
from workbench.profiling.ncu import analysis as ncu
from workbench.profiling.recording.recorder import Recorder
from workbench.profiling.timeline import analysis as timeline
from workbench.records import Evaluation
from workbench.replay.results import Replay
from workbench.runs.schema import EVENT, RunInfo, Settings
from workbench.tuning.interactive import Turn

FIXTURES = Path(__file__).parent / "fixtures"
RELEASED = FIXTURES / "released-surface.txt"
RUN = FIXTURES / "run-format-1"
RECORDS = {
    "evaluation": Evaluation,
    "run.json": RunInfo,
    "replay": Replay,
    "ncu analysis": ncu.NcuAnalysis,
    "timeline analysis": timeline.TimelineAnalysis,
}
_KEYED_BY_DATA = ("config", "shape", "instructions", "counters", "values", "versions", "sizes_reached", "timed_sizes")


def _arguments(name, function):
    """A positional argument keeps its place, and an optional one its default."""
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        default = each.default if isinstance(each.default, bool | int | float | str | None) else "..."
        where = f" at {place}" if each.kind == each.POSITIONAL_OR_KEYWORD else ""
        yield f"python {name}({each.name}{where}{'' if each.default is each.empty else f' = {default!r}'})"


def _members(name, value):
    kind = value if inspect.isclass(value) else type(value)
    fields = [each.name for each in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    for member in {*dir(value), *fields}:
        if not member.startswith("_"):
            yield f"python {name}.{member}"
            if inspect.isfunction(method := getattr(kind, member, None)):
                yield from _arguments(f"{name}.{member}", method)


def python():
    for name, value in {
        **{name: getattr(workbench, name) for name in workbench.__all__},
        "search.minimize": search.minimize,
    }.items():
        yield from _arguments(name, value)
    classes = {each.__name__: each for each in (workbench.CudaKernel, workbench.Problem, Export, Turn, Recorder)}
    for name, value in (classes | {"Run": workbench.open_run(RUN)}).items():
        yield from _members(name, value)
    yield from (f"python tune(**{name})" for name in Settings.model_fields)
    yield from (f"python errors.{name}" for name, value in vars(errors).items() if inspect.isclass(value))
    yield from (f"python Run.to_frame()[{column!r}]" for column in workbench.open_run(RUN).to_frame().columns)


def flags():
    for name, command in typer.main.get_command(app).commands.items():
        yield f"command {name}"
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        yield from (f"command {name} argument {place}" for place in range(len(arguments)))
        for each in command.params:
            words = [] if each in arguments else [*each.opts, *each.secondary_opts]
            yield from (f"command {name} {word}" for word in words)
            yield from (f"command {name} requires {word}" for word in words if each.required)


def _schema_fields(schema, definitions, path):
    schema = definitions[schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema
    for name, field in schema.get("properties", {}).items():
        yield f"{path}.{name}"
        if name not in ("then", "now"):  # A replay's evaluations, which are listed by themselves.
            yield from _schema_fields(field, definitions, f"{path}.{name}")
    yield from (f"{path} may be {value}" for value in schema.get("enum", []))
    for part in [
        *schema.get("anyOf", []),
        *schema.get("oneOf", []),
        schema.get("items"),
        schema.get("additionalProperties"),
    ]:
        if isinstance(part, dict):
            yield from _schema_fields(part, definitions, path)


def _printed_fields(value, path):
    for name, each in value.items() if isinstance(value, dict) else []:
        yield f"{path}.{name}"
        if name not in (*_KEYED_BY_DATA, "evaluation"):
            yield from _printed_fields(each, f"{path}.{name}")
    for each in value if isinstance(value, list) else []:
        yield from _printed_fields(each, path)


def json_fields():
    schemas = {name: record.model_json_schema(mode="serialization") for name, record in RECORDS.items()}
    for name, schema in (schemas | {"log.jsonl": EVENT.json_schema()}).items():
        yield from _schema_fields(schema, schema.get("$defs", {}), f"json {name}")
    yield from _printed_fields(workbench.open_run(RUN).summary(), "json tune")
    with tempfile.TemporaryDirectory() as folder:
        for name, words in {
            "list": ["list"],
            "runs": ["runs", "--out", FIXTURES],
            "show": ["show", RUN],
            "show ROUND": ["show", RUN, 3],
            "show --sass": ["show", RUN, "--sass"],
            "diff": ["diff", RUN],
            "new": ["new", Path(folder, "new")],
        }.items():
            printed = CliRunner().invoke(app, [*map(str, words), "--json"], catch_exceptions=False).stdout
            yield from _printed_fields(json.loads(printed), f"json {name}")


def mcp_tools():
    for tool in asyncio.run(server.list_tools()):
        yield f"mcp {tool.name}"
        yield from _schema_fields(tool.input_schema, {}, f"mcp {tool.name}")
        yield from (f"mcp {tool.name} requires {name}" for name in tool.input_schema.get("required", []))


def today():
    return {*python(), *flags(), *json_fields(), *mcp_tools()}


if __name__ == "__main__":
    earlier = RELEASED.read_text().splitlines() if RELEASED.exists() else []
    RELEASED.write_text("\n".join(sorted({*earlier, *today()})) + "\n")
