"""`optimize` on whole models. It needs `pip install transformers`: python benchmarks/models.py [CASE ...]

The cases are finetune, generate, kills, layers, and any architecture that models/small.py takes. Each model's
package is then applied in a new process at another batch size and length. Exits 1 if a target is missed.
"""

import contextlib
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from speed import WORKBENCH, run_with_peak_memory

HERE = Path(__file__).resolve().parent
DECODER = HERE.parent / "tests" / "fixtures" / "models" / "decoder.py"
APPLYING = """
import json, runpy, sys
import fast
sys.argv.pop(0)
script = runpy.run_path(sys.argv[0])
handle = fast.apply(script["model"])
script["step"](3, 5)
print(json.dumps(handle.stats()))
"""


def command(script: Path, folder: Path, *arguments: str) -> list[str]:
    places = ["--package", str(folder / "fast"), "--out", str(folder / "results")]
    return [WORKBENCH, "optimize", str(script), *places, "--json", "--", *arguments]


def model(case: str, folder: Path) -> bool:
    script, arguments = (HERE / "models" / f"{case}.py", [])
    if not script.exists():
        script, arguments = HERE / "models" / "small.py", [case]
    began = time.perf_counter()
    output, gibibytes = run_with_peak_memory(command(script, folder, *arguments))
    minutes, result = (time.perf_counter() - began) / 60, json.loads(output)
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", folder / "site", folder / "fast"]
    subprocess.run(install, check=True)
    path = os.pathsep.join(filter(None, [str(folder / "site"), os.environ.get("PYTHONPATH")]))
    variables = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": path}
    stats = json.loads(subprocess.check_output([sys.executable, "-c", APPLYING, script, *arguments], env=variables))
    served, missed = (sum(each[name] for each in stats.values()) for name in ("kernel", "fallback"))
    launches, times = result["launches"], result["step_us"]
    applied = ", ".join(f"{each['name']} {each['calls']}" for each in result["regions"] if each["applied"])
    print(
        f"| {case} | {applied} | {launches['before']} to {launches['after']} | "
        + " | ".join(f"{times[name] / 1000:.2f}" for name in ("before", "torch_compile", "after"))
        + f" | {served} of {served + missed} | {minutes:.1f} | {gibibytes:.1f} |",
        flush=True,
    )
    halves = case != "finetune" or 2 * launches["after"] <= launches["before"]
    return result["parity"]["ok"] and halves and served >= 0.99 * (served + missed) and minutes <= 15 and gibibytes <= 8


def kills(folder: Path) -> bool:
    """Kills the command at five moments: in the script, in three runs, and in the whole-model check."""

    def files(home: Path) -> dict[Path, bytes]:
        return {path.relative_to(home): path.read_bytes() for path in home.rglob("*") if path.is_file()}

    subprocess.run(command(DECODER, folder / "whole"), check=True, capture_output=True)
    chance, left = random.Random(0), 0
    for moment in ("running ", ": compiling and checking", ": estimating", ": profiling", "comparing the whole"):
        marked = os.environ | {"CUDA_BENCHMARK_MARK": str(folder)}  # Child processes keep variables of this prefix.
        with psutil.Popen(
            command(DECODER, folder / "killed"), stderr=subprocess.PIPE, text=True, env=marked
        ) as process:
            assert any(moment in line for line in process.stderr), moment
            time.sleep(chance.uniform(0, 0.5))
            process.kill()
        time.sleep(15)
        found = psutil.process_iter(["environ"])
        left += sum(str(folder) in (each.info["environ"] or {}).values() for each in found)
    subprocess.run(command(DECODER, folder / "killed"), check=True, capture_output=True)
    is_same = files(folder / "whole" / "fast" / "fast") == files(folder / "killed" / "fast" / "fast")
    print(f"After five kills: {'the same' if is_same else 'ANOTHER'} package, and {left} processes left behind.")
    return is_same and not left


def layers(folder: Path) -> bool:
    """Layers that are alike share their runs, so with those in place only the work on the model itself is timed."""
    seconds = {}
    for count in ("4", "4", "40"):
        began = time.perf_counter()
        subprocess.run(command(DECODER, folder, count), check=True, capture_output=True)
        seconds[count] = time.perf_counter() - began
    print(f"Ten times the layers take {seconds['40'] / seconds['4']:.1f} times as long, of at most 10.")
    return seconds["40"] <= 10 * seconds["4"]


def main(cases: list[str]) -> int:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    print(
        "| model | regions and their calls | launches | est. ms: eager | compiled | package | served | minutes | GiB |"
    )
    met = []
    for case in cases or ["finetune", "generate", "gpt2", "bert", "vit", "kills", "layers"]:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            others = {"kills": kills, "layers": layers}
            met.append(others[case](Path(folder)) if case in others else model(case, Path(folder)))
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
