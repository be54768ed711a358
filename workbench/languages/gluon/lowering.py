"""Asks Triton's back end for the two things that it decides after the IR: where buffers lie, and which fences it adds.

Both differ between versions of Triton, and both decide whether a kernel has a race. The interfaces are private.
"""

import contextlib
import functools
import re
from dataclasses import dataclass
from typing import Any
from unittest import mock

from triton._C.libtriton import ir, nvidia
from triton.backends.compiler import GPUTarget, Language
from triton.compiler.compiler import make_backend

from workbench import scratch
from workbench.languages.faults import DoesNotCompile, Unsupported
from workbench.languages.triton import ttgir
from workbench.languages.triton.ir import Locations

_BEYOND = {
    r'"ttg.num-ctas" = (?!1 )': "clusters of several blocks",
    r"tensor_memory": "Blackwell's tensor memory",
    r"tensordesc_im2col": "im2col copies",
    r'ttg.target = "hip': "Gluon for AMD's GPUs",
}


@dataclass(frozen=True)
class Lowering:
    """Ops are known by their row in the IR's text."""

    shared_bytes: int
    offsets: dict[int, int]
    """Where each buffer begins in shared memory, and the scratch space of each op that needs some."""
    fenced: set[int]
    """The ops in front of which the compiler puts a proxy fence of its own."""


class _FarEnough(Exception):
    pass


@functools.cache
def lower(text: str) -> Lowering:
    for pattern, feature in _BEYOND.items():
        if re.search(pattern, text):
            raise Unsupported(f"the interpreter cannot run {feature}")
    lowered = _up_to_llvm(text)
    locations, offsets, fenced = Locations(lowered), {}, set()
    for row in lowered.splitlines():
        origin = locations.line(row.rpartition(" loc(")[2])
        if found := re.search(r"allocation.offset = (\d+)", row):
            offsets[origin] = int(found[1])
        if "ttng.fence_async_shared" in row:
            fenced.add(origin)
    return Lowering(int(re.findall(r"ttg.shared = (\d+)", lowered)[0]), offsets, fenced)


def _up_to_llvm(text: str) -> str:
    """Runs the back end's own passes until it would convert to LLVM, and returns the IR at that point."""
    backend = make_backend(GPUTarget("cuda", int(re.findall(r'ttg.target = "cuda:(\d+)', text)[0]), 32))
    context, stages = ir.context(), dict[str, Any]()
    ir.load_dialects(context)
    backend.load_dialects(context)
    backend.add_stages(stages, backend.parse_options({}), Language.GLUON)
    with scratch.Folder() as folder:
        path = folder / "kernel.ttgir"
        path.write_text(ttgir.without_locations(text))  # The parser then locates each op at its row of this file.
        module = ir.parse_mlir_module(str(path), context)
    module.context = context

    def stop(passes: Any, *_: Any) -> None:
        try:
            passes.run(module, "lowering")
        except RuntimeError as error:
            raise DoesNotCompile(f"the compiler refuses it: {error}") from error
        raise _FarEnough

    with mock.patch.object(nvidia.passes.ttgpuir, "add_to_llvmir", stop), contextlib.suppress(_FarEnough):
        stages["llir"](module, {})
    return str(module)
