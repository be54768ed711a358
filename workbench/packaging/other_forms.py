"""Writes a winner as one Python file, or lays a package out as a repository for Hugging Face's `kernels`."""

import hashlib
import json
from pathlib import Path

import torch

from workbench import bundle
from workbench.errors import UserError
from workbench.judge.cases import Cases
from workbench.languages import registry
from workbench.packaging.package import Package, render
from workbench.packaging.relocation import relocate
from workbench.packaging.winner import Winner
from workbench.problems.problem import Problem
from workbench.runs import wording
from workbench.runs.writer import write_file
from workbench.text import one_line


def one_file(winner: Winner, problem: Problem) -> str:
    """Returns the kernel with its configs, and a `run` that raises for tensors unlike those that were judged."""
    source, helpers = bundle.part(winner.source)
    is_own_form = problem.task and problem.task.is_own_form(source)
    if helpers or is_own_form or registry.languages()[winner.language].carried_modules():
        raise UserError("The best kernel needs other files beside it, so it cannot be one file. Leave out --format.")
    cases, forms = Cases(problem, seed=0), []
    shapes = [*problem.shapes, *(case.shape for case in (*cases.one_per_shape, *cases.long))]
    for at, values in enumerate(
        zip(*(problem.arguments_in(cases.outline(each).inputs) for each in shapes), strict=True)
    ):
        if isinstance(first := values[0], torch.Tensor):
            sizes = [
                each[0] if len(set(each)) == 1 else None for each in zip(*(one.shape for one in values), strict=False)
            ]
            forms.append((at, str(first.dtype), sizes, all(each.is_contiguous() for each in values)))
    limits = {name: value for name in ("multiple_of", "at_least", "at_most") if (value := getattr(problem, name))}
    about = [f"Round {winner.round} of {winner.run.name}.", wording.speed(winner.result)]
    about += [
        f"`run({', '.join(problem.argument_names)})` has no fall-back. It checks dtypes, layouts and fixed sizes."
    ]
    about += [f"It does not check the problem's other limits: {limits or 'its `valid`'}."] * bool(
        limits or problem.valid
    )
    about += [f"It may destroy its arguments at {winner.result.overwrites}."] * bool(winner.result.overwrites)
    needs_allocator = "make_tensor_descriptor" in source
    lines = [one_line(each, 600) for each in about]
    return render(
        "file.py", about=lines, source=relocate(source, "kernel.py", {}), forms=forms, allocator=needs_allocator
    )


def as_a_repository(draft: Path, package: Package) -> str:
    """Moves a written package to build/, the one variant that Python code needs, and returns its new path."""
    backend = "rocm" if package.winner.run.info.gpu.vendor == "amd" else "cuda"
    variant, name = draft / "build" / f"torch-{backend}", package.name.replace("_", "-")
    variant.mkdir(parents=True)
    (draft / package.name).rename(variant / package.name)
    digest = hashlib.sha256(package.winner.source.encode()).hexdigest()[:8]
    metadata = {"name": name, "id": f"_{package.name}_{backend}_{digest}", "version": 1, "license": "unknown"}
    write_file(
        variant / "metadata.json",
        json.dumps(metadata | {"python-depends": [], "backend": {"type": backend}}, indent=2) + "\n",
    )
    write_file(variant / "__init__.py", f"from .{package.name} import *  # noqa: F403\n")
    (draft / "pyproject.toml").unlink()
    write_file(draft / "pytest.ini", f"[pytest]\npythonpath = build/torch-{backend}\n")
    return f"build/torch-{backend}/{package.name}"
