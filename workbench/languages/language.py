"""The seam for a kernel language. A new one is a subpackage whose __init__.py has a `LANGUAGE`, and a prompt template.

That file is read even for `--help`, so it imports PyTorch and the compilers only inside its methods.
"""

from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Literal, Protocol

if TYPE_CHECKING:
    from workbench.hardware.gpus import Gpu
    from workbench.languages.launch import Launch, Pause

Purpose = Literal["simulate", "inspect", "compile ahead", "start"]
"""What a child does with launches. `compile ahead` is `inspect` for a GPU that is here, and will use the binaries."""


class Language(Protocol):
    title: str
    markers: frozenset[str] = frozenset()
    """A file that uses one of these names is in this language. The default language has none."""
    vendors: tuple[str, ...] = ("nvidia", "amd")
    needs_without_a_gpu: str | None = None
    """A program that must be on PATH for its kernels to be judged on the CPU."""
    is_written_by_inductor: bool = False
    export_dependencies: tuple[str, ...] = ()
    export_tests: tuple[str, ...] = ()
    """These are the modules that an export's kernel imports, and the templates that its tests need."""

    def warm_up(self) -> None:
        """Does imports and other work once, before any fork. It must not touch a GPU or start a thread."""

    def intercept(self, on_launch: Callable[["Launch"], None], pause: "Pause", gpu: "Gpu", purpose: Purpose) -> None:
        """From now on, each launch in this process is compiled for `gpu`, and goes to `on_launch` and not a driver."""

    def carried_modules(self) -> list[ModuleType]:
        """Returns the workbench's modules that a kernel needs at run time. An export carries copies of them."""
        return []

    def carried_files(self) -> list[str]:
        """Returns the paths, within the subpackage, of other files that those modules read."""
        return []
