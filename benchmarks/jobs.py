"""Two workers against one, each on a core of its own. Run it on an idle machine: python benchmarks/jobs.py

Each side starts with empty compiler caches. The target is for candidates of like cost, as a round's are. In the uneven
batch, one worker waits for the other's last and longest. Exits 1 on a miss.
"""

import os
import sys
import tempfile
import time
from contextlib import closing

from workbench import catalog
from workbench.cluster.launcher import LocalLauncher
from workbench.cluster.pool import Pool
from workbench.evaluation.jobs import BenchJob
from workbench.languages import registry
from workbench.records import Evaluation, quiet
from workbench.runs.schema import Settings
from workbench.tuning.create_run import spec_for

TARGET = 1.6
SOFTMAX = catalog.problems()["softmax"]


def batches() -> dict[str, list[str]]:
    sources = [kernel.read_text() for kernel in registry.kernels_of(SOFTMAX)]
    triton = [source for source in sources if "CudaKernel" not in source]
    # Under another name, a kernel is compiled again.
    alike = [source.replace("_kernel", f"_kernel_{copy}") for copy in range(4) for source in triton]
    assert len(set(alike)) == len(alike)
    return {"alike": alike, "uneven": sources}


def evaluate_batch(sources: list[str], cores: list[int]) -> tuple[float, list[Evaluation | None]]:
    """The seconds from the start of the workers to the last verdict, and the evaluations."""
    spec = spec_for(SOFTMAX, Settings(effort="quick"))
    jobs = [BenchJob(spec=spec, source=source) for source in sources]
    os.sched_setaffinity(0, cores)
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(XDG_CACHE_HOME=cache, TRITON_CACHE_DIR=cache)
        began = time.perf_counter()
        with closing(Pool(LocalLauncher("h100", len(cores)), len(cores), print, quiet)) as pool:
            waiting = [pool.start(job, quiet) for job in jobs]
            evaluations = [wait().evaluation for wait in waiting]
            return time.perf_counter() - began, evaluations


def main() -> int:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        sys.exit("This needs two cores.")
    ratios = {}
    for name, sources in batches().items():
        (one_s, alone), (two_s, together) = (evaluate_batch(sources, cores[:count]) for count in (1, 2))
        assert alone == together and all(each and each.verdict == "pass" for each in alone)
        ratios[name] = one_s / two_s
        print(
            f"{len(alone)} {name}: {one_s:.0f} s on one worker, {two_s:.0f} s on two, {ratios[name]:.2f}x", flush=True
        )
    return int(ratios["alike"] < TARGET)


if __name__ == "__main__":
    sys.exit(main())
