"""The tools that a model has within a round. Each class is a tool's arguments, and its docstring is for the model."""

import inspect
import json
from typing import Any

from pydantic import ConfigDict, Field, ValidationError

from workbench.agents.conversation import ToolCall
from workbench.errors import UserError
from workbench.records import Ir, Record
from workbench.text import one_line


class Tool(Record):
    model_config = ConfigDict(extra="forbid")


class WriteTool(Tool):
    """Replace the working file. For a small change, `edit` is cheaper."""

    source: str = Field(description="The whole Python file, which defines `run`.")


class EditTool(Tool):
    """Replace one piece of the working file."""

    old: str = Field(min_length=1, description="Text that occurs exactly once, with its indentation.")
    new: str


class InspectTool(Tool):
    """Compile the working file, in seconds and without judging it. Gives registers, spills, the costliest lines and
    findings. With `ir`, it also gives the hot loop at that stage, with your lines beside it."""

    ir: Ir | None = Field(None, description="ttgir has the layouts, and sass the machine code.")


class CheckTool(Tool):
    """Judge the working file against the reference. A failure names the smallest failing case and your line."""


class BenchTool(Tool):
    """Judge the working file, search its SPACE, time it and profile it, as `submit` would. It may take minutes."""


class ReadTool(Tool):
    """Read a recipe (`split-k`), a shipped kernel (`matmul/3_persistent`), an earlier round (`round 3`), the working
    file (`kernel.py`), or the installed Triton's documentation of a name (`tl.dot`)."""

    name: str


class SubmitTool(Tool):
    """End the round, with the working file as its kernel."""

    idea: str = Field(description="The change in a few words, and then why it should be faster.")
    notes: str | None = Field(
        None, description="What you learnt about this GPU or compiler that holds for other problems too. It is kept."
    )


TOOLS: dict[str, type[Tool]] = {kind.__name__.removesuffix("Tool").lower(): kind for kind in Tool.__subclasses__()}


def schemas() -> list[tuple[str, str, dict[str, Any]]]:
    """Returns each tool's name, description and JSON schema, in the plain subset that every server takes."""

    def plain(field: dict[str, Any]) -> dict[str, Any]:
        field = field | field.get("anyOf", [{}])[0]
        return {key: field[key] for key in ("type", "enum", "description") if key in field}

    found = []
    for name, kind in TOOLS.items():
        schema = kind.model_json_schema()
        properties = {argument: plain(field) for argument, field in schema["properties"].items()}
        parameters = {"type": "object", "properties": properties, "required": schema.get("required", [])}
        found.append((name, one_line(inspect.getdoc(kind) or "", 1000), parameters))
    return found


def parse(call: ToolCall) -> Tool:
    """Returns a call's arguments. Raises UserError with words for the model."""
    if call.name not in TOOLS:
        raise UserError(f"There is no tool {one_line(call.name, 40)!r}. The tools are: {', '.join(TOOLS)}.")
    try:
        return TOOLS[call.name].model_validate_json(call.arguments.strip() or "{}")
    except ValidationError as error:
        mistakes = (" ".join([*map(str, each["loc"]), each["msg"]]) for each in error.errors())
        arguments = ", ".join(TOOLS[call.name].model_fields) or "no arguments"
        raise UserError(f"{one_line('; '.join(mistakes), 300)}. `{call.name}` takes {arguments}.") from None


def arguments_of(call: ToolCall) -> dict[str, Any]:
    """Returns a call's arguments for sending back to the API. Broken JSON, which servers refuse, becomes none."""
    try:
        return found if isinstance(found := json.loads(call.arguments), dict) else {}
    except (ValueError, RecursionError):
        return {}
