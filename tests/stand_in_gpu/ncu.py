"""A stand-in for ncu. It really runs its command, and replays a recording if one launch fell in the profiled range.

The test that installs it defines PERMITTED and RECORDING in front of this text.
"""
# ruff: noqa: F821

import json
import os
import re
import subprocess
import sys
from pathlib import Path

words = sys.argv[1:]


def value(*flags):
    return next(words[words.index(flag) + 1] for flag in flags if flag in words)


if "--print-metric-instances" in words:  # Every instruction of a kernel named softmax has been sampled once.
    each = "; ".join(f"{0x7F0000 + 16 * place:#x}: 1" for place in range(40))
    print('"Kernel Name","gpu__time_duration.sum","inst_executed","smsp__pcsamp_warps_issue_stalled_barrier"')
    print(f'"","ns","inst","warp"\n"softmax","1000","40 ({each})","40 ({each})"')
    sys.exit()
if "--import" in words or "-i" in words:
    print(Path(value("--import", "-i")).read_text(), end="")
    sys.exit()
assert (value("--clock-control"), value("--profile-from-start")) == ("none", "off")
if not PERMITTED:
    print("==ERROR== ERR_NVGPUCTRPERM - The user does not have permission to access NVIDIA GPU Performance Counters")
    sys.exit(1)
program = subprocess.Popen(words[words.index(sys.executable) :])
assert program.wait() == 0
events = map(json.loads, Path(os.environ["CUDA_STAND_IN_LOG"]).read_text().splitlines())
events = [each for each in events if each["pid"] == program.pid]
if "--kernel-name" in words:  # A whole program's step.
    assert re.search(value("--kernel-name").removeprefix("regex:"), "void strided_rows<(bool)1>(float *)")
    assert [(each["is_on"], each["queued"]) for each in events if each["event"] == "profiler"] == [(1, 0), (0, 0)]
else:
    launches = [each["profiled"] for each in events if each["event"] == "launch"]
    assert launches[-1] and len(launches) > 1 and not any(launches[:-1]), launches
Path(value("-o", "--export")).write_text(Path(RECORDING).read_text())
