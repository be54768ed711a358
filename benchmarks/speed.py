"""The speed and memory targets. Run it on an idle machine: python benchmarks/speed.py

Every compiler cache starts empty. Exits 1 if a target is missed.
"""

import asyncio
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil
from mcp import Client, StdioServerParameters

from workbench import catalog
from workbench.evaluation.evaluator import Evaluator
from workbench.languages import registry

WORKBENCH = str(Path(sys.executable).with_name("workbench"))


def seconds(*command: object) -> float:
    began = time.perf_counter()
    subprocess.run(list(map(str, command)), check=True, capture_output=True)
    return time.perf_counter() - began


def empty_caches(root: str) -> None:
    folder = tempfile.mkdtemp(dir=root)
    os.environ.update(TRITON_CACHE_DIR=folder, XDG_CACHE_HOME=folder)


def help_over_import() -> tuple[float, str]:
    pairs = [(seconds(WORKBENCH, "--help"), seconds(sys.executable, "-c", "import torch")) for _ in range(7)]
    ours, theirs = map(median, zip(*pairs, strict=True))
    return ours / theirs, f"{ours:.2f} s against {theirs:.2f} s"


def second_over_fresh(root: str) -> tuple[float, str]:
    problem = catalog.problems()["softmax"]
    first, second = registry.start_of(problem), registry.variants_of(problem, "triton")[0]
    pairs = []
    for _ in range(3):
        empty_caches(root)
        fresh = seconds(WORKBENCH, "check", problem, second)
        empty_caches(root)
        with Evaluator(problem) as evaluator:
            evaluator.check(first.read_text())
            began = time.perf_counter()
            assert evaluator.check(second.read_text()).verdict == "pass"
            pairs.append((time.perf_counter() - began, fresh))
    again, fresh = map(median, zip(*pairs, strict=True))
    return again / fresh, f"{again:.1f} s against {fresh:.1f} s"


def later_check_over_mcp(root: str) -> tuple[float, str]:
    """The later check is of another kernel, so that nothing of it has been compiled."""
    problem = catalog.problems()["softmax"]

    async def two_checks() -> list[float]:
        async with Client(StdioServerParameters(command=WORKBENCH, args=["mcp"], env=dict(os.environ))) as client:
            times = []
            for file in (registry.start_of(problem), registry.variants_of(problem, "triton")[0]):
                began = time.perf_counter()
                result = await client.call_tool("check", {"problem": "softmax", "file": str(file)})
                times.append(time.perf_counter() - began)
                assert result.structured_content["verdict"] == "pass"
            return times

    pairs = []
    for _ in range(3):
        empty_caches(root)
        pairs.append(asyncio.run(two_checks()))
    first, later = map(median, zip(*pairs, strict=True))
    return later / first, f"{later:.1f} s against {first:.1f} s"


def inspect_over_bench(root: str) -> tuple[float, str]:
    file, pairs = catalog.problems()["attention"].parent / "variants" / "5_longest_first.py", []
    for _ in range(3):
        pairs.append(
            [empty_caches(root) or seconds(WORKBENCH, name, "attention", file) for name in ("inspect", "bench")]
        )
    inspect, bench = map(median, zip(*pairs, strict=True))
    return inspect / bench, f"{inspect:.1f} s against {bench:.1f} s"


def run_with_peak_memory(command: list[str]) -> tuple[bytes, float]:
    """Its output, and the peak GiB of all its processes together, with shared pages counted once."""
    peak_bytes = 0
    with tempfile.TemporaryFile() as output:
        process = psutil.Popen(command, stdout=output)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak_bytes = max(peak_bytes, sum(each.memory_full_info().pss for each in family))
            time.sleep(0.5)
        output.seek(0)
        return output.read(), peak_bytes / 2**30


def tune_attention(root: str) -> tuple[float, float, str]:
    """Minutes, and peak GiB."""
    empty_caches(root)
    began = time.perf_counter()
    output, gibibytes = run_with_peak_memory([WORKBENCH, "tune", "attention", "--out", root, "--json"])
    result = json.loads(output)
    assert result["stop_reason"] in ("plateau", "roofline") and result["best"]["speedup"] > 1
    return (time.perf_counter() - began) / 60, gibibytes, f"{result['rounds'] + 1} kernels"


def main() -> int:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    with tempfile.TemporaryDirectory() as root:
        minutes, gibibytes, kernels = tune_attention(root)
        rows = [
            ("--help over import torch", *help_over_import(), 1 / 4),
            ("second verdict over a fresh process", *second_over_fresh(root), 1 / 3),
            ("later check over MCP, over the first", *later_check_over_mcp(root), 0.4),
            ("inspect over bench, on attention", *inspect_over_bench(root), 1 / 4),
            ("tune attention, minutes", minutes, kernels, 5),
            ("tune attention, GiB", gibibytes, kernels, 4),
        ]
    for name, value, detail, target in rows:
        print(f"{name:38}{value:6.2f}  at most {target:.2f}  {'ok' if value <= target else 'MISSED'}  ({detail})")
    return int(any(value > target for _, value, _, target in rows))


if __name__ == "__main__":
    sys.exit(main())
