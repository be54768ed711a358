"""The errors that are shown to the user as one message. A failed candidate is no error, but a value with a verdict."""

import errno

REINSTALL = "Install the workbench again: with pip, or in a clone with `make install`."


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
