"""Writes an exported package's README: the arguments that the kernel takes, and its measured or estimated speed."""

from typing import Any

import torch

from workbench.packaging import size_limits
from workbench.packaging.package import Package, render
from workbench.pages.markdown import markdown_table
from workbench.problems.outline import outline
from workbench.records import keeps_libraries
from workbench.runs import wording
from workbench.text import format_shape, format_time


def operator_table(rows: list[dict[str, Any]]) -> wording.Table:
    def cells(row: dict[str, Any]) -> list[str]:
        low, high = row["speedup_interval"]
        times = [format_time(row["op_us"]), format_time(row["reference_us"])]
        used = "reference" if row["speedup"] < 1 else "kernel"
        return [
            format_shape(row["shape"]),
            row["mode"],
            *times,
            f"{row['speedup']:.2f}x ({low:.2f} to {high:.2f})",
            used,
        ]

    return ["shape", "mode", "operator", "reference", "vs reference", "used"], [cells(row) for row in rows]


def readme(package: Package, measured: dict[str, Any], why_unmeasured: str, home: str) -> str:
    """`home` is the path of the importable folder within the export."""
    winner, problem, spec = package.winner, package.problem, package.spec
    info, first = winner.run.info, winner.run.first_passing
    versions = ", ".join(f"{name} {version}" for name, version in info.versions.items())
    return render(
        "README.md",
        **package.values,
        home=home,
        is_hub=home != package.name,
        written=", ".join(f"`{spec['arguments'][position]['name']}`" for position in spec["mutates"]),
        first_shape=format_shape(problem.shapes[0]),
        argument_table=markdown_table(_arguments(package)),
        axes=_axes(package),
        limits="; ".join(map(size_limits.in_words, spec["limits"])),
        rules=wording.rules(winner.result.allow),
        calls_pytorch=keeps_libraries(winner.result.allow) and winner.result.own_share != 1,
        destroyed=", ".join(
            f"`{each['name']}`"
            for at, each in enumerate(spec["arguments"])
            if at in spec["overwrites"] + spec["buffers"]
        ),
        result=winner.result,
        speed=wording.speed(
            winner.result, f"round {first.number}" if first and first.number else "the starting kernel"
        ),
        shapes_table=markdown_table(wording.shapes_table(winner.result)),
        measured={gpu: markdown_table(operator_table(each["rows"])) for gpu, each in measured.items()},
        why_unmeasured=why_unmeasured,
        lost="; ".join(f"{format_shape(row['shape'])} ({row['mode']})" for row in package.lost_in_the_run),
        origin=f"Round {winner.round} of the run {winner.run.folder.resolve().name}, whose agent was "
        f"{winner.run.agent_description}. Versions: {versions}. The problem's SHA-256 is {info.problem_sha256}.",
    )


def _arguments(package: Package) -> wording.Table:
    def described(position: int, value: Any) -> str:
        if not isinstance(value, torch.Tensor):
            return "any value" if str(position) in package.spec["drawn"] else f"only {value!r}"
        layout = "contiguous" if value.is_contiguous() else f"with the strides {value.stride()}"
        return f"{str(value.dtype).removeprefix('torch.')}, {' x '.join(map(str, value.shape)) or 'no axes'}, {layout}"

    values = outline(package.problem, package.problem.shapes[0]).inputs
    named = enumerate(zip(package.spec["arguments"], values, strict=False))
    return ["argument", "takes"], [[argument["name"], described(at, value)] for at, (argument, value) in named]


def _axes(package: Package) -> str:
    problem, read = package.problem, package.spec["shapes"][0]["axes"]

    def rule(axis: str) -> str:
        if axis not in read:
            return " or ".join(map(str, sorted({shape[axis] for shape in (*problem.shapes, *problem.check_shapes)})))
        unit, least = problem.multiple_of.get(axis, 1), problem.at_least.get(axis, 1)
        most = f" up to {problem.at_most[axis]}" if axis in problem.at_most else ""
        return ("any size" if unit == 1 else f"any multiple of {unit}") + f" from {least}" * (least > 1) + most

    rules = "; ".join(f"{axis} may be {rule(axis)}" for axis in problem.shapes[0])
    return f"Of the axes, {rules}{', where the function valid in the problem agrees' if problem.valid else ''}."
