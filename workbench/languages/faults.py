"""The exceptions with which a kernel launch can fail, whatever its language."""

import contextlib
from collections.abc import Iterator


class LaunchFault(Exception):
    """The base class of launch failures. `line` is 0 if it is unknown, and `file` empty for the candidate's own."""

    line, file = 0, ""
    caller = 0
    """The kernel's own line from which `line` was reached, if that is in an inlined function."""


class BadAccess(LaunchFault):
    """The kernel touched memory that is not its own."""


class DeviceFault(LaunchFault):
    """A GPU would abort or hang on this launch, as after a failed assertion or a deadlock."""


class DoesNotCompile(LaunchFault):
    """The compiler refuses the kernel."""


class DoesNotFit(LaunchFault):
    """The kernel compiles, but the GPU would refuse to load or launch it."""


class NoCompiler(LaunchFault):
    """The compiler cannot be loaded, which is a fault of the installation and not of the kernel."""


class Unsupported(LaunchFault):
    """The kernel may be right, but only a GPU can run it."""


class NeedsGpu(Unsupported, RuntimeError):
    """The candidate's host code needs a real GPU. It is a RuntimeError, which libraries that probe for one expect."""

    def __str__(self) -> str:
        return f"{self.args[0]}, so only a GPU can judge it"


@contextlib.contextmanager
def not_the_kernels_fault() -> Iterator[None]:
    """Turns a bug in the simulator into Unsupported, so that it neither fails the candidate nor lets it pass."""
    try:
        yield
    except LaunchFault:
        raise
    except Exception as error:
        raise Unsupported(f"the workbench failed to simulate it ({type(error).__name__}: {error})") from error
