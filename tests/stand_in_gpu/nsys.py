"""A stand-in for nsys. It really runs its command, and reports the profiled NVTX ranges, each with one kernel."""

import json
import os
import sqlite3
import subprocess
import sys
from pathlib import Path

MAGIC = "NVIDIA Tegra Profiler Report\n"
verb, *words = sys.argv[1:]
flags = dict(word.split("=", 1) for word in words if word.startswith("--") and "=" in word)

if verb == "profile":
    assert flags["--capture-range"] == "cudaProfilerApi" and "nvtx" in flags["--trace"]
    program = subprocess.Popen(words[words.index(sys.executable) :])
    assert program.wait() == 0
    events = map(json.loads, Path(os.environ["CUDA_STAND_IN_LOG"]).read_text().splitlines())
    ranges = [each for each in events if each["pid"] == program.pid and each["event"] == "range" and each["profiled"]]
    Path(flags["--output"]).write_text(MAGIC + json.dumps(ranges))
else:
    assert (verb, flags["--type"]) == ("export", "sqlite")
    ranges = json.loads(Path(words[-1]).read_text().removeprefix(MAGIC))
    with sqlite3.connect(flags["--output"]) as file:
        file.execute("CREATE TABLE StringIds AS SELECT 1 AS id, 'void strided_rows<true>(float*)' AS value")
        file.execute("CREATE TABLE NVTX_EVENTS (start, end, text)")
        file.execute("CREATE TABLE CUPTI_ACTIVITY_KIND_KERNEL (start, end, demangledName)")
        file.executemany("INSERT INTO NVTX_EVENTS VALUES (:start, :end, :text)", ranges)
        file.executemany("INSERT INTO CUPTI_ACTIVITY_KIND_KERNEL VALUES (:start, :start + 1000, 1)", ranges)
