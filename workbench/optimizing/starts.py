"""Finds a kernel that already computes a region: an earlier run's winner, or one in kernels/."""

import ast
import contextlib
from collections.abc import Iterator
from pathlib import Path

import torch

from workbench import bundle, catalog
from workbench.errors import UserError
from workbench.languages import registry
from workbench.optimizing.regions import Region
from workbench.problems.load import load_file
from workbench.problems.problem import as_outputs
from workbench.runs.reader import Run, run_folders
from workbench.text import read_source

MOST_EARLIER_RUNS = 40
SMALL_SIZE = 8


def candidates(region: Region, out: Path) -> Iterator[tuple[str, Path]]:
    """Yields the origin and the file of each kernel whose problem's reference agrees with the region's on one input.

    That only saves the judge's time. The judge decides.
    """
    for origin, problem, kernel in _known(out):
        with contextlib.suppress(Exception):  # Most problems take other arguments.
            if _takes(problem, len(region.arguments) + len(region.numbers)) and _agrees(region, problem):
                is_triton = registry.language_of(kernel) == registry.DEFAULT
                yield from [(origin, kernel)] * (is_triton and not bundle.part(bundle.read(kernel))[1])


def _known(out: Path) -> Iterator[tuple[str, Path, Path]]:
    for folder in reversed(run_folders(out)[-MOST_EARLIER_RUNS:]):
        with contextlib.suppress(UserError):
            # A run that never improved on its start has nothing that the start's own origin lacks.
            if (run := Run(folder)).best and run.best.number:
                yield f"the run {run.name}", folder / "problem" / "problem.py", run.file(run.best.number, "kernel.py")
    for name, problem in catalog.problems().items():
        if kernels := registry.variants_of(problem, registry.DEFAULT) or [*filter(None, [registry.start_of(problem)])]:
            yield f"kernels/{name}", problem, kernels[-1]


def _takes(problem: Path, count: int) -> bool:
    functions = (each for each in ast.parse(read_source(problem)).body if isinstance(each, ast.FunctionDef))
    return any(each.name == "reference" and len(each.args.args) == count for each in functions)


def _agrees(region: Region, file: Path) -> bool:
    problem, (shape, _) = load_file(file.resolve()), region.shapes[0]
    if region.backward and not problem.backward:
        return False
    small = {
        axis: size if axis in region.fixed and not region.allows_library else SMALL_SIZE for axis, size in shape.items()
    }
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        tensors = region.examples(small, "cpu")
        ours, theirs = region.results_for(tensors), as_outputs(problem.reference(*tensors, *region.numbers.values()))
    return all(
        one.shape == other.shape and (one - other).float().norm() <= 0.03 * one.float().norm()
        for one, other in zip(ours, theirs, strict=True)
    )
