"""The speed and memory of `analyze` on PyTorch traces: python benchmarks/traces.py PYTHON [TRACE ...]

PYTHON is an interpreter with HolisticTraceAnalysis installed. The traces are by default those of ../shared/profiles;
the first is also repeated to 1 GB in the temporary folder. Targets are judged by CPU time, which a busy machine
disturbs least. Exits 1 if one is missed.
"""

import gzip
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median_low
from typing import NamedTuple

SHARED = Path(__file__).parents[2] / "shared" / "profiles" / "torch"
# Both end by printing the CPU time of their work, without the imports.
OURS = """
import sys, time, numpy.ma
from workbench.cli import app, bottlenecks, screen
from workbench.profiling.timeline import analysis, comparison, page
began, sys.argv[1:] = time.process_time(), ["analyze", sys.argv[1], "--json"]
try:
    app.main()
finally:
    print(time.process_time() - began)
"""
THEIRS = """
import sys, time
from hta.trace_analysis import TraceAnalysis
began = time.process_time()
analysis = TraceAnalysis(trace_files={0: sys.argv[1]}, trace_dir="/")
analysis.get_temporal_breakdown(visualize=False)
analysis.get_gpu_kernel_breakdown(visualize=False)
print(time.process_time() - began)
"""


class Cost(NamedTuple):
    status: int
    output: str
    work_s: float
    cpu_s: float
    wall_s: float
    peak_gib: float


def run(python: str, program: str, trace: Path) -> Cost:
    with tempfile.TemporaryFile("w+") as output:
        began = time.perf_counter()
        process = subprocess.Popen([python, "-c", program, trace.absolute()], stdout=output, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        wall_s, process.returncode = time.perf_counter() - began, os.waitstatus_to_exitcode(status)
        output.seek(0)
        printed, _, last = output.read().rstrip().rpartition("\n")
    work_s = float(last) if re.fullmatch(r"[\d.e-]+", last) else float("nan")
    return Cost(process.returncode, printed, work_s, usage.ru_utime + usage.ru_stime, wall_s, usage.ru_maxrss / 2**20)


def repeat(trace: Path, size_bytes: float, out: Path) -> int:
    """Writes its events again and again, later and with new correlations, and gives the number of copies."""
    data = trace.read_bytes()
    whole = json.loads(gzip.decompress(data) if trace.suffix == ".gz" else data)
    events = [each for each in whole.pop("traceEvents") if each["ph"] != "M"]
    timed = [each for each in events if each["ph"] == "X"]
    length = round(max(each["ts"] + each["dur"] for each in timed) - min(each["ts"] for each in timed)) + 1
    pieces = re.split(r'("ts": |"correlation": )(\d+)', json.dumps(events)[1:-1])
    numbers = [
        (int(number), length if "ts" in key else 10**9) for key, number in zip(pieces[1::3], pieces[2::3], strict=True)
    ]
    copies = 0
    with out.open("w") as file:
        file.write(json.dumps(whole | {"traceEvents": []})[:-2])
        while file.tell() < size_bytes:
            pieces[2::3] = [str(number + copies * stride) for number, stride in numbers]
            file.write("," * bool(copies) + "".join(pieces))
            copies += 1
        file.write("]}")
    return copies


def against_hta(python: str, traces: list[Path]) -> list[tuple[str, float, float]]:
    print(f"{'ours / theirs, median seconds':34}{'CPU':>14}{'without imports':>18}{'wall':>16}")
    pairs = []
    for trace in traces:
        turns = [(run(sys.executable, OURS, trace), run(python, THEIRS, trace)) for _ in range(3)]
        ours, theirs = (Cost(*map(median_low, zip(*side, strict=True))) for side in zip(*turns, strict=True))
        assert ours.status == 0, ours.output
        if theirs.status:
            print(f"{trace.name:34}  Holistic Trace Analysis fails on it", flush=True)
            continue
        pairs.append((ours, theirs))
        cells = (f"{getattr(ours, name):.2f} / {getattr(theirs, name):.2f}" for name in ("cpu_s", "work_s", "wall_s"))
        print("{:34}{:>14}{:>18}{:>16}".format(trace.name, *cells), flush=True)
    if not pairs:
        sys.exit(f"Holistic Trace Analysis read no trace. Check that {python} can import hta.trace_analysis.")
    return [
        ("worst CPU time over theirs", max(ours.cpu_s / theirs.cpu_s for ours, theirs in pairs), 0.5),
        ("the same without imports", max(ours.work_s / theirs.work_s for ours, theirs in pairs), 0.5),
    ]


def at_scale(trace: Path, file: Path) -> list[tuple[str, float, float]]:
    launches = sum(each["calls"] for each in json.loads(run(sys.executable, OURS, trace).output)["kernels"])
    rates = []
    for size_bytes in (0.125e9, 1e9):
        copies = repeat(trace, size_bytes, file)
        cost, gigabytes = run(sys.executable, OURS, file), file.stat().st_size / 1e9
        assert sum(each["calls"] for each in json.loads(cost.output)["kernels"]) == copies * launches
        print(
            f"{gigabytes:.2f} GB: {cost.work_s:.1f} s of CPU, {cost.wall_s:.1f} s, {cost.peak_gib:.2f} GiB", flush=True
        )
        rates.append(cost.work_s / gigabytes)
    os.truncate(file, file.stat().st_size - 1001)
    refusal = run(sys.executable, OURS, file)
    assert refusal.status == 2 and "truncated" in refusal.output
    return [
        ("GiB for 1 GB", cost.peak_gib, 2),
        ("time a byte, at 1 GB over at 125 MB", rates[1] / rates[0], 1.25),
        ("refusing it truncated, over reading", refusal.cpu_s / cost.cpu_s, 0.1),
    ]


def main() -> int:
    traces = [Path(each) for each in sys.argv[2:]] or sorted(SHARED.glob("*.json*"))
    if len(sys.argv) < 2 or not traces:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        rows = [*against_hta(sys.argv[1], traces), *at_scale(traces[0], Path(scratch, "large.json"))]
    for name, value, target in rows:
        print(f"{name:38}{value:6.2f}  at most {target:.2f}  {'ok' if value <= target else 'MISSED'}")
    return int(any(value > target for _, value, target in rows))


if __name__ == "__main__":
    sys.exit(main())
