"""The last step of `gpu-check`: the shipped kernels, at their default configs, against their baselines and targets."""

import contextlib
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import pandas

from workbench import content
from workbench.errors import UserError
from workbench.evaluation.pipeline import timed_afresh
from workbench.evaluation.session import Session
from workbench.problems import locate
from workbench.problems.load import load_file
from workbench.records import Evaluation
from workbench.review import targets
from workbench.text import format_shape, one_line, read_source
from workbench.workers.forks import ForkServer

KERNEL_TIMEOUT_S = 60
Results = dict[str, dict[str, Evaluation]]
"""By problem, then by kernel."""


def _measure(file: Path, server: ForkServer, deadline: float) -> Iterator[tuple[str, Evaluation]]:
    """At the middle shape, the most refined kernel first. Once one is right, the others get what time is left."""
    problem = load_file(file)
    problem.shapes, problem.weights = [problem.shapes[(len(problem.shapes) - 1) // 2]], [1.0]
    kernels = locate.kernels_of(file)[::-1]
    kernels.sort(key=lambda kernel: locate.language_of(kernel) != "triton")
    with Session(problem, server=server, timeout_s=KERNEL_TIMEOUT_S) as session:
        blank = Evaluation(verdict="pass", reason="", evidence=session.target.evidence, gpu=session.target.gpu.name)
        try:
            session.prepare()
            one_is_right = False
            for kernel in kernels:
                evaluation = timed_afresh(session, read_source(kernel), [{}], blank)
                yield kernel.stem, evaluation
                one_is_right |= evaluation.verdict == "pass"
                if one_is_right and time.monotonic() > deadline:
                    return
        except UserError as error:
            yield "problem", blank.model_copy(update={"verdict": "error", "reason": str(error)})


def _kernel_rows(problem: str, kernels: dict[str, Evaluation]) -> Iterator[dict]:
    for kernel, evaluation in kernels.items():
        row = {"kernel": f"{problem}/{kernel}", "timed_calls": evaluation.verdict}
        for each in evaluation.shapes:
            times = {f"{each.evidence}_us": each.time_us, "model_estimate_us": each.estimate_us}
            yield row | times | {"speedup": each.speedup, "over": each.baseline}
        if not evaluation.shapes:
            yield row | {"reason": one_line(evaluation.reason)}


def _baseline_rows(problem: str, kernels: dict[str, Evaluation]) -> Iterator[dict]:
    for result in [each for evaluation in kernels.values() for each in evaluation.shapes][:1]:
        row = {"problem": problem, "shape": format_shape(result.shape)}
        yield from (row | {"baseline": name, "measured_us": each.time_us} for name, each in result.baselines.items())
        yield from (row | {"baseline": name, "skipped": why} for name, why in result.skipped_baselines.items())


def _target_rows(problem: str, kernels: dict[str, Evaluation]) -> Iterator[dict]:
    """Of the fastest kernel that was right."""
    timed = {kernel: evaluation.shapes[0] for kernel, evaluation in kernels.items() if evaluation.shapes}
    if not timed:
        yield {"problem": problem, "outcome": "not measured"}
        return
    best = max(timed, key=lambda kernel: timed[kernel].speedup or 0)
    yield from ({"problem": problem, "kernel": best} | row for row in targets.judge(timed[best]))


def _write(out: Path, results: Results) -> None:
    for name, rows_of in (("kernels", _kernel_rows), ("baselines", _baseline_rows), ("targets", _target_rows)):
        if rows := [row for problem, kernels in results.items() for row in rows_of(problem, kernels)]:
            columns = dict.fromkeys(key for row in sorted(rows, key=len, reverse=True) for key in row)
            table = pandas.DataFrame(rows, columns=list(columns)).round(2).to_string(index=False, na_rep="-")
            (out / f"{name}.txt").write_text(table + "\n", "utf-8")


def write_tables(out: Path, problems: dict[str, Path], limit_s: float) -> bool:
    """Whether all were right. The tables are rewritten after each kernel, so that running out of time loses little."""
    results: Results = {problem: {} for problem in problems}
    _write(out, results)
    end = time.monotonic() + limit_s
    with contextlib.closing(ForkServer()) as server:
        for place, (problem, file) in enumerate(problems.items()):
            # One share more than there are problems left, because each runs over by the kernel that it has begun.
            deadline = time.monotonic() + (end - time.monotonic()) / (len(problems) - place + 1)
            for kernel, evaluation in _measure(file, server, deadline):
                (out / f"{problem}-{kernel}.json").write_text(evaluation.model_dump_json(indent=1), "utf-8")
                results[problem][kernel] = evaluation
                _write(out, results)
    return all(each.verdict == "pass" for kernels in results.values() for each in kernels.values())


if __name__ == "__main__":
    sys.exit(not write_tables(Path(sys.argv[1]), content.problems(), float(sys.argv[2])))
