"""`gpu-check`: everything that needs a GPU, in one command and one folder."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from workbench.errors import UserError

MARGIN_S = 10
LIMIT = "{limit_s}"
"""In a step's arguments, it stands for the seconds that the step has."""
TABLES = {
    "kernels.txt": "Kernels, at their default configs and one shape (baselines.txt names it):",
    "targets.txt": "Targets, which are set for an H100. A miss does not fail the check:",
}


def _steps(out: Path) -> list[tuple[str, list[str], float]]:
    """Each step's name, its arguments to Python, and its share of the time. What one leaves goes to the next."""
    from workbench import content
    from workbench.profiling.ncu import tool as ncu_tool
    from workbench.profiling.timeline import nsys_tool

    tests = content.SHIPPED / "tests"
    pytest = ["-m", "pytest", "-m", "gpu", "-q", "-p", "no:cacheprovider", str(tests)]
    tune = [
        "tune",
        "attention",
        "--shape",
        "batch=2,seq=4096",
        "--effort",
        "quick",
        "--rounds",
        "1",
        "--max-minutes",
        "1",
    ]
    replay = ["replay", "latest", "--best", "--require-gpu"]
    profile = ["profile", str(tests / "fixtures" / "train.py"), "--out", str(out / f"profile-{time.time():.0f}")]
    profile += ["--nsys"] * bool(nsys_tool.find()) + ["--ncu"] * bool(ncu_tool.find())
    return [
        *([("tests", pytest, 0.2), ("profile", ["-m", "workbench", *profile], 0.15)] if tests.is_dir() else []),
        ("tune", ["-m", "workbench", *tune, "--out", str(out / "results")], 0.25),
        ("replay", ["-m", "workbench", *replay, "--out", str(out / "results")], 0.12),
        ("kernels", ["-m", "workbench.review.library_table", str(out), LIMIT], 0.28),
    ]


def gpu_check(
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where to write.")] = Path("gpu-check"),
    minutes: Annotated[int, typer.Option(metavar="N", min=1, help="With more, more variants are timed.")] = 8,
) -> None:
    """Run the GPU tests, a profile, a short tuning and its replay, and the shipped kernels against their targets."""
    from workbench.hardware.detect import choose_target

    target = choose_target(None)
    if target.evidence != "measured":
        raise UserError("gpu-check needs an NVIDIA GPU, and there is none here. `make test` runs without one.")
    print(target.announcement, flush=True)
    out.mkdir(parents=True, exist_ok=True)
    for name in (*TABLES, "baselines.txt"):  # An earlier check's figures must not pass for this one's.
        (out / name).unlink(missing_ok=True)
    deadline, lines, steps = time.monotonic() + 60 * minutes - MARGIN_S, [], _steps(out)
    for place, (name, arguments, share) in enumerate(steps):
        began = time.monotonic()
        limit_s = (deadline - began) * share / sum(step[2] for step in steps[place:])
        arguments = [f"{limit_s:.0f}" if each == LIMIT else each for each in arguments]
        outcome = run_step([sys.executable, *arguments], out / f"{name}.log", limit_s)
        lines.append(f"{name}: {outcome} ({time.monotonic() - began:.0f} s, {name}.log)")
        print(lines[-1], flush=True)
        (out / "summary.txt").write_text("\n".join([target.announcement, *lines, ""]))
    for name, heading in TABLES.items():
        if (out / name).exists():
            print(f"\n{heading}\n{(out / name).read_text('utf-8')}")
    print(f"Everything is in {out}/")
    raise typer.Exit(int(not all(": passed (" in line for line in lines)))


def run_step(command: list[str], log: Path, limit_s: float) -> str:
    with log.open("w") as file:
        # A workbench.toml might name a paid agent, or another machine.
        variables = os.environ | {"PYTHONUNBUFFERED": "1", "WORKBENCH_CONFIG": os.devnull}
        process = subprocess.Popen(command, stdout=file, stderr=file, env=variables)
        try:
            return f"FAILED with exit status {status}" if (status := process.wait(limit_s)) else "passed"
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)  # So that it reports what it has done.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(3)
            return "FAILED: out of time"
        finally:
            process.kill()
            process.wait()
