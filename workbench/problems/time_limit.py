"""Stops the loading or testing of a problem that takes too long. It runs in this process, so it cannot be killed."""

import contextlib
import ctypes
import threading
from collections.abc import Iterator

from workbench.errors import ProblemError

LEAST_S = 20.0
SHARE_OF_TIMEOUT = 1 / 4


class _TimeIsUp(BaseException):
    """This is no Exception, because those from a reference are caught, and mean that a size is not legal."""


def step_limit_s(timeout_s: float) -> float:
    """Returns how long one step of preparing a problem may take under this --timeout."""
    return max(LEAST_S, SHARE_OF_TIMEOUT * timeout_s)


@contextlib.contextmanager
def limited(doing: str, timeout_s: float) -> Iterator[None]:
    """Raises ProblemError if the block takes over a quarter of --timeout. A running PyTorch operator finishes first."""
    limit_s = min(step_limit_s(timeout_s), threading.TIMEOUT_MAX)
    arguments = (ctypes.c_ulong(threading.get_ident()), ctypes.py_object(_TimeIsUp))
    timer = threading.Timer(limit_s, ctypes.pythonapi.PyThreadState_SetAsyncExc, arguments)
    timer.daemon = True
    try:
        try:
            timer.start()
            yield
        finally:
            timer.cancel()
    except _TimeIsUp:
        raise ProblemError(
            f"{doing} took over {limit_s:g} s. The usual cause is a Python loop over a long axis, or very many layers. "
            "Make those smaller, or raise --timeout."
        ) from None
