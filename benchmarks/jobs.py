"""Two workers against one, each on a core of its own. Run it on an idle machine: python benchmarks/jobs.py

The batch is every shipped kernel of one operator. Each side starts with empty compiler caches. Exits 1 on a miss.
"""

import os
import sys
import tempfile
import time
from contextlib import closing

from workbench import content
from workbench.cluster.messages import Job
from workbench.cluster.places import ThisMachine
from workbench.cluster.pool import Pool
from workbench.problems import locate
from workbench.records import Evaluation, quiet
from workbench.runs.schema import Settings
from workbench.tuning.founding import order_for

TARGET = 1.6


def evaluate_batch(cores: list[int]) -> tuple[float, list[Evaluation | None]]:
    """The seconds from the start of the workers to the last verdict, and the evaluations."""
    file = content.problems()["softmax"]
    order = order_for(file, Settings(effort="quick"))
    jobs = [Job(do="evaluate", order=order, source=kernel.read_text()) for kernel in locate.kernels_of(file)]
    os.sched_setaffinity(0, cores)
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(XDG_CACHE_HOME=cache, TRITON_CACHE_DIR=cache)
        began = time.perf_counter()
        with closing(Pool(ThisMachine("h100", len(cores)), len(cores), print, quiet)) as pool:
            waiting = [pool.start(job, quiet) for job in jobs]
            evaluations = [wait().evaluation for wait in waiting]
            return time.perf_counter() - began, evaluations


def main() -> int:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        sys.exit("This needs two cores.")
    (one_s, alone), (two_s, together) = evaluate_batch(cores[:1]), evaluate_batch(cores[:2])
    assert alone == together and all(each and each.verdict == "pass" for each in alone)
    ratio = one_s / two_s
    print(f"{len(alone)} kernels: {one_s:.0f} s on one worker, {two_s:.0f} s on two: {ratio:.2f}x, at least {TARGET}")
    return int(ratio < TARGET)


if __name__ == "__main__":
    sys.exit(main())
