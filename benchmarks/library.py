"""Tunes each shipped problem with the built-in agent, and says what its best kernel is.

    python benchmarks/library.py [--check] [PROBLEM ...]

Exits 1 if a run has no passing best, if the best spills or leaves the tensor cores out of its own product, or if any
kernel that was judged did not pass. With --check, every start and variant is judged, not only those that a run reaches.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import workbench
from workbench import catalog
from workbench.evaluation.evaluator import Evaluator
from workbench.languages import registry
from workbench.problems.load import load_file
from workbench.problems.outline import outline
from workbench.runs.reader import Run

TIMEOUT_S = 900
ROW = "{:22}{:10}{:28}{:>10}  {:11}{:>9}{:>8}  {}"


def report(name: str, file: Path, run: Run) -> Iterator[str]:
    """Prints the problem's row, and yields its misses."""
    for each in run.rounds:
        if each.outcome != "pass":
            yield f"{each.proposed.origin or 'start'} got {each.outcome}"
    result = run.result
    if result is None or result.verdict != "pass":
        yield "no kernel passed"
        return
    spill_bytes = max(kernel.spill_bytes for kernel in result.kernels)
    tensor_cores = any(kernel.tensor_cores for kernel in result.kernels)
    best = Path(run.best.proposed.origin or "start").stem
    figures = f"{result.time_us:.1f}", result.evidence, f"{result.roofline_share:.0%}", spill_bytes
    print(ROW.format(name, run.stopped.reason, best, *figures, "yes" if tensor_cores else "no"), flush=True)
    if spill_bytes:
        yield f"{best} spills"
    problem = load_file(file)
    if outline(problem, problem.shapes[0]).work.matrix_bits and not tensor_cores and "library" not in problem.allow:
        yield f"{best} does not use the tensor cores"


def check(file: Path, run: Run) -> Iterator[str]:
    """The kernels that the run did not reach. A round begins with the same check."""
    reached = {Path(each.proposed.origin or "start").stem for each in run.rounds}
    with Evaluator(file, gpu="h100", timeout_s=TIMEOUT_S) as evaluator:
        for kernel in (each for each in registry.kernels_of(file) if each.stem not in reached):
            evaluation = evaluator.check(kernel.read_text())
            print(f"  check {kernel.name}: {evaluation.verdict}", flush=True)
            if evaluation.verdict != "pass":
                yield f"{kernel.name}: {evaluation.reason}"
            yield from (f"{kernel.name}: {warning}" for warning in evaluation.warnings)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("problems", nargs="*", metavar="PROBLEM", help="shipped problems; the default is all")
    parser.add_argument("--check", action="store_true", help="also judge every start and variant")
    options, shipped = parser.parse_args(), catalog.problems()
    if unknown := [name for name in options.problems if name not in shipped]:
        parser.error(f"no problem {unknown[0]!r}; choose from {', '.join(shipped)}")
    print(ROW.format("problem", "stop", "best", "time, us", "evidence", "roofline", "spills", "tensor cores"))
    misses = []
    with tempfile.TemporaryDirectory() as out:
        for name in options.problems or shipped:
            file = shipped[name]
            run = workbench.tune(file, effort="quick", gpu="h100", timeout_s=TIMEOUT_S, out=out)
            found = [*report(name, file, run), *(check(file, run) if options.check else [])]
            misses += [f"MISSED {name}: {miss}" for miss in found]
    print(*misses, sep="\n", end="\n" if misses else "")
    return int(bool(misses))


if __name__ == "__main__":
    sys.exit(main())
