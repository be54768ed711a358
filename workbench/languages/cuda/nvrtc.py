"""Compiles CUDA source with NVRTC, through CuPy's binding. No driver is needed."""

import base64
import ctypes
import functools
import importlib.util
import json
import re
from dataclasses import dataclass
from pathlib import Path

from workbench.languages.cuda import signature
from workbench.languages.cuda.cache import cached
from workbench.languages.cuda.source import CudaSource
from workbench.languages.faults import DoesNotCompile, DoesNotFit, NoCompiler

FILE_NAME = "/kernel.cu"  # A relative name would put the working directory into the cubin.
NATIVE = Path(__file__).parent / "native"
MAX_ERRORS = 5
_C_HEADERS = "assert float inttypes limits math stddef stdint stdio stdlib string time"
_OTHER_HEADERS = (
    "cuda.h cuda_runtime.h cuda_runtime_api.h device_launch_parameters.h cublas_v2.h stdbool.h unistd.h "
    "algorithm chrono fstream iomanip iostream memory random sstream stdexcept string vector"
)
_STANDARD_HEADERS = [*(f"{each}.h" for each in _C_HEADERS.split()), *(f"c{each}" for each in _C_HEADERS.split())]
_STANDARD_HEADERS += _OTHER_HEADERS.split()
"""The host's headers that kernels' files include. native/standard.h has the little of them that device code uses."""
_FROM_LIBCU = ("array", "limits", "tuple", "type_traits", "utility")
# The mangled name of an instance of this variable template gives the kernel's type, with macros and aliases resolved.
_PROBE = "\ntemplate <class Function> __device__ char workbench_type_of;\n"


@dataclass(frozen=True, eq=False)
class Compiled:
    source: CudaSource
    symbol: str
    parameters: tuple[signature.Parameter, ...]
    cubin: bytes
    ptx: str
    """The PTX that the cubin was assembled from."""
    registers: int
    static_shared_bytes: int
    max_threads: int
    """The most threads per block, from __launch_bounds__ if the kernel declares it."""


@functools.cache
def compile_for(source: CudaSource, arch: int) -> Compiled:
    try:
        from cupy_backends.cuda.libs import nvrtc  # This is cupy.cuda.nvrtc, and saves a second of imports.

        version = nvrtc.getVersion()
    except (ImportError, RuntimeError, OSError) as error:
        raise NoCompiler(
            f"NVRTC, which compiles CUDA, cannot be loaded ({error}). Install cupy-cuda13x and nvidia-cuda-nvrtc, "
            "or for a CUDA 12 driver cupy-cuda12x and nvidia-cuda-nvrtc-cu12."
        ) from None

    options = [
        f"--gpu-architecture=sm_{arch}{'a' if arch >= 90 else ''}",
        *("--std=c++17", "--generate-line-info", "--ptxas-options=-v", "--device-as-default-execution-space"),
        "--pre-include=short_names.h",
        *(f"--include-path={folder}" for folder in _include_folders()),
    ]
    headers = {name.encode(): b"#include <workbench.h>" for name in _STANDARD_HEADERS}
    as_std = "#include <workbench.h>\n#include <cuda/std/{}>\nnamespace std {{ using namespace cuda::std; }}\n"
    headers |= {name.encode(): as_std.format(name).encode() for name in _FROM_LIBCU}
    headers[b"short_names.h"] = b"typedef unsigned uint;\ntypedef unsigned short ushort;\n"  # nvcc always has these.
    # As options, macros would come before NVRTC's own header, which a name such as T breaks.
    headers[b"short_names.h"] += "".join(f"#define {name} {value}\n" for name, value in source.defines).encode()
    headers[b"workbench.h"] = (NATIVE / "standard.h").read_bytes()

    def make(path: Path) -> None:
        program = nvrtc.createProgram(source.text + _PROBE, FILE_NAME, list(headers.values()), list(headers))
        names = [source.name, f"&workbench_type_of<decltype({source.name})>"]
        try:
            for name in names:
                nvrtc.addNameExpression(program, name)
            nvrtc.compileProgram(program, options)
            made = {
                "names": [nvrtc.getLoweredName(program, name) for name in names],
                # CuPy drops the last byte, a zero, as if the cubin were a string.
                "cubin": base64.b64encode(nvrtc.getCUBIN(program) + b"\0").decode(),
                "ptx": nvrtc.getPTX(program).decode(errors="replace"),
            }
        except nvrtc.NVRTCError as error:
            raise _refusal(source, nvrtc.getProgramLog(program) or str(error)) from None
        else:
            path.write_text(json.dumps(made | {"log": nvrtc.getProgramLog(program)}))
        finally:
            nvrtc.destroyProgram(program)

    ingredients = (source.text + _PROBE, source.name, options, headers, version)
    return _read(source, json.loads(cached(ingredients, ".json", make).read_text()))


def _include_folders() -> list[Path]:
    """Returns the include paths. The CUDA toolkit's headers come with Triton, and CUB and libcu++ with CuPy."""
    triton, cupy = (Path(getattr(importlib.util.find_spec(name), "origin", "")).parent for name in ("triton", "cupy"))
    cccl = cupy / "_core/include/cupy/_cccl"
    return [triton / "backends/nvidia/include", *(cccl / name for name in ("libcudacxx", "cub", "thrust"))]


def _read(source: CudaSource, made: dict) -> Compiled:
    symbol, probe = made["names"]
    entry = re.search(rf"\.entry {re.escape(symbol)}\([^{{]*", made["ptx"])
    if entry is None:
        raise DoesNotCompile(_no_such_kernel(source))
    usage = made["log"].partition(f"Compiling entry function '{symbol}'")[2].partition("Used ")[2].partition("\n")[0]
    shared, bound = re.search(r"(\d+) bytes smem", usage), re.search(r"\.maxntid (\d+)", entry[0])
    return Compiled(
        source=source,
        symbol=symbol,
        parameters=signature.parameters(_demangle(probe), source.text, source.name, entry[0]),
        cubin=base64.b64decode(made["cubin"]),
        ptx=made["ptx"],
        registers=int(usage.split()[0]),
        static_shared_bytes=int(shared[1]) if shared else 0,
        max_threads=int(bound[1]) if bound else 1024,
    )


def _demangle(symbol: str) -> str:
    demangle = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    demangle.restype = ctypes.c_char_p
    return demangle(symbol.encode(), None, None, None).decode()


def _no_such_kernel(source: CudaSource) -> str:
    return f'the source has no kernel `{source.name}`. Declare it as extern "C" __global__ void {source.name}(...).'


def _refusal(source: CudaSource, log: str) -> DoesNotCompile | DoesNotFit:
    if found := re.search(r"too much shared data \((\w+) bytes, (\w+) max", log):
        return DoesNotFit(
            f"does not fit the GPU: {source.name} declares {int(found[1], 0)} bytes of __shared__ arrays, and the "
            f"limit is {int(found[2], 0)}. For more, use `extern __shared__` and pass shared_bytes."
        )
    errors = [line for line in log.splitlines() if re.search(r"\b(error|fatal) *(#[\w-]+)?:", line)] or [log]
    if errors[0].startswith("__nv_name_map"):
        return DoesNotCompile(_no_such_kernel(source))
    place = re.compile(rf"{FILE_NAME}\((\d+)\)")
    own = [line for line in errors if not line.startswith("__nv_name_map")][:MAX_ERRORS]
    message = place.sub(lambda at: source.describe(int(at[1])), "\n".join(own))
    message = re.sub(r"^/[^\n(]*/", "", message, flags=re.MULTILINE)
    first = place.search(log, log.find(errors[0]))
    return source.fault(DoesNotCompile, f"the compiler refuses it: {message}", int(first[1]) if first else 0)
