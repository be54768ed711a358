"""Tells the user's frames from those of libraries, in the text that the profiler gives them."""

import re
import sys
from typing import NamedTuple

_FRAME = re.compile(r"(.+)\((\d+)\): (.*)")
# The profiler strips the sys.path prefix from file names, so a library can be recognised only by its package name.
_LIBRARIES = sys.stdlib_module_names | set(
    re.findall(
        r"\w+",
        "torch torchvision torchaudio torchmetrics triton numpy pandas scipy sklearn PIL tqdm transformers diffusers "
        "accelerate datasets peft timm lightning pytorch_lightning deepspeed apex einops IPython ipykernel workbench",
    )
)


class Frame(NamedTuple):
    file: str
    line: int
    function: str

    @property
    def file_name(self) -> str:
        return self.file.rpartition("/")[2]

    @property
    def is_users(self) -> bool:
        installed = re.search(r"(site|dist)-packages/|/lib/python\d|^<(?!ipython)|workbench/profiling/", self.file)
        return not installed and self.file.partition("/")[0].removesuffix(".py") not in _LIBRARIES


def frame_of(text: str) -> Frame | None:
    found = _FRAME.fullmatch(text.strip().replace("\\", "/")) if len(text) < 1000 else None
    return Frame(found[1], int(found[2]), found[3]) if found else None


def innermost_user_frame(stack: str) -> str:
    """Returns the user's innermost "file:line" in an old trace's "Call stack", which lists the call sites."""
    frames = filter(None, map(frame_of, stack.split(";")))
    return next((f"{frame.file_name}:{frame.line}" for frame in frames if frame.is_users), "")
