"""One scripted run of 300 rounds. Run it on an idle machine: python benchmarks/long_run.py

Every fifth kernel is a gain, so the run never reaches a plateau. The four between cost the same from first to last.
Early rounds are set against late ones, once the prompt's list of ideas is full. Exits 1 if a target is missed.
"""

import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean, median

import psutil

import workbench
from workbench.agents.protocol import Channel, Prompt, Proposal
from workbench.records import Progress
from workbench.runs.reader import Run

ROUNDS, EARLY, LATE = 300, slice(70, 110), slice(260, 300)
FLAT = 1.1
PROBLEM = """import torch
from workbench import Problem

def inputs(size, dtype, device):
    return (torch.randn(size, dtype=dtype, device=device),)

problem = Problem(reference=lambda x: 2 * x, inputs=inputs, shapes=[{"size": 2**26}], dtype=torch.float32)
"""
KERNEL = """import torch
import triton
import triton.language as tl

@triton.jit
def double_{number}(x_ptr, y_ptr, size, passes):
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    for _ in range(passes):
        tl.store(y_ptr + at, {factor} * tl.load(x_ptr + at, mask=at < size), mask=at < size)

def run(x):
    y = torch.empty_like(x)
    double_{number}[(triton.cdiv(x.numel(), 1024),)](x, y, x.numel(), 2 + {passes} * x.numel() // 2**26)
    return y
"""


class Script:
    description, priced = "a script", True
    channel: Channel = "reply"

    def __init__(self) -> None:
        self.prompt_characters: list[int] = []

    def propose(self, request: Prompt, progress: Progress) -> Proposal:
        self.prompt_characters.append(len(request.whole))
        number = len(self.prompt_characters)
        passes = round(250 * 0.975 ** (number // 5)) if number % 5 == 0 else 250
        kernel = KERNEL.format(number=number, factor=3 if number % 5 == 2 else 2, passes=passes)
        return Proposal(reply=kernel, kernel=kernel, idea=f"Idea number {number}", plan="A plan. " * 50)


def memory_mib() -> float:
    """Of this process and all that it started, with shared pages counted once."""
    ours = psutil.Process()
    return sum(each.memory_full_info().pss for each in (ours, *ours.children(recursive=True))) / 2**20


def cpu_seconds(*arguments: object) -> float:
    def once() -> float:
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        subprocess.run([sys.executable, "-m", "workbench", *map(str, arguments)], check=True, capture_output=True)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime

    return median(once() for _ in range(3))


def main() -> int:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    script, seconds, memory, last = Script(), [], [], [time.perf_counter()]
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        os.environ.update(XDG_CACHE_HOME=scratch)
        (root / "problem.py").write_text(PROBLEM)
        (root / "start.py").write_text(KERNEL.format(number=0, factor=2, passes=250))

        def on_round(run: Run) -> None:
            if run.agent_rounds:
                seconds.append(time.perf_counter() - last[0])
                memory.append(memory_mib())
            if run.agent_rounds == ROUNDS // 3:
                shutil.copytree(run.folder, root / "third")
            last[0] = time.perf_counter()

        run = workbench.tune(
            root, out=root / "runs", proposer=script, effort="thorough", rounds=ROUNDS, on_round=on_round
        )
        assert run.agent_rounds == ROUNDS, run.stopped
        series = {"seconds a round": seconds, "memory, MiB": memory, "prompt, characters": script.prompt_characters}
        rows = [(name, mean(values[EARLY]), mean(values[LATE]), FLAT) for name, values in series.items()]
        for command in ("show", "report"):
            rows.append(
                (f"{command}, seconds", cpu_seconds(command, root / "third"), cpu_seconds(command, run.folder), 3)
            )
        sizes = [(folder / "report.html").stat().st_size / 1000 for folder in (root / "third", run.folder)]
        rows.append(("report.html, kB", sizes[0], sizes[1], 3 * FLAT))
    for name, early, late, most in rows:
        print(f"{name:20}{early:10.2f}{late:10.2f}{late / early:7.2f}x  at most {most:.1f}x")
    return int(any(late > most * early for _, early, late, most in rows))


if __name__ == "__main__":
    sys.exit(main())
