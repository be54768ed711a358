"""How many of KernelBench's level 1 tasks load, and on how many the built-in agent reaches a passing kernel.

    python benchmarks/kernelbench.py KernelBench/KernelBench/level1 RUNS

It runs `workbench tune` on the folder with any GPU hidden, and goes on from the runs that RUNS already holds.
Exits 1 if a target is missed.
"""

import json
import os
import re
import sys
from collections import Counter, defaultdict

from speed import WORKBENCH, run_with_peak_memory

FAMILIES = {
    "convolution": "conv",
    "product": "mat(mul|rix_(?!scalar))|attention",
    "normalisation": "norm|softmax",
    "pooling": "pool",
    "reduction": "reduction|arg(max|min)",
    "scan": "cum",
    "loss": "loss",
    "elementwise": "",
}
"""By the first pattern that a task's name matches."""
MOSTLY_PASSING = ("elementwise", "normalisation", "pooling", "reduction", "loss")


def main(tasks: str, runs: str) -> int:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    output, gibibytes = run_with_peak_memory([WORKBENCH, "tune", tasks, "--effort", "quick", "--out", runs, "--json"])
    verdicts: dict[str, Counter] = defaultdict(Counter)
    for task in json.loads(output)["tasks"]:
        family = next(name for name, pattern in FAMILIES.items() if re.search(pattern, task["name"].lower()))
        verdicts[family][task["verdict"]] += 1
        if task["verdict"] != "pass":
            print(f"{task['name']}: {task['verdict']}. {task['reason']}")
    total = sum(verdicts.values(), Counter())
    print(f"\n{'':14} tasks  load  pass")
    for name, counts in [*sorted(verdicts.items()), ("all", total)]:
        print(f"{name:14}{counts.total():6}{counts.total() - counts['refused']:6}{counts['pass']:6}")
    print(f"Peak memory of all processes together: {gibibytes:.1f} GiB")
    most = all(2 * verdicts[name]["pass"] > verdicts[name].total() for name in MOSTLY_PASSING)
    return int(not (total.total() - total["refused"] >= 95 and total["pass"] >= 35 and most and gibibytes <= 4))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) == 3 else __doc__)
