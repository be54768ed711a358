"""How a launch can fail in the simulation of a GPU."""

import contextlib
from collections.abc import Iterator


class LaunchFault(Exception):
    """`line` is the line of the candidate's file, where it is known."""

    line = 0


class BadAccess(LaunchFault):
    """The kernel touched memory that is not its own."""


class DeviceFault(LaunchFault):
    """The GPU would have stopped this launch."""


class DoesNotCompile(LaunchFault):
    """The compiler refuses the kernel."""


class DoesNotFit(LaunchFault):
    """The kernel compiles, but the GPU would refuse to load or launch it."""


class NoCompiler(LaunchFault):
    """The installation is at fault."""


class Unsupported(LaunchFault):
    """The kernel may be right, but only a GPU can run it."""


class NeedsGpu(Unsupported, RuntimeError):
    """The launcher wants what only a real device has. Libraries that probe for a GPU expect a RuntimeError."""

    def __str__(self) -> str:
        return f"{self.args[0]}, so only a GPU can judge it"


@contextlib.contextmanager
def not_the_kernels_fault() -> Iterator[None]:
    """Around a simulation, whose own bugs must neither blame the candidate nor let it pass."""
    try:
        yield
    except LaunchFault:
        raise
    except Exception as error:
        raise Unsupported(f"the workbench failed to simulate it ({type(error).__name__}: {error})") from error
