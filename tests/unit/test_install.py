import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import ROOT

from scripts import install

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
FOR_CUDA_13 = {"torch": "2.14.1", "cupy-cuda13x": "14.2.0", "nvidia-cudnn-cu13": "9.24", "numpy": "2.4"}
FOR_CUDA_12 = {"torch": "2.11.0+cu128", "cupy-cuda12x": "14.2.0", "nvidia-cudnn-cu12": "9.19", "numpy": "2.4"}


def commands(cuda, installed=None):
    return install.pip_commands(install.choose_build(cuda), PROJECT, installed or {})


@pytest.mark.parametrize("cuda", [None, (13, 0), (13, 2), (14, 0)])
def test_no_driver_or_a_new_one_takes_the_defaults(cuda):
    assert commands(cuda) == [["install", "--editable", ".[dev]"]]


@pytest.mark.parametrize(
    ("cuda", "tag"), [((12, 0), "cu126"), ((12, 7), "cu126"), ((12, 8), "cu128"), ((12, 9), "cu128")]
)
def test_a_cuda_12_driver_gets_cuda_12_builds(cuda, tag):
    torch, rest, project = commands(cuda)
    assert torch[:3] == ["install", "--index-url", f"https://download.pytorch.org/whl/{tag}"]
    assert torch[3].startswith("torch") and torch[3] in PROJECT["dependencies"]
    wanted = {*PROJECT["dependencies"], *PROJECT["optional-dependencies"]["dev"]}
    assert sorted(r.partition(">")[0] for r in set(rest[1:]) - wanted) == ["cupy-cuda12x", "nvidia-cuda-nvrtc-cu12"]
    assert sorted(r.partition(">")[0] for r in wanted - set(rest)) == ["cupy-cuda13x", "nvidia-cuda-nvrtc"]
    assert "--no-deps" in project


def test_an_older_driver_is_told_what_to_do():
    with pytest.raises(install.InstallError, match=r"CUDA 11\.8.*Update the driver"):
        install.choose_build((11, 8))


def test_builds_for_another_driver_are_removed_first():
    assert commands((12, 8), FOR_CUDA_13)[0] == ["uninstall", "--yes", "cupy-cuda13x", "nvidia-cudnn-cu13", "torch"]
    assert commands((13, 0), FOR_CUDA_12)[0] == ["uninstall", "--yes", "cupy-cuda12x", "nvidia-cudnn-cu12", "torch"]
    assert "torch" in commands((12, 4), FOR_CUDA_12)[0]
    assert "cupy-cuda13x" in commands((12, 8), FOR_CUDA_12 | {"cupy-cuda13x": "14.2.0"})[0]


@pytest.mark.parametrize(
    ("cuda", "installed"), [(None, FOR_CUDA_13), ((12, 8), FOR_CUDA_12), (None, {"torch": "2.13.0+cpu"})]
)
def test_builds_that_suit_the_driver_stay(cuda, installed):
    assert commands(cuda, installed) == commands(cuda)


@pytest.mark.parametrize(("status", "number", "expected"), [(0, 12080, (12, 8)), (0, 13000, (13, 0)), (34, 0, None)])
def test_the_drivers_answer_is_decoded(monkeypatch, status, number, expected):
    def answer(reference):
        reference._obj.value = number
        return status

    monkeypatch.setattr(install.ctypes, "CDLL", lambda name: SimpleNamespace(cuDriverGetVersion=answer))
    assert install.driver_cuda_version() == expected


def test_installed_packages_are_read_from_the_venv(tmp_path):
    folder = tmp_path / "lib/python3.12/site-packages/cupy_cuda13x-14.2.0.dist-info"
    folder.mkdir(parents=True)
    (folder / "METADATA").write_text("Name: CuPy_cuda13x\nVersion: 14.2.0\n")
    assert install.installed_packages(tmp_path) == {"cupy-cuda13x": "14.2.0"}
    assert install.installed_packages(tmp_path / "absent") == {}


STAND_IN_INSTALLER = """
from pathlib import Path
print("installing")
Path(".venv/bin").mkdir(parents=True, exist_ok=True)
tool = Path(".venv/bin/workbench")
tool.write_text('#!/bin/sh\\necho workbench "$@"\\n')
tool.chmod(0o755)
"""


@pytest.fixture
def checkout(tmp_path):
    if not shutil.which("make"):
        pytest.skip("make is not installed")
    folder = tmp_path / "a checkout"
    (folder / "scripts").mkdir(parents=True)
    shutil.copy(ROOT / "Makefile", folder)
    (folder / "pyproject.toml").touch()
    (folder / "scripts/install.py").write_text(STAND_IN_INSTALLER)
    (folder / "workbench.py").write_text("import sys; print('module', *sys.argv[1:])")
    return folder


def make(folder, target):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    return subprocess.run(["make", "-s", target], cwd=folder, env={"PATH": path}, capture_output=True, text=True)


def test_make_installs_once_and_again_after_a_change(checkout):
    assert make(checkout, "tune").stdout == "installing\nworkbench tune attention\n"
    assert make(checkout, "tune").stdout == "workbench tune attention\n"
    for changed in ("pyproject.toml", "scripts/install.py"):
        for name in ("pyproject.toml", "scripts/install.py"):
            os.utime(checkout / name, (1000, 1000))
        os.utime(checkout / ".venv/.installed", (2000, 2000))
        os.utime(checkout / changed)
        assert make(checkout, "install").stdout == "installing\n"


def test_a_failed_installation_is_not_taken_for_done(checkout):
    (checkout / "scripts/install.py").write_text(STAND_IN_INSTALLER + "raise SystemExit(2)")
    for _ in range(2):
        result = make(checkout, "tune")
        assert (result.returncode, result.stdout) == (2, "installing\n")


def test_gpu_check_installs_nothing_and_prefers_the_venv(checkout):
    assert make(checkout, "gpu-check").stdout == "module gpu-check\n"
    assert not (checkout / ".venv").exists()
    python = checkout / ".venv/bin/python"
    python.parent.mkdir(parents=True)
    python.write_text('#!/bin/sh\necho venv "$@"\n')
    python.chmod(0o755)
    assert make(checkout, "gpu-check").stdout == "venv -m workbench gpu-check\n"
