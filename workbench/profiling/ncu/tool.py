"""Finds and runs the `ncu` program, and explains its failures."""

import csv
import io
import re
from collections.abc import Sequence
from pathlib import Path

from workbench.errors import UserError
from workbench.profiling import toolkit
from workbench.profiling.ncu import metrics
from workbench.text import one_line, publishable

EXPORT_TIMEOUT_S = 120
# Without this, a config.ncu-cfg in the user's folders could add filters or change the output.
_NO_CONFIG_FILE = ["--config-file", "off"]
_PUBLISHED_COLUMNS = ("ID", "Kernel Name", "Block Size", "Grid Size", "CC")
_FAILURES = {
    r"ERR_NVGPUCTRPERM": "ncu has no permission for this GPU's counters (ERR_NVGPUCTRPERM). Run as root (in Docker, "
    "with --cap-add SYS_ADMIN), or load the nvidia module with NVreg_RestrictProfilingToAdminUsers=0.",
    r"resource (?:was|is) unavailable|ResourceUnavailable": "Another profiler holds this GPU's counters. "
    "Stop it, or pause DCGM with `dcgmi profile --pause`.",
    r"lock file|InterprocessLock": "ncu cannot take its lock file. Delete nsight-compute-lock in the temporary "
    "folder, or set TMPDIR to a folder of your own.",
    r"connect to the CUDA driver|Driver could not be loaded": "ncu cannot reach the CUDA driver. "
    "Check that nvidia-smi works and that no stub libcuda.so is on the library path.",
    r"not compatible|[Ii]ncompatible|LibraryNotLoaded|[Ii]nsufficient ?[Dd]river": "This ncu does not match the "
    "driver. Install the Nsight Compute of the driver's CUDA version.",
    r"ERR_NVGPU\b|not supported on|[Uu]nsupported (?:GPU|device)": "ncu does not support this GPU, or its virtual or "
    "shared mode. Install a newer Nsight Compute, or use a whole GPU.",
    r"Failed to find metric|unrecogni[sz]ed option": "This ncu lacks a metric or an option that was asked for. "
    "Install Nsight Compute 2025.3 or later.",
    r"out of memory|OutOfMemory|Failed to (?:allocate|save)": "ncu ran out of memory for replaying the kernel. "
    "Free the GPU's memory, or use a smaller shape.",
    r"LaunchFailed": "The kernel failed when ncu replayed it. Check it with compute-sanitizer.",
    r"application returned an error code": "The program failed under ncu. Run it without ncu to see why.",
    r"No kernels were profiled": "ncu saw no kernel launch. Check that one runs in the profiled range and passes "
    "ncu's filters.",
}


def find() -> str | None:
    return toolkit.find("ncu")


def profile_command(ncu: str, arch: int, report: Path, more_metrics: Sequence[str] = ()) -> list[str]:
    """Returns the ncu command to put before a program that calls cudaProfilerStart and cudaProfilerStop.

    `report` should end in .ncu-rep, which ncu would otherwise add.
    """
    return [
        ncu,
        *_NO_CONFIG_FILE,
        *("--profile-from-start", "off"),
        *("--clock-control", "none"),
        "--force-overwrite",
        *("--export", str(report).replace("%", "%%")),  # ncu expands macros such as %p.
        *("--metrics", ",".join([*metrics.to_collect(arch), *more_metrics])),
    ]


def export_instances(ncu: str, report: Path) -> list[list[str]]:
    """Returns the raw page, in which a source counter has its value at each address."""
    return _raw_page(ncu, report, "--print-metric-instances", "details")


def _raw_page(ncu: str, report: Path, *options: str) -> list[list[str]]:
    command = [ncu, *_NO_CONFIG_FILE, "--import", str(report), "--csv", "--page", "raw", "--print-units", "base"]
    done = toolkit.export([*command, *options], EXPORT_TIMEOUT_S, "Profile fewer launches.")
    csv.field_size_limit(max(csv.field_size_limit(), len(done.stdout)))
    table = list(csv.reader(line for line in done.stdout.splitlines() if line.startswith('"')))
    if done.status or len(table) < 3 or any(len(row) != len(table[0]) for row in table):
        said = _complaint(done.stdout + done.stderr)
        raise UserError(
            f"ncu exported no launches from the report ({said}). If it is truncated or empty, make it again."
        )
    return table


def export_csv(ncu: str, report: Path) -> str:
    """Returns the raw page as CSV in base units, without anything that names the machine, the user or a path."""
    table = _raw_page(ncu, report)
    kept = [place for place, name in enumerate(table[0]) if name in _PUBLISHED_COLUMNS or metrics.is_name(name)]
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_ALL, lineterminator="\n")
    writer.writerows([publishable(row[place]) if "/" in row[place] else row[place] for place in kept] for row in table)
    return text.getvalue()


def explain_failure(output: str) -> str:
    """Returns a one-line cause and remedy, given the output of an ncu run that made no report."""
    known = (line for pattern, line in _FAILURES.items() if re.search(pattern, output))
    return next(
        known, f"ncu made no report ({_complaint(output)}). Run ncu on a small CUDA program to see if it works."
    )


def _complaint(output: str) -> str:
    errors = re.findall(r"==ERROR== *(.+)", output) or output.strip().splitlines()[-1:]
    return one_line(publishable(" ".join(errors))).rstrip(".") or "it printed nothing"
