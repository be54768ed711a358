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

TOTAL_S = 470


def _steps(out: Path) -> list[tuple[str, list[str], float]]:
    """Each step's name, its arguments to Python, and its share of the time. What one leaves goes to the next."""
    from workbench import content

    tests = content.SHIPPED / "tests"
    tune = [
        "tune",
        "attention",
        "--effort",
        "quick",
        "--rounds",
        "1",
        "--max-minutes",
        "1",
        "--out",
        str(out / "results"),
    ]
    return [
        *(
            [("tests", ["-m", "pytest", "-m", "gpu", "-q", "-p", "no:cacheprovider", str(tests)], 0.2)]
            if tests.is_dir()
            else []
        ),
        ("tune", ["-m", "workbench", *tune], 0.35),
        ("kernels", ["-m", "workbench.cli.kernel_table", str(out)], 0.45),
    ]


def gpu_check(out: Annotated[Path, typer.Option(metavar="DIR", help="Where to write.")] = Path("gpu-check")) -> None:
    """Run the GPU tests, a short tuning, and every shipped kernel against its baselines."""
    from workbench.hardware.detect import choose_target

    target = choose_target(None)
    if target.evidence != "measured":
        raise UserError("gpu-check needs an NVIDIA GPU, and there is none here. `make test` runs without one.")
    print(target.announcement, flush=True)
    out.mkdir(parents=True, exist_ok=True)
    deadline, lines, steps = time.monotonic() + TOTAL_S, [], _steps(out)
    for place, (name, arguments, share) in enumerate(steps):
        began = time.monotonic()
        limit_s = (deadline - began) * share / sum(step[2] for step in steps[place:])
        outcome = run_step([sys.executable, *arguments], out / f"{name}.log", limit_s)
        lines.append(f"{name}: {outcome} ({time.monotonic() - began:.0f} s, {name}.log)")
        print(lines[-1], flush=True)
        (out / "summary.txt").write_text("\n".join([target.announcement, *lines, ""]))
    if (table := out / "kernels.txt").exists():
        print(table.read_text())
    print(f"Everything is in {out}/")
    raise typer.Exit(int(not all(": passed (" in line for line in lines)))


def run_step(command: list[str], log: Path, limit_s: float) -> str:
    with log.open("w") as file:
        process = subprocess.Popen(command, stdout=file, stderr=file, env=os.environ | {"PYTHONUNBUFFERED": "1"})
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
