"""Small kernels through the real NVRTC and g++, in this process, against what PyTorch or plain Python computes."""

import math
import random
from pathlib import Path

import pytest
import torch
from fixtures.cuda.harness import emulate, inspect

from workbench.hardware.gpus import GPUS
from workbench.languages.faults import BadAccess, DeviceFault, DoesNotCompile, Unsupported


def table(type_name, expressions, *columns, dtype=None, **options):
    """Each expression of a, b and c, for each element of the columns. One kernel takes them all, to save compiling."""
    count = len(columns[0])
    out = torch.zeros(len(expressions), count, dtype=dtype or columns[0].dtype)
    result = {None: type_name, torch.float64: "double", torch.int64: "long long"}[dtype]
    lines = [f"out[{row * count} + t] = {expression};" for row, expression in enumerate(expressions)]
    body = f"{type_name} a = in[t], b = in[{count} + t], c = in[{2 * count} + t];\n" + "\n".join(lines)
    emulate(f"const {type_name}* in, {result}* out", body, torch.stack(columns), out, block=count, **options)
    return dict(zip(expressions, out, strict=True))


def draws(dtype, scale=3.0):
    return (torch.randn(3, 256, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) * scale).to(dtype)


def assert_all_close(found, expected, **tolerance):
    for name, values in found.items():
        wanted = expected[name].to(values.dtype)
        torch.testing.assert_close(values, wanted, equal_nan=True, msg=lambda text: f"{name}: {text}", **tolerance)  # noqa: B023


@pytest.mark.parametrize(
    ("type_name", "dtype", "gpu"),
    [("float", torch.float32, "h100"), ("float", torch.float32, "b200"), ("double", torch.float64, "t4")],
)
def test_the_math_library(type_name, dtype, gpu):
    given = draws(dtype)
    given[0, :5] = torch.tensor([math.inf, -math.inf, math.nan, 1e12, 0.0])
    a, b, c = given.double()
    names = "exp exp2 expm1 log log1p sqrt rsqrt sin cos tanh erf atan floor ceil trunc".split()  # noqa: SIM905
    expected = {f"{name}(a)": getattr(torch, name)(a) for name in names} | {
        "pow(fabs(b), c)": b.abs() ** c,
        "fmod(b, c)": b.fmod(c),
        "fmax(a, b)": a.fmax(b),
        "fmin(a, b)": a.fmin(b),
        "fma(a, b, c) / b": (a * b + c) / b,
        "copysign(b, c)": b.copysign(c),
        "rint(a)": a.round(),
        "isnan(a) + 2 * isinf(a)": a.isnan() + 2 * a.isinf(),
    }
    tolerance = 16 * torch.finfo(dtype).eps
    assert_all_close(table(type_name, expected, *given, gpu=GPUS[gpu]), expected, rtol=tolerance, atol=tolerance)


def test_fast_math_and_directed_rounding():
    a, b, c = draws(torch.float32)
    close = {"__expf(a)": a.exp(), "__logf(a)": a.log(), "__fdividef(a, b)": a / b, "__saturatef(a)": a.clamp(0, 1)}
    exact = ["__fmul_rd(a, b)", "__fmul_ru(a, b)", "__fmul_rz(a, b)", "__float2int_rd(a)", "(unsigned)a"]
    found = table("float", [*close, *exact], a, b, c)
    down, up, inwards, floor, unsigned = (found.pop(name) for name in exact)
    assert_all_close(found, close)
    product = a.double() * b.double()
    assert ((down < product) & (product < up) & (down.nextafter(up) == up)).all()
    assert torch.equal(inwards, torch.where(product > 0, down, up))
    assert torch.equal(floor, a.floor()) and torch.equal(unsigned, a.trunc().clamp(min=0))


@pytest.mark.parametrize(
    ("type_name", "dtype", "pair"),
    [("__half", torch.float16, "__halves2half2"), ("__nv_bfloat16", torch.bfloat16, "__halves2bfloat162")],
)
def test_16_bit_floats_round_as_pytorch_does(type_name, dtype, pair):
    a, b, c = draws(dtype)
    a[:6] = torch.tensor([math.inf, math.nan, 6e4, 1e-7, -0.0, 1e-40])
    exact = {
        "a + b": a + b,
        "a * b": a * b,
        "__hfma(a, b, c)": a.double() * b.double() + c.double(),
        "__hmax(a, b)": a.fmax(b),
        "a < b ? -a : __habs(b)": torch.where(a < b, -a, b.abs()),
        "float(a) * 1.2345f": a.float() * 1.2345,
        f"__hsub2({pair}(c, a), {pair}(a, b)).y": a - b,
        f"__hgt2({pair}(a, c), {pair}(b, a)).x": a > b,
        "__shfl_xor_sync(~0u, a, 1)": a.view(-1, 2).flip(1).flatten(),
    }
    close = {"hexp(b)": b.exp(), f"h2exp({pair}(c, b)).y": b.exp(), "hsqrt(b)": b.sqrt(), "b / c": b / c}
    found = table(type_name, exact | close, a, b, c)
    assert_all_close({name: found.pop(name) for name in exact}, exact, rtol=0, atol=0)
    assert_all_close(found, close, rtol=2 * torch.finfo(dtype).eps, atol=1e-6)


def test_8_bit_floats():
    a, b, c = draws(torch.float32, 30)
    expected = {
        "float(__nv_fp8_e4m3(a))": a.to(torch.float8_e4m3fn),
        "float(__nv_fp8_e4m3(b * 1e-3f))": (b * 1e-3).to(torch.float8_e4m3fn),
        "float(__nv_fp8_e4m3(c * 100))": (c * 100).clamp(-448, 448).to(torch.float8_e4m3fn),
        "float(__nv_fp8_e5m2(a))": a.to(torch.float8_e5m2),
    }
    assert_all_close(table("float", expected, a, b, c, before="#include <cuda_fp8.h>"), expected, rtol=0, atol=0)


def test_integers():
    source = random.Random(0)
    columns = [[source.randrange(-(2**31), 2**31) >> source.randrange(28) or 1 for _ in range(64)] for _ in range(3)]
    word = 2**32
    expected = {
        "a / b": lambda a, b, c: int(a / b),
        "a % b": lambda a, b, c: int(math.fmod(a, b)),
        "(unsigned)a % 7u + a / 13": lambda a, b, c: a % word % 7 + int(a / 13) + word & word - 1,
        "(long long)a * b + c": lambda a, b, c: a * b + c,
        "__mulhi(a, b)": lambda a, b, c: a * b >> 32,
        "__mul64hi(a * 999999ll, b * 999999ll)": lambda a, b, c: a * b * 999999**2 >> 64,
        "a >> (b & 31)": lambda a, b, c: a >> (b & 31),
        "(unsigned)a >> 5 & 127": lambda a, b, c: a >> 5 & 127,
        "(signed char)(a >> 8)": lambda a, b, c: ((a >> 8) + 128) % 256 - 128,
        "min(abs(a), b) ^ ~c": lambda a, b, c: min(abs(a), b) ^ ~c,
        "__popc(a) + 100 * __clz(b)": lambda a, b, c: (a % word).bit_count() + 100 * (32 - (b % word).bit_length()),
        "__ffs(a)": lambda a, b, c: (a & -a).bit_length(),
        "__brev(a)": lambda a, b, c: int(f"{a % word:032b}"[::-1], 2),
        "__byte_perm(a, b, 0x5410)": lambda a, b, c: a % 65536 + (b % 65536 << 16),
        "__funnelshift_r(a, b, c)": lambda a, b, c: (b % word * word + a % word >> c % 32) % word,
        "pick(a & 7, b)": lambda a, b, c: [b, 3, b // 2, 9, ~b, 5, b & 1, 7][a & 7],
    }
    before = """__constant__ int odd[4] = {3, 9, 5, 7};
    __device__ __noinline__ int pick(int at, int b) {
        switch (at) { case 0: return b; case 2: return b >> 1; case 4: return ~b; case 6: return b & 1; }
        return odd[at / 2];
    }"""
    found = table("int", expected, *torch.tensor(columns, dtype=torch.int32), dtype=torch.int64, before=before)
    for name, function in expected.items():
        assert found[name].tolist() == list(map(function, *columns)), name


def test_warp_and_block_functions():
    a = torch.randint(-50, 50, (64,), generator=torch.Generator().manual_seed(0), dtype=torch.int32)
    values = a.tolist()

    def warp(t):
        return values[t // 32 * 32 :][:32]

    expected = {
        "__shfl_sync(~0u, a, 3, 8)": lambda t: values[t // 8 * 8 + 3],
        "__shfl_up_sync(~0u, a, 2, 16)": lambda t: values[t - 2 * (t % 16 >= 2)],
        "__shfl_down_sync(~0u, a, 5)": lambda t: values[t + 5 * (t % 32 < 27)],
        "__shfl_xor_sync(0xffffu << (t & 16), (long long)a << 32, 4) >> 32": lambda t: values[t ^ 4],
        "__ballot_sync(~0u, a > 0)": lambda t: sum((v > 0) << lane for lane, v in enumerate(warp(t))),
        "__any_sync(~0u, t == 40) + 2 * __all_sync(~0u, t != 40)": lambda t: 2 - t // 32,
        "__reduce_add_sync(~0u, a) + __reduce_min_sync(~0u, a)": lambda t: sum(warp(t)) + min(warp(t)),
        "__popc(__match_any_sync(~0u, a))": lambda t: warp(t).count(values[t]),
        "t % 2 ? __activemask() : 0": lambda t: t % 2 * 0xAAAAAAAA,
        "__syncthreads_count(a > 0)": lambda t: sum(v > 0 for v in values),
        "__syncthreads_or(t == 9) + 2 * __syncthreads_and(t != 9)": lambda t: 1,
    }
    found = table("int", expected, a, a, a, dtype=torch.int64)
    for name, function in expected.items():
        assert found[name].tolist() == list(map(function, range(64))), name


def test_cub_and_cooperative_groups():
    x, y = torch.arange(128.0), torch.zeros(2)
    body = """namespace cg = cooperative_groups;
    __shared__ cub::BlockReduce<float, 128>::TempStorage scratch;
    float all = cub::BlockReduce<float, 128>(scratch).Sum(x[t]);
    cg::this_thread_block().sync();
    float some = cg::reduce(cg::tiled_partition<16>(cg::this_thread_block()), x[t], cg::plus<float>());
    if (t == 0) y[0] = all, y[1] = some;"""
    before = "#include <cooperative_groups.h>\n#include <cooperative_groups/reduce.h>\n"
    emulate("const float* x, float* y", body, x, y, block=128, before=before + "#include <cub/block/block_reduce.cuh>")
    assert y.tolist() == [x.sum(), x[:16].sum()]


@pytest.mark.parametrize("order", ["forward", "reverse"])
def test_atomics_fences_and_volatile_code_are_not_races(order):
    sums, counts, halves = torch.zeros(8), torch.zeros(3, dtype=torch.int32), torch.zeros(2, dtype=torch.float16)
    body = """__shared__ volatile float tree[64];
    __shared__ volatile int go;
    if (t == 0) go = 0;
    tree[t] = t;
    __syncthreads();
    if (t == 63) go = 1;
    while (!go) {}
    if (t < 32) for (int step = 32; step > 0; step /= 2) if (t < step) tree[t] += tree[t + step];
    atomicMax(counts + 1, t);
    for (int old = counts[2], seen; (seen = atomicCAS(counts + 2, old, old + 2)) != old;) old = seen;
    atomicAdd(halves, __floats2half2_rn(1, 2));
    if (t == 0) {
        sums[blockIdx.x] = tree[0];
        __threadfence();
        if (atomicAdd(counts, 1) == gridDim.x - 1) for (int i = 0; i < gridDim.x; i++) atomicAdd(sums + 7, sums[i]);
    }"""
    emulate("float* sums, int* counts, __half2* halves", body, sums, counts, halves, grid=3, block=64, order=order)
    assert (sums[7], counts.tolist(), halves.tolist()) == (3 * 2016, [3, 63, 384], [192, 384])


def test_three_dimensions_views_and_tables_of_addresses():
    whole, unused = torch.zeros(4 + 24 * 24), torch.zeros(1)
    addresses = torch.tensor([whole[4:].data_ptr()])
    body = """int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    int at = ((block * blockDim.z + threadIdx.z) * blockDim.y + threadIdx.y) * blockDim.x + t;
    rows[0][at] = at;
    view[at] += __ldg(&one->w) + __ldcs(one).x;
    __stcg(view + at, view[at]);"""
    args = (addresses, whole[4:], torch.ones(4), unused)
    seen = emulate("float** rows, float* view, float4* one, float*", body, *args, grid=(2, 3, 4), block=(4, 3, 2))
    assert whole.tolist() == [0] * 4 + list(range(2, 578))
    assert whole.data_ptr() in seen.read and unused.data_ptr() not in seen.read


SHARED = "__shared__ float tile[64];"
FAULTS = {
    "past the end": ("y[t] = x[t + 1];", BadAccess, "thread 63 of block 0 reads out of bounds: element 64 of `x`"),
    "before the start": ("y[t - 1] = 1;", BadAccess, "writes out of bounds: element -1 of `y`"),
    "into the neighbour": ("y[t] = x[t + 1024];", BadAccess, "element 1024 of `x`, which has 64"),
    "vector tail": ("y[t] = ((float4*)x)[t].x;", BadAccess, "element 64 of `x`"),
    "misaligned": ("*(float4*)y = *(float4*)(x + 1);", BadAccess, "16 bytes at byte 4 of `x`, a misaligned"),
    "null": ("*(float*)(long long)x[t] = 1;", BadAccess, "null or belongs to no tensor"),
    "shared": (SHARED + "tile[t + 1] = t; __syncthreads(); y[t] = tile[t];", BadAccess, "variable `tile`, which has"),
    "dynamic": ("extern __shared__ float s[]; s[t] = t; __syncthreads(); y[t] = s[0];", BadAccess, "shared_bytes"),
    "local": ("float own[4] = {x[0], x[1]}; y[t] = own[t];", BadAccess, "local arrays"),
    "no barrier": (SHARED + "tile[t] = t; __syncwarp(); y[t] = tile[t ^ 32];", BadAccess, "no barrier in between"),
    "no syncwarp": (SHARED + "tile[t] = t; y[t] = tile[t ^ 1];", BadAccess, "__syncwarp"),
    "no atomic": ("if (t == 0) y[0] += 1;", BadAccess, "which another block writes"),
    "two barriers": (
        SHARED + "if (t < 32) { tile[t] = t; __syncthreads(); } else { __syncthreads(); y[t] = tile[t - 32]; }",
        DeviceFault,
        "must reach the same __syncthreads",
    ),
    "deadlock": ("if (t < 8) y[t] = __shfl_sync(~0u, x[t], 0); __syncthreads(); y[t]++;", DeviceFault, "deadlock"),
    "mask": ("y[t] = __shfl_sync(0xffff, x[t], 0);", DeviceFault, "leaves out its own lane"),
    "assertion": ("assert(t < 5);", DeviceFault, "thread 5 of block 0 fails an assertion"),
    "grid barrier": ("if (!t) { atomicAdd(y, 1); while (atomicAdd(y, 0) < 2) {} }", Unsupported, "another block"),
    "lost signal": ("volatile __shared__ int go; go = 0; while (!go) {}", DeviceFault, "waits for ever"),
    "recursion": (
        "struct F { static int f(int n) { return n < 2 ? n : f(n - 1) * f(n - 2); } }; *y = F::f(t);",
        Unsupported,
        "recursive",
    ),
    "read too early": (SHARED + "tile[t] = t; if (t < 32) y[32 * blockIdx.x + t] = tile[t + 32];", BadAccess, "a race"),
    "half a barrier": ('if (t < 32) asm volatile("bar.sync 1, 64;");', DeviceFault, "too few threads arrive"),
    "clock": ("y[t] = clock();", Unsupported, "only a GPU"),
    "syntax": ("y[t] = z;", DoesNotCompile, 'identifier "z" is undefined'),
}


@pytest.mark.parametrize("name", FAULTS)
def test_each_fault_is_named(name):
    body, kind, words = FAULTS[name]
    with pytest.raises(kind, match=words):
        emulate("float* x, float* y", body, torch.zeros(64), torch.zeros(64), grid=2, block=64, shared_bytes=128)


def test_a_write_that_races_with_an_earlier_read_shows_in_reverse_order():
    body = SHARED + "tile[t] = t; __syncthreads(); y[t] = tile[63]; if (t == 63) tile[(int)y[t]] = -1;"
    emulate("float* y", body, torch.zeros(64), block=64)
    with pytest.raises(BadAccess, match="a race"):
        emulate("float* y", body, torch.zeros(64), block=64, order="reverse")


def test_unwritten_shared_memory_and_absent_lanes_are_poison():
    y = torch.zeros(2, 20)
    body = SHARED + "tile[t] = 1; __syncthreads(); y[t] = tile[t + 1]; y[20 + t] = __shfl_down_sync(~0u, 1.0f * t, 1);"
    emulate("float* y", body, y, block=20)
    assert y.isnan().nonzero().tolist() == [[0, 19], [1, 19]]


@pytest.mark.parametrize("gpu", ["h100", "b200"])
def test_the_newest_tensor_core_instructions_compile(gpu):
    text = {"h100": "wgmma.fence.sync.aligned;", "b200": "tcgen05.fence::before_thread_sync;"}[gpu]
    assert inspect("float* y", f'asm volatile("{text}"); y[t] = 1;', torch.zeros(128), block=128, gpu=GPUS[gpu]).guessed


def test_without_gxx_the_remedy_is_given(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with pytest.raises(Unsupported, match=r"apt install g\+\+"):
        emulate("float* y", "y[t] = 'g';", torch.zeros(32))
    assert {path.suffix for path in Path(tmp_path, "workbench/cuda").iterdir()} <= {".json", ".lock"}
