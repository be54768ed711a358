"""Derives the tables of `gpu-check` from what its steps have saved. They are rewritten after every result."""

import csv
import io
from collections.abc import Iterator
from pathlib import Path

from workbench.diagnostics import targets, timer_test
from workbench.errors import UserError
from workbench.records import Evaluation, Record
from workbench.runs.environment import COST_MODEL
from workbench.runs.reader import Run, run_folders
from workbench.runs.writer import write_file
from workbench.text import format_config, format_shape, one_line

SUFFIX = ".kernel.json"
HEADINGS = {
    "timer.txt": "The stopwatch beside two other timers (medians, in us):",
    "kernels.txt": "Kernels, at their default configs and one shape (times in us):",
    "targets.txt": "Targets, which are set for an H100. A miss does not fail the check:",
}
"""The first line of each table that is also printed."""


class KernelTime(Record):
    problem: str
    kernel: str
    kernel_sha256: str | None
    versions: dict[str, str]
    evaluation: Evaluation


def kernel_times(out: Path, step: str = "*") -> list[KernelTime]:
    found = []
    for file in out.glob(f"steps/{step}/*{SUFFIX}"):
        try:
            found.append(KernelTime.model_validate_json(file.read_text("utf-8-sig")))
        except ValueError:
            raise UserError(f"{file} is damaged. Delete it, and run its step again with --steps.") from None
    return sorted(found, key=lambda each: (each.problem, each.kernel))


def _tuned_times(out: Path) -> Iterator[KernelTime]:
    for run in map(Run, run_folders(out / "results")):
        for each in run.rounds:
            if each.judged.same_as is None and (evaluation := run.evaluation(each.number)):
                yield KernelTime(
                    problem=run.info.problem,
                    kernel=Path(each.proposed.origin or "start").stem,
                    kernel_sha256=each.judged.kernel_sha256,
                    versions=run.info.versions,
                    evaluation=evaluation,
                )


def _timer_rows(out: Path) -> Iterator[dict]:
    file = out / "steps" / "timer" / "timer.json"
    for row in timer_test.ROWS.validate_json(file.read_bytes()) if file.exists() else []:
        ours, cells = row.times_us.get("stopwatch"), {"sized for": row.nominal_us, **row.times_us}
        for name, theirs in row.times_us.items():
            if ours is not None and theirs and name != "stopwatch":
                cells[f"vs {name}"] = f"{ours - theirs:+.1f} ({ours / theirs - 1:+.0%})"  # type: ignore[assignment]
        yield cells | ({"failed": ", ".join(row.failures)} if row.failures else {})


def _kernel_rows(times: list[KernelTime]) -> Iterator[dict]:
    for each in times:
        row = {"kernel": f"{each.problem}/{each.kernel}"}
        for result in each.evaluation.shapes:
            figures = {result.evidence: result.time_us, "estimate": result.estimate_us}
            yield row | figures | {"speedup": result.speedup, "baseline": result.baseline}
        if not each.evaluation.shapes:
            yield row | {"measured": each.evaluation.verdict}


def _baseline_rows(problem: str, times: list[KernelTime]) -> Iterator[dict]:
    for result in [result for each in times for result in each.evaluation.shapes][:1]:
        row = {"problem": problem, "shape": format_shape(result.shape)}
        for name, timing in result.baselines.items():
            yield row | {"baseline": name, "measured_us": timing.time_us, "duty_cycle": timing.duty_cycle}
        yield from (row | {"baseline": name, "skipped": why} for name, why in result.skipped_baselines.items())


def _target_rows(problem: str, times: list[KernelTime]) -> Iterator[dict]:
    """The fastest kernel that was right is the one that is judged."""
    results = [(each.kernel, each.evaluation.shapes[0]) for each in times if each.evaluation.shapes]
    timed = dict(sorted(results, key=lambda pair: pair[1].speedup or 0))
    if not timed:
        yield {"kernel": problem, "outcome": "not measured"}
        return
    best = max(timed, key=lambda kernel: timed[kernel].speedup or 0)
    yield from ({"kernel": f"{problem}/{best}"} | row for row in targets.judge(timed[best]))


def _config_rows(each: KernelTime) -> Iterator[dict]:
    """Yields times.csv's rows. A `full` timing alternates with the baselines; a `search` one has only a few samples."""
    software = {"triton": each.versions.get("triton"), "cost_model": each.versions.get(COST_MODEL)}
    for result in each.evaluation.shapes:
        timings: list[tuple] = [("full", result, *(result.interval_us or (None, None)), result.duty_cycle)]
        timings += [("search", one, None, None, None) for one in result.trials if one.time_us and not one.same_as]
        for kind, timed, low_us, high_us, duty_cycle in timings:
            yield {
                "gpu": each.evaluation.gpu,
                "problem": each.problem,
                "kernel": each.kernel,
                "shape": format_shape(result.shape),
                "config": format_config(timed.config),
                "measured_us": timed.time_us,
                "estimate_us": timed.estimate_us,
                "timing": kind,
                "low_us": low_us,
                "high_us": high_us,
                "duty_cycle": duty_cycle,
                "disturbed": kind == "full" and bool(result.disturbances),
                "kernel_sha256": (each.kernel_sha256 or "")[:12],
            } | software


def _as_text(rows: list[dict]) -> str:
    def cell(value: object) -> str:
        return "-" if value is None else f"{value:.2f}" if isinstance(value, float) else one_line(str(value))

    columns = list(dict.fromkeys(key for row in sorted(rows, key=len, reverse=True) for key in row))
    lines = [columns, *([cell(row.get(column)) for column in columns] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "".join("  ".join(map(str.ljust, line, widths)).rstrip() + "\n" for line in lines)


def _as_csv(rows: list[dict]) -> str:
    def cell(value: object) -> object:
        is_formula = isinstance(value, str) and value.startswith(("=", "+", "-", "@"))
        return f"'{value}" if is_formula else round(value, 3) if isinstance(value, float) else value

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([rows[0], *(map(cell, row.values()) for row in rows)])
    return text.getvalue()


def write(out: Path) -> None:
    times = kernel_times(out)
    measured = [each for each in (*times, *_tuned_times(out)) if each.evaluation.evidence == "measured"]
    by_problem = {each.problem: [one for one in measured if one.problem == each.problem] for each in measured}.items()
    files = {
        "timer.txt": list(_timer_rows(out)),
        "kernels.txt": list(_kernel_rows(times)),
        "baselines.txt": [row for pair in by_problem for row in _baseline_rows(*pair)],
        "targets.txt": [row for pair in by_problem for row in _target_rows(*pair)],
        "times.csv": [row for each in measured for row in _config_rows(each)],
    }
    for name, rows in files.items():
        if rows:
            write_file(
                out / name,
                _as_csv(rows) if name.endswith(".csv") else f"{HEADINGS.get(name, '')}\n{_as_text(rows)}".lstrip(),
            )
        else:
            (out / name).unlink(missing_ok=True)  # An earlier check's figures must not pass for this one's.
