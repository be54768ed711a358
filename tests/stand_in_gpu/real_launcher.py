"""Triton's real driver and launcher over the stand-in libcuda.so.1, which TRITON_LIBCUDA_PATH holds."""

import ctypes
import os
from pathlib import Path

import torch
from triton.backends.nvidia.driver import CudaDriver, CudaLauncher


def install(launcher_of):
    """`launcher_of` makes the function that runs a kernel on the stand-in device, once libcuda has taken its launch.

    Triton then finds its driver by itself, and builds it with the C compiler, as on a GPU.
    """
    library = ctypes.CDLL(str(Path(os.environ["TRITON_LIBCUDA_PATH"], "libcuda.so.1")))
    last_launch = (ctypes.c_uint64 * 6).in_dll(library, "last_launch")
    create, launch = CudaLauncher.__init__, CudaLauncher.__call__

    def created(launcher, source, metadata):
        create(launcher, source, metadata)
        launcher.metadata, launcher.run_on_stand_in = metadata, launcher_of(source, metadata)

    def launched(launcher, *raw):
        last_launch[:] = [0] * 6
        launch(launcher, *raw)
        if 0 not in raw[:3]:
            metadata = launcher.metadata
            assert last_launch[:] == [*raw[:3], 32 * metadata.num_warps, metadata.shared, raw[3]], last_launch[:]
            launcher.run_on_stand_in(*raw)

    CudaLauncher.__init__, CudaLauncher.__call__ = created, launched
    CudaDriver.get_empty_cache_for_benchmark = lambda _: torch.empty(2**16, device="cuda")  # Its L2 is tiny.
    torch._C._cuda_getCurrentRawStream = lambda device: torch.cuda.current_stream().cuda_stream
    assert CudaDriver.is_active() == torch.cuda.is_available()
