import functools
import os
import signal
import tempfile

import pytest
from support import SOFTMAX

from workbench.evaluation.evaluator import Evaluator


def pytest_configure(config):
    """Only `pytest -m gpu` sees a GPU, so that every other test behaves the same on all machines."""
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # Idle threads would spin on the cores that workers need.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # As for users. Hundreds of processes would compile the package.
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's `&` has it ignored, also by what tests start.
    if config.option.markexpr != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        locks = tempfile.TemporaryDirectory(prefix="workbench-locks-")  # Each of xdist's workers has GPUs of its own.
        os.environ["WORKBENCH_LOCK_DIR"] = locks.name
        config.add_cleanup(locks.cleanup)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name == "gpu":
            item.add_marker("gpu")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU: run `make gpu-check` on one")


@pytest.fixture(scope="session")
def softmax():
    """An Evaluator of the small softmax problem."""
    with Evaluator(SOFTMAX) as evaluator:
        evaluator.prepare(timed=False)
        yield evaluator


@pytest.fixture
def open_evaluator(softmax):
    """Opens Evaluators of other problems. They share one fork server, which takes seconds to start."""
    return functools.partial(Evaluator, server=softmax.server)
