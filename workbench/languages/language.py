"""The Language protocol. A new language is a subpackage whose __init__.py has a `LANGUAGE`, and a prompt template.

That __init__.py is imported even for `--help`, so it imports PyTorch and the compilers only inside its methods.
"""

from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Literal, Protocol

if TYPE_CHECKING:
    from workbench.hardware.gpus import Gpu
    from workbench.languages.launch import Launch, Pause

Purpose = Literal["simulate", "inspect", "compile ahead", "start"]
"""What a child process does with launches. `compile ahead` is `inspect` that also caches binaries for a real GPU."""


class Language(Protocol):
    title: str
    markers: frozenset[str] = frozenset()
    """A file that uses one of these names is in this language. The default language has none."""
    extends: str | None = None
    """The language that this one adds to. A run that names no language may go on from that one to this."""
    vendors: tuple[str, ...] = ("nvidia", "amd")
    needs_without_a_gpu: str | None = None
    """A program that must be on PATH for this language's kernels to be judged on the CPU."""
    is_written_by_inductor: bool = False
    export_dependencies: tuple[str, ...] = ()
    """The modules that an exported kernel imports."""
    export_tests: tuple[str, ...] = ()
    """The templates that an export's tests need."""

    def warm_up(self) -> None:
        """Does imports and other work once, before any fork. It must not touch a GPU or start a thread."""

    def intercept(self, on_launch: Callable[["Launch"], None], pause: "Pause", gpu: "Gpu", purpose: Purpose) -> None:
        """Makes every later launch in this process compile for `gpu` and go to `on_launch` instead of the driver."""

    def carried_modules(self) -> list[ModuleType]:
        """Returns the workbench's modules that a kernel needs at run time. An export carries copies of them."""
        return []

    def carried_files(self) -> list[str]:
        """Returns the paths, within the subpackage, of other files that those modules read."""
        return []
