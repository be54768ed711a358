"""`workbench.export` writes a run's best kernel as a package that does not need the workbench."""

import contextlib
import json
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from workbench import processes, scratch
from workbench.errors import UserError
from workbench.evaluation.local_executor import LocalExecutor
from workbench.hardware.detect import device_uuid
from workbench.harness.fork_server import child_environment
from workbench.harness.gpu_lock import GpuLock
from workbench.packaging.winner import Winner, winner_of
from workbench.problems.task_format import TaskFormat, formats
from workbench.records import Progress, quiet
from workbench.runs import wording
from workbench.runs.reader import Run, open_run
from workbench.runs.writer import write_file
from workbench.text import one_line, publishable

if TYPE_CHECKING:
    from workbench.problems.problem import Problem

MEASURING_S = 1200
_WITHOUT_WORKBENCH = "import importlib, runpy, sys; sys.modules['workbench'] = None; sys.path.insert(0, '.'); "


@dataclass(frozen=True)
class Export:
    winner: Winner = field(repr=False)
    path: Path
    """The package's folder, or the solution's file."""
    package: str | None = None
    function: str | None = None
    measured: dict[str, Any] = field(default_factory=dict)
    """The timings of the operator and its reference, host overhead included, by the GPU's name."""
    why_unmeasured: str = ""


def export(
    run: Run | str | Path,
    out: str | Path,
    *,
    format: str = "package",
    name: str | None = None,
    measure: bool = True,
    progress: Progress = quiet,
) -> Export:
    """Writes a run's winner in a form that does not need the workbench.

    Args:
        run: A Run, its folder, its name under results/, or `latest`.
        out: The folder to write to. For a package it must be new or empty.
        format: `package`; `hub`, the same laid out for Hugging Face's `kernels`; `file`, one Python file; or
            `kernelbench`, `gpumode` or `solution` for a solution in the task's own form.
        name: The name of the package or the file. By default it comes from the problem.
        measure: Whether to time the operator against PyTorch, if there is a GPU. That decides its fall-backs.
        progress: Is called with the current step.

    Raises:
        UserError: The run has no winner, was edited, or cannot be written there.
    """
    known = {each.export_name: each for each in formats().values() if each.export_name}
    if format not in (names := ("package", "file", "hub", *sorted(known))):
        raise UserError(f"There is no format {format!r}. The formats are {', '.join(names)}.")
    is_package = format in ("package", "hub")
    winner, out = winner_of(_opened(run)), Path(out)
    if out.exists() and not out.is_dir():
        raise UserError(f"{out} is a file, and is left as it is. Give a folder as --out.")
    scratch.clear(out)
    if is_package and out.exists() and any(out.iterdir()):
        raise UserError(f"{out} is not empty, and is left as it is. Remove it, or give a new folder as --out.")

    progress("reading the problem")
    with LocalExecutor.a_server() if is_package else contextlib.nullcontext() as server:
        from workbench.packaging import other_forms
        from workbench.packaging import package as packages
        from workbench.packaging.package_readme import readme
        from workbench.problems.load import load_file  # PyTorch is imported only once the arguments are good.

        if name is not None:
            packages.check_package_name(name)
        problem = load_file((winner.run.folder / "problem" / "problem.py").resolve())
        if format == "file":
            stem = name or packages.function_name(winner.run.info.problem)
            file = _new_file(out if out.suffix == ".py" else out / f"{stem}.py")
            write_file(file, other_forms.one_file(winner, problem))
            return Export(winner, file)
        if server is None:
            return Export(winner, _write_solution(winner, problem, known[format], out, name))
        package = packages.Package(winner, problem, name and name.lower() if format == "hub" else name, server)
    files = package.files()
    out.resolve().parent.mkdir(parents=True, exist_ok=True)
    with scratch.Folder(out if out.exists() else out.resolve().parent) as draft:
        for path, text in files.items():
            write_file(draft / path, text)
        why_unmeasured = _measure(draft, package.name, progress) if measure else "Measuring was switched off."
        if why_unmeasured:
            progress("importing the package without the workbench")
            _check_import(draft, package.name)
        measured = json.loads((draft / package.name / "measured.json").read_text())["gpus"]
        home = other_forms.as_a_repository(draft, package) if format == "hub" else package.name
        write_file(draft / "README.md", readme(package, measured, why_unmeasured, home))
        out.mkdir(exist_ok=True)
        for entry in draft.iterdir():
            entry.rename(out / entry.name)
    return Export(winner, out, package.name, package.function, measured, why_unmeasured)


def _write_solution(winner: Winner, problem: "Problem", task_format: TaskFormat, out: Path, name: str | None) -> Path:
    if problem.task is None or formats()[problem.task.recipe.format] is not task_format:
        raise UserError(f"{winner.run.folder} is not a run of a {task_format.title} task. Leave out --format.")
    about = [f"Round {winner.round} of {one_line(winner.run.name)}.", one_line(wording.speed(winner.result), 400)]
    file = _new_file(out / f"{name or winner.run.info.problem.replace('/', '_')}{task_format.suffix}")
    write_file(file, problem.task.solution(winner.source, about))
    return file


def _new_file(file: Path) -> Path:
    if file.exists():
        raise UserError(f"{file} exists, and is left as it is. Remove it, or give another --out or --name.")
    return file


def _opened(run: Run | str | Path) -> Run:
    """Opens the run. The error drops its advice about --out, which for `export` is not the folder of the runs."""
    try:
        return run if isinstance(run, Run) else open_run(run)
    except UserError as error:
        raise UserError(str(error).replace("for another folder, add --out DIR", "or give a run's folder")) from None


def _check_import(draft: Path, package: str) -> None:
    if failure := _python(draft, f"importlib.import_module('{package}.kernel')"):
        raise UserError(f"The package does not import without the workbench, so nothing was written: {failure}")


def _measure(draft: Path, package: str, progress: Progress) -> str:
    """Times the draft package on the GPU. Returns why nothing was measured, or an empty string on success."""
    import torch

    if not torch.cuda.is_available():
        return "No usable GPU was present at export."
    progress("measuring the operator against PyTorch, host overhead included")
    with GpuLock(device_uuid()):
        failure = _python(draft, f"runpy.run_module('{package}.measure', run_name='__main__')")
    return failure and f"Measuring at export failed: {failure.rstrip('.')}."


def _python(folder: Path, statement: str) -> str:
    """Runs a statement in a process without API keys, as the judge does. Returns its error, or an empty string."""
    command = [sys.executable, "-B", "-c", _WITHOUT_WORKBENCH + statement]
    done = processes.run(command, MEASURING_S, cwd=folder, env=child_environment())
    if done.status is None:
        return f"it took over {MEASURING_S} seconds"
    lines = done.stderr.strip().split("\n")
    # An exception's message may have several lines, which follow the last line of its traceback.
    start = max((number + 1 for number, line in enumerate(lines) if line.startswith("  File ")), default=len(lines) - 1)
    message = " ".join(line for line in lines[start:] if not line.startswith(" "))
    return one_line(publishable(message or f"exit status {done.status}"), 300) if done.status else ""
