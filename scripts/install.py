"""Creates .venv and installs Workbench into it, with the builds of torch and CuPy that the NVIDIA driver can run."""

import ctypes
import re
import subprocess
import sys
import tomllib
from dataclasses import dataclass
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
TORCH_INDEX = "https://download.pytorch.org/whl/"
CUDA_12_PACKAGES = {"cupy-cuda13x": "cupy-cuda12x", "nvidia-cuda-nvrtc": "nvidia-cuda-nvrtc-cu12"}


class InstallError(Exception):
    """Shown as one message."""


@dataclass(frozen=True)
class Build:
    torch_tag: str | None
    """The name of PyTorch's index, such as cu126. None for PyPI's build."""
    cupy: str


def driver_cuda_version() -> tuple[int, int] | None:
    """The newest CUDA that the driver supports, or None with no driver."""
    version = ctypes.c_int()
    try:
        status = ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except (OSError, AttributeError):
        return None
    # The toolkit's stub library loads, and then fails every call.
    return (version.value // 1000, version.value % 1000 // 10) if status == 0 and version.value else None


def choose_build(cuda: tuple[int, int] | None) -> Build:
    if cuda is None or cuda >= (13, 0):
        return Build(None, "cupy-cuda13x")
    if cuda >= (12, 0):
        # Blackwell needs 12.8. The 12.6 build runs on every older CUDA 12 driver, by minor version compatibility.
        return Build("cu128" if cuda >= (12, 8) else "cu126", "cupy-cuda12x")
    raise InstallError(
        f"The NVIDIA driver supports CUDA {cuda[0]}.{cuda[1]}, and Workbench needs CUDA 12 or later. "
        "Update the driver to version 525 or later, then run make again."
    )


def conflicting_packages(build: Build, installed: dict[str, str]) -> list[str]:
    """What an installation for another driver left. All of it goes, because the two sets share file names."""
    tag = installed.get("torch", "").partition("+")[2]
    other_torch = "torch" in installed and (tag != build.torch_tag if build.torch_tag else tag.startswith("cu12"))
    other_cupy = any(name.startswith("cupy") and name != build.cupy for name in installed)
    if not (other_torch or other_cupy):
        return []
    return sorted(name for name in installed if re.fullmatch(r"torch|triton|cupy.*|cuda-.*|nvidia-.*", name))


def pip_commands(build: Build, project: dict[str, Any], installed: dict[str, str]) -> list[list[str]]:
    """pip's arguments, call by call, for the [project] table of pyproject.toml."""
    conflicts = conflicting_packages(build, installed)
    commands = [["uninstall", "--yes", *conflicts]] if conflicts else []
    if build.torch_tag is None:
        return [*commands, ["install", "--editable", ".[dev]"]]

    requirements = {}
    for requirement in project["dependencies"] + project["optional-dependencies"]["dev"]:
        name = re.split(r"[^\w.-]", requirement, maxsplit=1)[0]
        requirements[name] = CUDA_12_PACKAGES.get(name, name) + requirement.removeprefix(name)
    return [
        *commands,
        ["install", "--index-url", TORCH_INDEX + build.torch_tag, requirements["torch"]],
        ["install", *requirements.values()],
        # With its dependencies, the project would bring CUDA 13's CuPy back.
        ["install", "--no-deps", "--editable", "."],
    ]


def installed_packages(venv: Path) -> dict[str, str]:
    folders = [str(folder) for folder in venv.glob("lib/python*/site-packages")]
    found = distributions(path=folders)
    return {package.name.lower().replace("_", "-"): package.version for package in found if package.name}


def prepare_venv(venv: Path) -> Path:
    """The Python of a virtual environment that has pip. An interrupted attempt is completed."""
    python = venv / "bin" / "python"
    advice = "On Debian and Ubuntu, install the package python3-venv. Then delete .venv and run make again."
    if not python.exists():
        run([sys.executable, "-m", "venv", str(venv)], f"Cannot create .venv. {advice}")
    if "pip" not in installed_packages(venv):
        run([str(python), "-m", "ensurepip"], f"Cannot put pip into .venv. {advice}")
    run(
        [str(python), "-c", "import sys; sys.exit(sys.version_info < (3, 11))"],
        "The Python in .venv is broken or older than 3.11. Delete .venv and run make again.",
    )
    return python


def run(command: list[str], failure: str) -> None:
    if subprocess.run(command, cwd=ROOT, check=False).returncode != 0:
        raise InstallError(failure)


def install() -> None:
    cuda = driver_cuda_version()
    build = choose_build(cuda)
    driver = f"The NVIDIA driver supports CUDA {cuda[0]}.{cuda[1]}" if cuda else "No NVIDIA driver"
    print(f"{driver}: installing torch ({build.torch_tag or 'from PyPI'}) and {build.cupy} into .venv.", flush=True)
    venv = ROOT / ".venv"
    python = prepare_venv(venv)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    for arguments in pip_commands(build, project, installed_packages(venv)):
        run(
            [str(python), "-m", "pip", "--disable-pip-version-check", *arguments],
            "pip failed, for the reason above. Fix that and run make again; what is already installed is kept.",
        )


if __name__ == "__main__":
    try:
        install()
    except InstallError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
