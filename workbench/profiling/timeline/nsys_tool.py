"""Runs the `nsys` program."""

import contextlib
import sys
from pathlib import Path

from workbench import scratch
from workbench.errors import UserError
from workbench.profiling import toolkit
from workbench.profiling.ncu import tool as ncu
from workbench.text import one_line

EXPORT_TIMEOUT_S = 1800
TRIAL_TIMEOUT_S = 30


def find() -> str | None:
    """Returns the nsys on PATH, in the CUDA toolkit, or inside Nsight Compute, which ships a copy."""
    if found := toolkit.find("nsys"):
        return found
    homes = Path(compute).resolve().parents[:2] if (compute := ncu.find()) else ()
    patterns = ("host/target-linux-*/nsys", "nsight-compute*/host/target-linux-*/nsys")
    return next((str(each) for home in homes for pattern in patterns for each in home.glob(pattern)), None)


def find_recorder() -> str | None:
    """Returns an nsys to record with. The copy in Nsight Compute must first make a report, as some releases cannot."""
    nsys = find()
    if nsys is None or nsys == toolkit.find("nsys"):
        return nsys
    with scratch.Folder() as folder, contextlib.suppress(UserError):
        report = Path(folder, "trial.nsys-rep")
        words = [word for word in profile_command(nsys, report) if not word.startswith("--capture-range")]
        toolkit.export([*words, sys.executable, "-S", "-c", ""], TRIAL_TIMEOUT_S, "")
        if report.is_file():
            return nsys
    return None


def profile_command(nsys: str, report: Path) -> list[str]:
    """Returns the nsys command to put before a program that calls cudaProfilerStart and cudaProfilerStop."""
    return [
        nsys,
        "profile",
        "--trace=cuda,nvtx",
        "--sample=none",
        "--cpuctxsw=none",
        "--cuda-graph-trace=node",
        "--capture-range=cudaProfilerApi",
        "--capture-range-end=stop",
        f"--output={str(report).replace('%', '%%')}",
    ]


def export(report: Path, database: Path) -> None:
    """Exports a report to SQLite. A UserError's message is worded to follow "Cannot read REPORT: "."""
    if not (nsys := find()):
        raise UserError(
            "only nsys reads its own reports, and it is not on PATH. Install Nsight Systems, or give the output of "
            "`nsys export --type sqlite REPORT` from a machine that has it."
        )
    command = [nsys, "export", "--type=sqlite", f"--output={database}", str(report.absolute())]
    done = toolkit.export(command, EXPORT_TIMEOUT_S, "Record fewer steps.")
    if done.status or not database.is_file():
        raise UserError(
            f"nsys could not export it ({one_line(done.stderr or done.stdout, 300)}). It may be truncated, or from "
            "a newer Nsight Systems than this one."
        )
