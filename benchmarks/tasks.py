"""On how many of another project's tasks the built-in agent reaches a passing start, and how soon the others end.

    python benchmarks/tasks.py RUNS FOLDER [FOLDER ...]

Each folder is tuned as by `workbench tune FOLDER --effort quick`, with any GPU hidden, going on from the runs in RUNS.
"""

import contextlib
import os
import sys
import time
from collections import Counter
from pathlib import Path

from workbench.cli.suite import verdict_of
from workbench.problems.locate import problems_in
from workbench.records import quiet
from workbench.text import one_line
from workbench.tuning.suite import Suite


def survey(folder: str, runs: Path) -> None:
    verdicts: Counter[str] = Counter()
    slowest_s = 0.0
    with contextlib.closing(Suite(problems_in(folder), runs, {"effort": "quick"}, None, quiet, quiet)) as suite:
        began = time.monotonic()
        for task in suite.outcomes():
            (verdict, reason), took_s, began = verdict_of(task), time.monotonic() - began, time.monotonic()
            verdicts[verdict] += 1
            slowest_s = max(slowest_s, 0 if verdict == "pass" else took_s)
            print(f"{task.name}: {verdict}, {took_s:.0f} s. {one_line(reason, 500)}", flush=True)
    print(f"{folder}: {dict(verdicts)}. The slowest task without a pass took {slowest_s:.0f} s.\n")


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    for each in sys.argv[2:]:
        survey(each, Path(sys.argv[1]))
