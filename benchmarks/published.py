"""Judges published kernels through thin wrappers, and compares each verdict with the one that a reading gives.

    pip install --no-deps liger-kernel==0.8.7 fla-core==0.6.2 einops
    python benchmarks/published.py [PART OF A NAME ...]

Every compiler cache starts empty, and each verdict is a `workbench check` of its own. Exits 1 if a target is missed.
"""

import ast
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from published_kernels import KERNELS, SIZES, Published
from speed import WORKBENCH, empty_caches

from workbench import catalog

PROBLEM = """import torch
import torch.nn.functional as F
from workbench import Problem

def inputs({axes}, dtype, device):
    R = lambda *sizes: torch.randn(sizes, dtype=dtype, device=device)
    labels = lambda count, *sizes: torch.randint(count, sizes, device=device)
    return tuple(dict({inputs}).values())

problem = Problem(reference=lambda {names}: {reference}, inputs=inputs, shapes=[{shape}], {fields})
"""


def write(kernel: Published, folder: Path) -> None:
    names = ", ".join(str(each.arg) for each in ast.parse(f"dict({kernel.inputs})", mode="eval").body.keywords)
    shape = {axis: size for axis, size in SIZES.items() if re.search(rf"\b{axis}\b", kernel.inputs)}
    fields = {"dtype": "torch.bfloat16", "backward": kernel.backward, "allow": kernel.allow} | kernel.fields
    text = ", ".join(f"{name}={value}" for name, value in fields.items())
    values = {"inputs": kernel.inputs, "reference": kernel.reference, "shape": shape, "fields": text}
    (folder / "problem.py").write_text(PROBLEM.format(axes=", ".join(shape), names=names, **values))
    module, name = kernel.imported.split(":")
    (folder / "kernel.py").write_text(
        f"from {module} import {name} as f\n\ndef run({names}):\n    return {kernel.call}\n"
    )


def check(problem: Path, kernel: Path) -> tuple[dict, float]:
    began = time.perf_counter()
    done = subprocess.run([WORKBENCH, "check", problem, kernel, "--json"], capture_output=True, check=False)
    return json.loads(done.stdout), time.perf_counter() - began


def main(parts: list[str]) -> int:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    chosen = {name: each for name, each in KERNELS.items() if not parts or any(part in name for part in parts)}
    verdicts, seconds = {}, []
    with tempfile.TemporaryDirectory() as root:
        empty_caches(root)
        shipped = catalog.problems()["rmsnorm"]
        shipped_s = check(shipped, shipped.with_name("start.py"))[1]
        for name, kernel in chosen.items():
            write(kernel, folder := Path(tempfile.mkdtemp(dir=root)))
            result, took_s = check(folder, folder / "kernel.py")
            verdicts[name] = result["verdict"]
            seconds.append(took_s)
            print(f"{name:36}{result['verdict']:14}{took_s:5.0f} s", flush=True)
            if result["verdict"] != kernel.verdict:
                print(f"    It should be {kernel.verdict}. {kernel.why}\n    {result['reason']}", flush=True)
    right = sum(verdicts[name] == each.verdict for name, each in chosen.items())
    broken = sum(each in ("crash", "error", "timeout") for each in verdicts.values())
    ratio = median(seconds) / shipped_s
    print(f"\n{right} of {len(chosen)} get the verdict that a reading gives; {broken} get crash, error or timeout.")
    print(
        f"The median verdict takes {median(seconds):.1f} s, {ratio:.2f} times the shipped RMSNorm's {shipped_s:.1f} s."
    )
    return int(right < 0.95 * len(chosen) or broken > 0 or ratio > 3)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
