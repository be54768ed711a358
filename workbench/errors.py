"""The errors that are shown to the user as one message. A failed candidate is no error, but a value with a verdict."""

import errno
import re

REINSTALL = "Install the workbench again: with pip, or in a clone with `make install`."
OUT_OF_MEMORY = "The machine ran out of memory. Close other programs, give fewer --jobs, or raise the memory limit."


class UserError(Exception):
    """The input is bad or the set-up is broken. The message names the thing, the cause and the next step."""


class ProblemError(UserError):
    """The problem is at fault, so no candidate can be judged against it."""


class NoStart(UserError):
    """The problem is sound, but the built-in agent has no kernel to start from."""


class DeviceError(UserError):
    """The GPU or its machine is at fault, so the same work may succeed on another."""


class AgentError(Exception):
    """The agent cannot go on: a bad key, an unknown model, or a server that keeps failing."""


def describe_os_error(error: OSError) -> str:
    step = ". Make room" if error.errno in (errno.ENOSPC, errno.EDQUOT) else ""
    return f"Cannot use {error.filename or 'a file'}: {error.strerror or error}{step}"


def bytes_refused(error: BaseException) -> float | None:
    """Returns the size of the allocation on the host that this error refuses, 0 if it does not say, or else None."""
    if found := re.search(r"DefaultCPUAllocator: .*allocate (\d+) bytes", str(error)):
        return int(found[1])
    if isinstance(error, MemoryError) or "std::bad_alloc" in str(error) or getattr(error, "errno", 0) == errno.ENOMEM:
        found = re.search(r"allocate ([\d.]+) ([KMGTPE])iB", str(error))  # NumPy's.
        return float(found[1]) * 1024 ** (1 + "KMGTPE".index(found[2])) if found else 0
    return None
