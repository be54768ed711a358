"""Does one step of `gpu-check`: `python -m workbench.diagnostics.step NAME OUT`. It exits with 0 if the step passed."""

import math
import re
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path

from workbench import catalog, processes
from workbench.diagnostics import plan, tables, timer_test
from workbench.diagnostics.gpu_check import NOTE, folder_of
from workbench.diagnostics.plan import Step
from workbench.errors import UserError
from workbench.evaluation.evaluator import Evaluator
from workbench.harness.fork_server import ForkServer
from workbench.languages import registry
from workbench.records import Shape
from workbench.runs import edits, environment, wording
from workbench.runs.reader import Run, run_folders
from workbench.runs.writer import write_file
from workbench.text import read_source

KERNEL_TIMEOUT_S = 120
_STARTED = time.monotonic()


def _say(message: str) -> None:
    """Prints a message with the elapsed seconds, so that the log shows where a step's time went."""
    print(f"{time.monotonic() - _STARTED:6.1f} s  {message}")


def _middle_shape(file: Path) -> Shape:
    from workbench.problems.load import load_file

    shapes = load_file(file).shapes
    return shapes[(len(shapes) - 1) // 2]


def _timer(step: Step, out: Path, server: ForkServer) -> bool:
    rows = []
    for rows in timer_test.compare(server, _say):
        write_file(folder_of(out, step) / "timer.json", timer_test.ROWS.dump_json(rows, indent=1).decode() + "\n")
        tables.write(out)
    return all(row.agrees for row in rows)


def _kernels(step: Step, out: Path, server: ForkServer) -> bool:
    """Times default configs at the middle shape, last variant first. Only `variants` goes on after one has passed."""
    from workbench.problems.overrides import Overrides

    file, folder = catalog.problems()[step.subject], folder_of(out, step)
    kernels = registry.kernels_of(file)[::-1]
    if step.kind == "variants":
        done = {each.kernel for each in tables.kernel_times(out) if each.problem == step.subject}
        kernels = [kernel for kernel in kernels if kernel.stem not in done]
    else:
        kernels = [kernel for kernel in kernels if registry.language_of(kernel) == step.kind] or kernels
    overrides = Overrides(shapes=[_middle_shape(file)])
    with Evaluator(file, server=server, timeout_s=KERNEL_TIMEOUT_S, overrides=overrides) as evaluator:
        for kernel in kernels:
            if not registry.runs_on(source := read_source(kernel), evaluator.target.gpu):
                continue
            evaluator.prepare(_say)
            _say(f"timing {kernel.name}")
            evaluation = evaluator.retime(source, [{}])
            _say(wording.speed(evaluation) if evaluation.shapes else f"{evaluation.verdict}: {evaluation.reason}")
            result = tables.KernelTime(
                problem=step.subject,
                kernel=kernel.stem,
                kernel_sha256=edits.digest(source),
                versions=environment.versions(),
                evaluation=evaluation,
            )
            write_file(folder / f"{kernel.stem}{tables.SUFFIX}", result.model_dump_json(indent=1) + "\n")
            tables.write(out)
            if evaluation.verdict == "pass" and step.kind != "variants":
                break
    return all(each.evaluation.verdict == "pass" for each in tables.kernel_times(out, step.name))


def _tune(step: Step, out: Path, server: ForkServer) -> bool:
    from workbench.tuning.api import tune

    begun = folder_of(out, step) / "run.txt"

    def on_round(run: Run) -> None:
        write_file(begun, run.name)
        tables.write(out)

    shared: dict = {"out": out / "results", "server": server, "announce": _say, "progress": _say, "on_round": on_round}
    if begun.exists():
        run = tune(resume=begun.read_text("utf-8"), **shared)
    else:
        file = catalog.problems()[step.subject]
        run = tune(file, shapes=[_middle_shape(file)], effort="quick", rounds=1, **shared)
    tables.write(out)
    evaluations = [evaluation for each in run.rounds if (evaluation := run.evaluation(each.number))]
    for line in [*dict.fromkeys(each for one in evaluations for each in one.warnings), *wording.conclusion(run)]:
        _say(line)
    if run.result and not run.result.counters:
        write_file(folder_of(out, step) / NOTE, "ncu gave no counters")
    finished = run.stopped is not None and run.stopped.reason != "interrupted"
    return finished and all(each and each.verdict == "pass" for each in (*evaluations, run.result))


def _python(*arguments: object) -> bool:
    return processes.run([sys.executable, "-m", *map(str, arguments)], math.inf, stdout=None, stderr=None).status == 0


def _replay(step: Step, out: Path) -> bool:
    if not run_folders(out / "results"):
        write_file(folder_of(out, step) / NOTE, "it needs the step tune first")
        return False
    return _python("workbench", "replay", "latest", "--best", "--require-gpu", "--out", out / "results")


def _profile(step: Step, out: Path) -> bool:
    from workbench.profiling.ncu import tool as ncu_tool
    from workbench.profiling.timeline import nsys_tool

    def record(tool: str, *flags: str) -> bool:
        traces = folder_of(out, step) / f"{tool}-{time.time():.0f}"
        return _python(
            "workbench", "profile", plan.TESTS / "fixtures" / "train.py", "--repeat", 1, "--out", traces, *flags
        )

    passed = record("torch", *["--ncu"] * bool(ncu_tool.find()))
    if not nsys_tool.find_recorder():
        write_file(folder_of(out, step) / NOTE, "no nsys here can make a report")
        return passed
    return record("nsys", "--nsys") and passed


def _tests(step: Step, out: Path) -> bool:
    options, folder = ["-m", "gpu", "-v", "--durations=5", "-p", "no:cacheprovider"], folder_of(out, step)
    passed = _python("pytest", *options, plan.TESTS / "gpu" / step.subject)
    counts = re.findall(r"(?m)^=+ (\d+ \w+.*) in [\d.]+s", (folder / "log.txt").read_text(errors="replace"))
    write_file(folder / NOTE, "tests: " + re.sub(r", \d+ warnings?", "", "".join(counts[-1:])))
    return passed


_COMMANDS: dict[str, Callable[[Step, Path], bool]] = {"replay": _replay, "profile": _profile, "tests": _tests}


def do(step: Step, out: Path) -> bool:
    if step.kind in _COMMANDS:
        return _COMMANDS[step.kind](step, out)
    server = ForkServer()  # It imports PyTorch while this process does.
    try:
        return {"timer": _timer, "tune": _tune}.get(step.kind, _kernels)(step, out, server)
    finally:
        server.close()


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        sys.exit(not do(plan.named([sys.argv[1]])[0], Path(sys.argv[2])))
    except UserError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("The step was stopped before its end.")
