"""What a measured round of attention costs the GPU, counted on the stand-in: python benchmarks/measured_round.py

It counts the compilations that happen while the GPU's lock is held, and the bytes that pass between the judge and its
child processes, in the second round of a run with empty caches. Exits 1 if anything is compiled under the lock.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
RUN = """
import socket, stand_in, workbench

def counted(method):
    def call(*args):
        stand_in.log("socket", bytes=(count := method(*args)))
        return count
    return call

socket.socket.send, socket.socket.recv_into = counted(socket.socket.send), counted(socket.socket.recv_into)
shapes = [{"batch": 1, "kv_heads": 2, "group": 4, "seq": 128}]
mark = lambda run: stand_in.log("round", done=len(run.rounds))
run = workbench.tune("attention", shapes=shapes, effort="quick", rounds=1, timeout_s=900, on_round=mark)
assert [each.outcome for each in run.rounds] == ["pass", "pass"], run.evaluation(run.agent_rounds).reason
"""


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "events")
        variables = {
            "PYTHONPATH": f"{ROOT / 'tests' / 'stand_in_gpu'}:{ROOT}",
            "PATH": "/usr/bin:/bin",
            "CUDA_VISIBLE_DEVICES": "0",
            "CUDA_STAND_IN_LOG": str(log),
            **dict.fromkeys(("WORKBENCH_LOCK_DIR", "XDG_CACHE_HOME"), folder),
        }
        subprocess.run([sys.executable, "-c", RUN], cwd=folder, env=os.environ | variables, check=True)
        events = [json.loads(line) for line in log.read_text().splitlines()]
    first, last = (next(at for at, each in enumerate(events) if each.get("done") == done) for done in (1, 2))
    compiled = Counter(each["locked"] for each in events[first:last] if each["event"] == "compile")
    print(f"compilations: {compiled.total()}, of which under the GPU's lock: {compiled[True]}")
    for kind, where in (("socket", "through sockets"), ("shared", "written to shared memory")):
        print(f"MB {where}: {sum(each['bytes'] for each in events[first:last] if each['event'] == kind) / 1e6:.1f}")
    return int(compiled[True] > 0)


if __name__ == "__main__":
    sys.exit(main())
