"""Runs `gpu-check` against the stand-in GPU, with Triton's real launcher. Its times mean nothing.

`make rehearse` runs it in the oldest supported environment. Arguments are passed on to `gpu-check`.
"""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
STAND_IN = ROOT / "tests" / "stand_in_gpu"
FOLDER = ROOT / ".rehearsal" / "work"


def small_shape(problem):
    """The stand-in interprets every launch on the CPU, so each problem gets the largest of the judge's small shapes."""
    from workbench.judge.cases import Cases

    cases = Cases(problem, seed=0)
    shapes = [case.shape for case in cases.one_per_shape]
    return max(
        (shape for shape in shapes if cases.outline(shape).elements < 1e5), key=lambda shape: min(shape.values())
    )


def set_up():
    """Returns the variables under which every Python process finds the stand-in GPU and NVIDIA's tools."""
    from workbench.problems.load import load_file

    tools, kernels = FOLDER / "bin", FOLDER / "kernels"
    tools.mkdir(parents=True, exist_ok=True)
    headers = Path(find_spec("triton").origin).parent / "backends" / "nvidia" / "include"
    build = ["gcc", "-shared", "-fPIC", f"-I{headers}", "-Wl,-soname,libcuda.so.1", "-o", tools / "libcuda.so.1"]
    subprocess.run([*build, STAND_IN / "libcuda.c"], check=True)
    recording = ROOT / "tests" / "fixtures" / "ncu" / "loop_profile.csv"
    heads = {"ncu": f"PERMITTED, RECORDING = True, {str(recording)!r}\n"}
    for tool, file in {"ncu": "ncu.py", "nsys": "nsys.py", "compute-sanitizer": "sanitizer.py"}.items():
        (tools / tool).write_text(f"#!{sys.executable} -S\n{heads.get(tool, '')}{(STAND_IN / file).read_text()}")
        (tools / tool).chmod(0o755)
    shutil.copytree(ROOT / "kernels", kernels, dirs_exist_ok=True)  # Those in the working directory come first.
    for file in kernels.glob("*/problem.py"):
        shape = small_shape(load_file(file))
        file.write_text(f"{file.read_text()}\nproblem.shapes, problem.weights = [{shape}], [1.0]\n")
    return {
        "PYTHONPATH": f"{STAND_IN}:{ROOT}",
        "PATH": f"{tools}:/usr/bin:/bin",
        "TRITON_LIBCUDA_PATH": str(tools),
        "CUDA_VISIBLE_DEVICES": "0",
        "CUDA_STAND_IN_LOG": str(FOLDER / "events"),
        "WORKBENCH_LOCK_DIR": str(FOLDER),
        "XDG_CACHE_HOME": str(FOLDER / "cache"),
        "OMP_NUM_THREADS": "1",
        "PYTHONWARNINGS": "ignore:CUDA initialization",  # PyTorch finds that the stand-in libcuda has no device.
    }


if __name__ == "__main__":
    sys.path.insert(0, str(ROOT))
    variables = os.environ | set_up()
    print(f"A rehearsal in {FOLDER.relative_to(ROOT)}/. The GPU is a stand-in, so its times mean nothing.", flush=True)
    os.chdir(FOLDER)
    os.execve(
        sys.executable,
        [
            sys.executable,
            "-m",
            "workbench",
            "gpu-check",
            "--minutes",
            "90",
            "--out",
            str(FOLDER / "gpu-check"),
            *sys.argv[1:],
        ],
        variables,
    )
