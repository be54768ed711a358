"""Records a run's software versions, with a hash of the workbench's source to show changes between releases."""

import contextlib
import functools
import hashlib
import platform
from importlib import metadata
from pathlib import Path

import workbench
from workbench.costmodel import cost_model

COST_MODEL = "cost model"
SOURCE = "workbench source"
_LIBRARIES = ("torch", "triton", "numpy", "nvidia-cuda-nvrtc", "nvidia-cuda-nvrtc-cu12")


@functools.cache
def versions() -> dict[str, str]:
    found = {"workbench": workbench.__version__, "python": platform.python_version()}
    for name in _LIBRARIES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found | {SOURCE: _digest("**/*.py", "languages/*/native/*"), COST_MODEL: cost_model.VERSION}


def _digest(*patterns: str) -> str:
    package = Path(workbench.__file__).parent
    files = sorted(file for each in patterns for file in package.glob(each) if package / "shipped" not in file.parents)
    return hashlib.sha256(b"\0".join(file.read_bytes() for file in files)).hexdigest()[:10]
