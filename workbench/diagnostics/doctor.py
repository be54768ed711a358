"""The checks of `doctor`, which try each thing that the workbench needs, and say how to fix what fails."""

import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from workbench.errors import REINSTALL, UserError


class Check(NamedTuple):
    name: str
    state: Literal["ok", "absent", "broken"]
    """The check's outcome. `absent` only limits what the workbench can do, and `broken` needs fixing."""
    detail: str


def checks(results: Path) -> Iterator[Check]:
    from importlib import metadata

    from workbench import caches
    from workbench.agents.profiles import ModelProfile, load_profiles
    from workbench.runs.writer import check_writable

    yield Check("python", "ok", sys.version.split()[0])
    missing = []
    for package in ("torch", "triton", "ml-dtypes", "nvidia-ml-py", "filelock", "openai", "anthropic"):
        try:
            yield Check(package, "ok", metadata.version(package))
        except metadata.PackageNotFoundError:
            missing += [] if package in ("openai", "anthropic") else [package]
            yield Check(
                package,
                "broken" if package in missing else "absent",
                f"not installed. {REINSTALL if package in missing else 'Only its own models need it.'}",
            )
    try:
        yield Check("ray", "ok", f"{metadata.version('ray')} (not started)")
    except metadata.PackageNotFoundError:
        yield Check("ray", "absent", "only --ray needs it. It is the extra `ray`.")
    used_bytes = sum(size for _, size, _ in caches.entries())
    yield Check("caches", "ok", f"{caches.root()}: {used_bytes / 1e9:.2f} of at most {caches.limit_bytes() / 1e9:g} GB")
    if not missing:
        yield from _device()
    try:
        profiles = load_profiles().values()
        for variable in sorted({profile.key_variable for profile in profiles if isinstance(profile, ModelProfile)}):
            advice = "not set. Export it to use that provider; the built-in agent and local servers need no key."
            yield (
                Check(variable, "ok", "set (not tried)")
                if os.environ.get(variable)
                else Check(variable, "absent", advice)
            )
        for program in sorted({profile.command[0] for profile in profiles if not isinstance(profile, ModelProfile)}):
            yield (
                Check(program, "ok", "on PATH (not tried)")
                if shutil.which(program)
                else Check(program, "absent", "not on PATH. Only its own agent needs it.")
            )
    except UserError as error:
        yield Check("agents", "broken", str(error))
    try:
        check_writable(results)
        yield Check("results/", "ok", "can be written")
    except UserError as error:
        yield Check("results/", "broken", str(error))


def _device() -> Iterator[Check]:
    from workbench import catalog
    from workbench.evaluation.evaluate import evaluate
    from workbench.hardware.detect import choose_target
    from workbench.profiling import toolkit
    from workbench.profiling.ncu import tool as ncu_tool

    try:
        target = choose_target(None)
    except UserError as error:
        yield Check("gpu", "broken", str(error))
        return
    measured = target.evidence == "measured"
    yield Check("gpu", "ok" if measured else "absent", target.announcement)
    emulator = shutil.which("g++")
    yield Check("g++", "ok" if emulator else "absent", emulator or "install it to judge CUDA kernels on the CPU.")
    if target.uuid:
        state = ", ".join(f"{name} {value}" for name, value in target.state().items())
        yield Check("nvml", "absent" if "unread" in target.state() else "ok", f"{target.uuid}: {state}")
        ncu = ncu_tool.find()
        yield Check(
            "ncu", "ok" if ncu else "absent", ncu or "it comes with the CUDA toolkit, and adds hardware counters."
        )
        compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
        yield Check(
            "c compiler", "ok" if compiler else "broken", compiler or "Triton's launcher needs one. Install gcc."
        )
        tool = toolkit.find("compute-sanitizer")
        yield Check(
            "compute-sanitizer",
            "ok" if tool else "absent",
            tool or "it comes with the CUDA toolkit, and adds a memory check of each new best.",
        )
    folder = catalog.SHIPPED / "kernels" / "attention"
    try:
        evaluation = evaluate(folder, folder / "start.py", timed=False)
    except UserError as error:
        yield Check("judge", "broken", str(error).removesuffix(" Run `workbench doctor`.") + f" {REINSTALL}")
        return
    if evaluation.verdict == "pass":
        yield Check("judge", "ok", "the shipped attention kernel compiles and passes")
    else:
        yield Check(
            "judge",
            "broken",
            f"the shipped attention kernel gets {evaluation.verdict}: {evaluation.reason} {REINSTALL}",
        )
