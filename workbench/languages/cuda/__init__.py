"""CUDA C++ kernels are compiled by NVRTC, and emulated from their PTX."""

from types import ModuleType
from typing import Any

from workbench.languages.language import Language, Purpose


class Cuda(Language):
    title = "CUDA"
    markers = frozenset({"CudaKernel"})
    vendors = ("nvidia",)
    needs_without_a_gpu = "g++"
    export_dependencies = ("cupy", "filelock", "ml_dtypes", "numpy")

    def warm_up(self) -> None:
        from workbench.languages.cuda import launch  # noqa: F401

    def intercept(self, on_launch: Any, pause: Any, gpu: Any, purpose: Purpose) -> None:
        from workbench.languages.cuda import launch

        launch.intercept(on_launch, pause, gpu)

    def carried_modules(self) -> list[ModuleType]:
        from workbench import caches, errors, scratch
        from workbench.languages import faults
        from workbench.languages.cuda import api, cache, driver, nvrtc, request, signature, source, tensor_map

        return [api, cache, driver, nvrtc, request, signature, source, tensor_map, faults, errors, caches, scratch]

    def carried_files(self) -> list[str]:
        return ["native/standard.h"]


LANGUAGE = Cuda()
