"""From `CudaKernel.launch` to CuPy: signatures, arguments, limits, the cache, and the calls that reach a GPU."""

import contextlib
import ctypes
import random
import struct
from types import SimpleNamespace

import pytest
import torch
from fixtures.cuda.harness import buffers, emulate, prepare
from sources import LARGE_BYTES, SCALE, scale

from workbench import CudaKernel
from workbench.errors import UserError
from workbench.hardware.gpus import GPUS
from workbench.languages.cuda import driver, nvrtc
from workbench.languages.cuda.signature import BadArguments
from workbench.languages.cuda.source import CudaSource
from workbench.languages.faults import DoesNotCompile, DoesNotFit
from workbench.languages.schedule import Schedule

SPELLINGS = {
    "float*": ["const float*", "float const * __restrict__", "real *", "volatile float* const", "POINTER(float)"],
    "__nv_bfloat16*": ["nv_bfloat16*", "const __nv_bfloat16* __restrict__"],
    "Pair<int, 2>*": ["Pair<int, 1 << 1>*", "const struct Pair<int, (3 - 1)> *"],
    "int": ["int", "const signed", "int32_t"],
    "unsigned long": ["size_t", "long unsigned int"],
    "long long": ["long long int", "const int64_t"],
    "bool": ["bool"],
}


def compiled(text, name="k"):
    return nvrtc.compile_for(CudaSource(text, name, (), __file__), 90)


@pytest.mark.parametrize("seed", range(20))
def test_a_signature_is_read_however_it_is_written(seed):
    draw = random.Random(seed)
    expected = [(f"p{number}", draw.choice(list(SPELLINGS))) for number in range(draw.randrange(9))]

    def gap():
        return draw.choice([" ", "\n\t", " /* a, (b */ ", " // c), d\n"])

    declared = ",".join(gap() + draw.choice(SPELLINGS[kind]) + gap() + name + gap() for name, kind in expected)
    text = f"""#include <cuda_bf16.h>
    #include <cstdint>
    #define POINTER(T) T*
    using real = float;
    template <class T, int N> struct Pair {{ T at[N]; }};
    // __global__ void k(int decoy)
    extern "C" __global__ void k2(int other) {{}}
    extern "C" __global__ void {draw.choice(["", "__launch_bounds__(128, 2)"])}{gap()}k{gap()}({declared}) {{}}"""
    assert [(each.name, each.type) for each in compiled(text).parameters] == expected


def test_templates_and_parameters_without_names():
    kernel = compiled("template <class T> __global__ void k(T rows[], unsigned int, T last = 0) {}", "k<double>")
    assert list(map(str, kernel.parameters)) == ["double* rows", "unsigned int args[1]", "double last"]


def test_scalars_arrive_as_their_parameters_types():
    out = torch.zeros(9, dtype=torch.float64)
    parameters = (
        "double* y, bool a, short b, unsigned c, long long d, float e, double f, __half g, nv_bfloat16 h, int* i"
    )
    body = "".join(f"y[{at}] = {value};" for at, value in enumerate([*"abcdef", "float(g)", "float(h)", "!i"]))
    values = [True, -3, 2**32 - 1, -(2**40), 7, 0.1, 1.5, -2.5]
    emulate(parameters, body, out, *values, None)
    assert out.tolist() == [*values, 1]


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ((torch.zeros(1), 1), r"k\(float\* x, int n, float f\) takes 3 arguments, and `args` holds 2"),
        ((torch.zeros(1).bfloat16(), 1, 1.0), "`float\\* x` of k is given a torch.bfloat16 tensor"),
        ((4096, 1, 1.0), "takes a tensor"),
        ((torch.zeros(1), 1.5, 1.0), "`int n` of k is given 1.5: it takes an integer"),
        ((torch.zeros(1), 2**31, 1.0), "Use long long"),
        ((torch.zeros(1), 1, torch.ones(())), "takes a number"),
    ],
)
def test_wrong_arguments(args, words):
    with pytest.raises(BadArguments, match=words):
        prepare("float* x, int n, float f", "", args)


def test_bits_and_vectors_may_view_any_tensor():
    x = torch.zeros(8, dtype=torch.bfloat16)
    assert len(prepare("uint4* a, void* b, unsigned short* c, char* d", "", [x] * 4).tensors) == 4


@pytest.mark.parametrize("grid", [(2.0,), (1, 1, 1, 1), (), None])
def test_a_grid_is_one_to_three_integers(grid):
    with pytest.raises(BadArguments, match="`grid` must be"):
        prepare("", "", (), grid=grid)


def test_a_missing_kernel_is_named():
    with pytest.raises(DoesNotCompile, match="no kernel `k`"):
        compiled("__device__ void k() {}")


def test_the_disk_cache_spares_the_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    first = compiled("__global__ void k(int* cached) { *cached = 1; }")
    nvrtc.compile_for.cache_clear()
    monkeypatch.delattr("cupy_backends.cuda.libs.nvrtc.compileProgram")
    assert compiled(first.source.text).cubin == first.cubin


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"block": 1025}, "1 to 1024 threads"),
        ({"block": (1, 1, 65)}, "1 to 1024 threads"),
        ({"grid": (1, 65536)}, "axis 0"),
        ({"shared_bytes": 228 * 1024}, "233472 bytes of shared memory and the GPU allows 232448"),
    ],
)
def test_limits(options, words):
    with pytest.raises(DoesNotFit, match=words):
        prepare("float* y", "y[t] = 1;", (torch.zeros(32),), **options)


def test_too_many_registers_for_the_block():
    body = """float v[96];
    for (int i = 0; i < 96; i++) v[i] = y[t + i];
    __syncthreads();
    for (int i = 0; i < 96; i++) y[t - i] = v[i];"""
    with pytest.raises(DoesNotFit, match="__launch_bounds__"):
        prepare("float* y", body, (torch.zeros(32),), block=1024)


def test_launch_bounds_and_static_shared_memory_are_limits():
    with pytest.raises(DoesNotFit, match="512 threads, and the kernel's __launch_bounds__ allow 256"):
        prepare("", "", (), block=512, before='extern "C" __global__ void __launch_bounds__(256) k();')
    with pytest.raises(DoesNotFit, match="declares 400000 bytes"):
        prepare("float* y", "__shared__ float s[100000]; s[t] = t; *y = s[1];", (torch.zeros(1),))


def test_cuda_does_not_compile_for_amd():
    with pytest.raises(DoesNotCompile, match="need an NVIDIA GPU"):
        prepare("float* y", "y[t] = 1;", (torch.zeros(32),), gpu=GPUS["mi300x"])


@pytest.fixture
def cupy(monkeypatch):
    """Stands in for a GPU: for what PyTorch says of it, and for the parts of CuPy that need its driver."""
    import cupy as real

    seen = SimpleNamespace(cubins=[], attributes=[], launches=[])

    class Function:
        ptr = 77

        def __call__(self, grid, block, args, shared_mem, stream):
            seen.launches.append((grid, block, b"".join(each.tobytes() for each in args), shared_mem, stream.ptr))

    cuda = SimpleNamespace(
        Module=lambda: SimpleNamespace(
            load=seen.cubins.append,
            get_function=dict.fromkeys(["scale", "_Z1k14CUtensorMap_st"], Function()).__getitem__,
        ),
        Device=contextlib.nullcontext,
        Stream=real.cuda.Stream,
        driver=SimpleNamespace(funcSetAttribute=lambda *call: seen.attributes.append(call)),
    )
    seen.shared_attribute = real.cuda.driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    properties = SimpleNamespace(major=9, minor=0, shared_memory_per_block_optin=227 * 1024)
    monkeypatch.setattr(real, "cuda", cuda)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: -1)  # The number of the CPU, which holds the tensors.
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: SimpleNamespace(cuda_stream=4096))
    yield seen
    driver._load.cache_clear()


def test_what_reaches_cupy(cupy):
    x, y = torch.zeros(1001)[1:], torch.zeros(1000)
    for options in ({"shared_bytes": 64}, {}, {}, {"blocks": 0}):
        scale(x, y, **options)
    arguments = struct.pack("<QQif", x.data_ptr(), y.data_ptr(), 1000, 2.0)
    assert cupy.launches == [((4, 1, 1), (256, 1, 1), arguments, size, 4096) for size in (64, LARGE_BYTES, LARGE_BYTES)]
    assert cupy.attributes == [(77, cupy.shared_attribute, LARGE_BYTES)]
    inspected = nvrtc.compile_for(CudaSource(SCALE, "scale", (("LAST", "15359"),), __file__), 90)
    assert cupy.cubins == [inspected.cubin] and ".target sm_90a" in inspected.ptx


def test_a_tensor_on_another_device_is_refused(cupy, monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    with pytest.raises(BadArguments, match="`x` is on cpu"):
        scale(torch.zeros(4), torch.zeros(4))


def test_without_a_gpu_the_next_step_is_given(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(UserError, match="workbench check"):
        scale(torch.zeros(4), torch.zeros(4))


class Row(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("weights", ctypes.c_float * 3), ("count", ctypes.c_short))


ROW = "struct Row { const float* data; float weights[3]; short count; };"


@pytest.mark.parametrize("qualifier", ["", "const __grid_constant__"])
def test_a_structure_goes_by_value(qualifier):
    x, y = torch.arange(4.0), torch.zeros(4)
    body = "const float* w = row.weights; if (t < row.count) y[t] = row.data[t] * w[t % 3] + shift.y;"
    args = (Row(x.data_ptr(), (2, 3, 5), 4), struct.pack("2f", 0, 100), y)
    launch = prepare(f"{qualifier} Row row, float2 shift, float* y", body, args, before=ROW)
    launch.simulate(buffers([x, y]), Schedule())
    assert y.tolist() == [100, 103, 110, 106]


@pytest.mark.parametrize(("value", "words"), [(bytes(22), "takes 24 bytes, and that has 22"), (3, "ctypes.Structure")])
def test_a_structure_of_the_wrong_kind_is_refused(value, words):
    with pytest.raises(BadArguments, match=words):
        prepare("Row row", "", [value], before=ROW)


@pytest.mark.parametrize(
    ("tensor", "box", "words"),
    [
        (torch.zeros(8, 6), (8, 4), "multiples of 16 bytes"),
        (torch.zeros(8, 8).T, (8, 8), "contiguous"),
        (torch.zeros(8, 64), (8, 64), "longer than the swizzle"),
        (torch.zeros(8, 8), (8,), "the box as many"),
    ],
)
def test_a_tensor_map_that_the_driver_would_refuse(tensor, box, words):
    with pytest.raises(DoesNotCompile, match=words):
        CudaKernel.tensor_map(tensor, box, swizzle_bytes=128)


def test_a_tensor_map_is_encoded_by_the_driver_and_passed_whole(cupy, monkeypatch):
    def encode(place, kind, rank, address, sizes, strides, box, steps, interleave, swizzle, *_):
        assert place.value % 64 == 0 and list(steps) == [1] * rank and not interleave
        ctypes.memmove(
            place, struct.pack("16q", kind, address.value, *sizes, *strides[:2], *box, swizzle, *[0] * 5), 128
        )

    x = torch.zeros(3, 5, 72, dtype=torch.bfloat16)[..., :64]
    kernel = CudaKernel("#include <cuda.h>\n__global__ void k(const __grid_constant__ CUtensorMap map) {}", "k")
    real = ctypes.CDLL
    driver_library = SimpleNamespace(cuTensorMapEncodeTiled=encode)
    monkeypatch.setattr(ctypes, "CDLL", lambda name, **k: driver_library if name == "libcuda.so.1" else real(name, **k))
    kernel.launch(1, 32, [CudaKernel.tensor_map(x, (1, 4, 32), swizzle_bytes=64)])
    assert struct.unpack("11q40x", cupy.launches[0][2]) == (9, x.data_ptr(), 64, 5, 3, 144, 720, 32, 4, 1, 2)
