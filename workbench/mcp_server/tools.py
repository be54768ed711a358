"""The MCP tools. Each runs one command with --json, and returns what it prints."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations
from pydantic import Field

from workbench import __version__, catalog, scratch
from workbench.errors import UserError
from workbench.languages.registry import languages
from workbench.mcp_server import commands, size_cap
from workbench.problems import locate
from workbench.records import Allow, Ir
from workbench.runs.reader import RESULTS, open_run

MOST_ROWS = 15
_JUDGING = ("start", "inspect", "check", "bench", "submit", "stop")
_BULKY = {"samples_us", "trials", "instructions", "attachments", "steps_ns"}
"""In the run's folder for whoever wants them. They would fill an agent's context."""
_READS = ToolAnnotations(read_only_hint=True, open_world_hint=False)
_RUNS_CODE = ToolAnnotations(read_only_hint=False, destructive_hint=False, open_world_hint=False)

Problem = Annotated[str, Field(description="A name that `list` gives, or the path of a problem's file or folder.")]
Run = Annotated[str, Field(description="The `run` that `start` gave, or `latest`.")]
File = Annotated[str | None, Field(description="The path of a Python file that defines `run`. Give this or `source`.")]
Source = Annotated[str | None, Field(description="The whole text of such a file.")]
Gpu = Annotated[
    str | None, Field(description="A GPU that `list` names. By default the one that is here, else an H100.")
]
Allowed = Annotated[
    list[Allow] | None, Field(description="Widens the problem's rules. Use it only if the user asks for that.")
]
Shapes = Annotated[
    list[dict[str, int]] | None, Field(description='Shapes to time in place of the problem\'s, such as [{"rows": 64}].')
]
Dtype = Annotated[str | None, Field(description="In place of the problem's: float32, float16, bfloat16, ...")]
Timeout = Annotated[float | None, Field(description="The most seconds for each candidate. By default 300.")]
Rounds = Annotated[int | None, Field(description="The run's most rounds. With it, a plateau does not end the run.")]
Out = Annotated[str | None, Field(description="The folder that holds the runs. By default results/.")]

server = MCPServer(
    "workbench",
    version=__version__,
    log_level="WARNING",
    instructions="Makes GPU kernels faster. Call `start` on a problem, read its briefing, then `submit` one changed "
    "kernel at a time, each in answer to the last feedback, until `stop_reason` is set or you `stop`. `inspect`, "
    "`check` and `bench` try a kernel without using a round, and `read` has recipes. Report every time with its "
    "`evidence`: `estimated` times come from a cost model, and are no speedup over PyTorch.",
)


@server.prompt(name="tune", description="The method for making a kernel faster with these tools.")
def method() -> str:
    return catalog.skill().read_text(encoding="utf-8-sig").split("---\n", 2)[-1]


@server.tool(name="list", annotations=_READS)
async def list_all(context: Context, out: Out = None) -> dict[str, Any]:
    """List the problems that can be tuned, the GPUs that can be targeted, and the runs so far."""
    return await _command(context, "list") | await _command(context, "runs", out=out)


@server.tool(annotations=_RUNS_CODE)
async def start(
    context: Context,
    problem: Problem,
    by: Annotated[str, Field(description="Your own name and model, for the log.")] = "a coding agent",
    language: Literal[tuple(languages())] | None = None,  # type: ignore[valid-type]
    effort: Annotated[
        Literal["quick", "normal", "thorough"] | None, Field(description="Up to 6, 20 or 60 rounds.")
    ] = None,
    start: Annotated[str | None, Field(description="The path of a kernel to begin from, if not the problem's.")] = None,
    gpu: Gpu = None,
    seed: int | None = None,
    out: Out = None,
    allow: Allowed = None,
    rounds: Rounds = None,
    shape: Shapes = None,
    dtype: Dtype = None,
    timeout: Timeout = None,
) -> dict[str, Any]:
    """Open a logged run, and judge and time its starting kernel. It may take minutes.

    Gives `run`, the `briefing` (problem, GPU, rules; read it before writing a kernel), the first `feedback`, and in
    `best.file` the kernel to copy and change.
    """
    options = {"by": by, "language": language, "effort": effort, "start": start, "gpu": gpu, "seed": seed, "out": out}
    options |= {"rounds": rounds, "dtype": dtype}
    return await _command(context, "start", problem, allow=allow, shape=shape, timeout=timeout, **options)


@server.tool(annotations=_RUNS_CODE)
async def inspect(
    context: Context,
    problem: Problem,
    file: File = None,
    source: Source = None,
    ir: Annotated[
        Ir | None, Field(description="Also give the hot loop at this stage, with your lines beside it.")
    ] = None,
    gpu: Gpu = None,
    allow: Allowed = None,
    shape: Shapes = None,
    dtype: Dtype = None,
    timeout: Timeout = None,
) -> dict[str, Any]:
    """Compile a kernel with its default config, in seconds and without judging it. Nothing is logged.

    Gives each kernel's registers and spills, its costliest `lines` with their share of the time, and `findings`.
    """
    options = {"gpu": gpu, "allow": allow, "shape": shape, "dtype": dtype, "timeout": timeout}
    with _kernel(file, source) as path:
        return await _command(context, "inspect", problem, path, ir=ir, hot=True, **options)


@server.tool(annotations=_RUNS_CODE)
async def check(
    context: Context,
    problem: Problem,
    file: File = None,
    source: Source = None,
    gpu: Gpu = None,
    allow: Allowed = None,
    shape: Shapes = None,
    dtype: Dtype = None,
    seed: int | None = None,
    timeout: Timeout = None,
) -> dict[str, Any]:
    """Compile a kernel and judge it against the reference, without timing it. Nothing is logged, and no round is used.

    Gives the `verdict`, the `reason` with the failing case and line, and each kernel's registers and spills.
    """
    options = {"gpu": gpu, "allow": allow, "shape": shape, "dtype": dtype, "seed": seed, "timeout": timeout}
    with _kernel(file, source) as path:
        return await _command(context, "check", problem, path, **options)


@server.tool(annotations=_RUNS_CODE)
async def bench(
    context: Context,
    problem: Problem,
    file: File = None,
    source: Source = None,
    gpu: Gpu = None,
    allow: Allowed = None,
    shape: Shapes = None,
    dtype: Dtype = None,
    seed: int | None = None,
    timeout: Timeout = None,
) -> dict[str, Any]:
    """Judge, search, time and profile a kernel as `submit` would. Nothing is logged, and no round is used.

    Gives the `verdict`, `time_us` with its `evidence`, the costliest `lines` and the `findings`. It may take minutes.
    """
    options = {"gpu": gpu, "allow": allow, "shape": shape, "dtype": dtype, "seed": seed, "timeout": timeout}
    with _kernel(file, source) as path:
        return await _command(context, "bench", problem, path, **options)


@server.tool(annotations=_RUNS_CODE)
async def submit(
    context: Context,
    run: Run,
    note: Annotated[
        str, Field(description="The idea in one line, then why it should be faster. It is published.")
    ] = "",
    file: File = None,
    source: Source = None,
    reopen: Annotated[bool, Field(description="Go on after a plateau. Use it only if the user asks.")] = False,
    out: Out = None,
    rounds: Rounds = None,
    notes: Annotated[
        str | None, Field(description="What you learnt that holds for other problems on this GPU too. It is kept.")
    ] = None,
) -> dict[str, Any]:
    """Judge, search, time and profile a kernel as the run's next round. It may take minutes.

    Gives the `verdict`, `time_us` with its `evidence`, whether it `improved` on the best, and the `feedback` to answer
    with the next kernel. Once `stop_reason` is set the run is over, and `best.file` is its winner.
    """
    with _kernel(file, source) as path:
        return await _command(
            context, "submit", run, path, note=note, reopen=reopen, out=out, rounds=rounds, remember=notes
        )


@server.tool(annotations=_RUNS_CODE)
async def stop(context: Context, run: Run, out: Out = None) -> dict[str, Any]:
    """Close a run that is open for submissions, once you have no more ideas. Gives its winner in `best`."""
    return await _command(context, "stop", run, out=out)


@server.tool(annotations=_READS)
async def read(
    context: Context,
    name: Annotated[
        str | None, Field(description="Such as split-k, matmul/3_persistent or tl.dot. Without it, lists the recipes.")
    ] = None,
) -> dict[str, Any]:
    """Read a recipe for a fast design, a shipped kernel, or the installed Triton's documentation of a name."""
    return await _command(context, "read", name)


@server.tool(annotations=_READS)
async def show(
    context: Context,
    run: Run,
    round: Annotated[int | None, Field(description="Give this round in full, instead of all rounds in brief.")] = None,
    sass: Annotated[
        bool, Field(description="Give the machine code and its instruction mix. A long listing is cut.")
    ] = False,
    out: Out = None,
) -> dict[str, Any]:
    """Show a run's rounds and result, or one round's plan, verdict, times and findings."""
    return await _command(context, "show", run, round, sass=sass, out=out)


@server.tool(annotations=_READS)
async def diff(
    context: Context, run: Run, a: int | None = None, b: int | None = None, out: Out = None
) -> dict[str, Any]:
    """Show the change from the start to the best kernel; that of round `a`; or that from round `a` to round `b`."""
    if a is None and b is not None:
        raise ToolError("Give `a` too, or `a` alone.")
    return await _command(context, "diff", run, a, b, out=out)


@server.tool(annotations=_READS)
async def analyze(
    context: Context,
    file: Annotated[
        str,
        Field(
            description="The path of a PyTorch trace (.json, .json.gz, or a folder of ranks), an nsys profile "
            "(.nsys-rep, .sqlite, the CSV of `nsys stats`) or an ncu profile (.ncu-rep, CSV, text)."
        ),
    ],
    against: Annotated[
        str | None, Field(description="An earlier PyTorch or nsys profile, to show what has changed since.")
    ] = None,
) -> dict[str, Any]:
    """Read a profile, and give its longest kernels and its findings, ranked by the time at stake. For a PyTorch or nsys
    profile, they say whether a kernel is the trouble at all, each with its location, fix and greatest gain."""
    result = await _command(context, "analyze", file, against=against)
    for name in result.keys() & {"kernels", "operators", "parts"}:
        if len(result[name]) > MOST_ROWS:
            result |= {name: result[name][:MOST_ROWS], f"{name}_left_out": len(result[name]) - MOST_ROWS}
    return result


@contextlib.contextmanager
def _kernel(file: str | None, source: str | None) -> Iterator[str]:
    if (file is None) == (source is None):
        raise ToolError("Give exactly one of `file` and `source`.")
    with scratch.Folder() as folder:
        path = Path(folder, "kernel.py")
        path.write_text(source or "", encoding="utf-8", errors="replace")
        yield str(path) if file is None else file


async def _command(context: Context, name: str, *arguments: object, **options: Any) -> dict[str, Any]:
    given = [
        (option, ",".join(f"{axis}={size}" for axis, size in value.items()) if isinstance(value, dict) else value)
        for option, values in options.items()
        for value in (values if isinstance(values, list) else [values])
        if value is not None and value is not False
    ]
    words = [name, *(f"--{option}" if value is True else f"--{option}={value}" for option, value in given)]
    words += ["--json", "--", *(str(each) for each in arguments if each is not None)]
    problem = (
        _problem_of(name, str(arguments[0]), options.get("out")) if name in _JUDGING or options.get("sass") else None
    )
    status, answer, last_message = await commands.run(context, words, problem)
    try:
        result = json.loads(answer, object_hook=None if options.get("sass") else _without_bulk)
    except ValueError:
        raise ToolError(last_message or "The command ended without an answer.") from None
    if status == 2:
        raise ToolError(result["reason"])
    return size_cap.fitted(result)


def _problem_of(command: str, argument: str, out: str | None) -> str:
    """Returns the name under which a warm process is kept. A wrong guess costs only time."""
    with contextlib.suppress(UserError, OSError, ValueError):
        if command in ("submit", "stop", "show"):
            return open_run(argument, out or RESULTS).info.problem
        return locate.name_of(locate.locate(argument))
    return argument


def _without_bulk(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name not in _BULKY or not isinstance(value, list | dict)}
