"""Inline PTX, matrix instructions and asynchronous copies in the emulator. The layouts are from the PTX ISA."""

import pytest
import torch
from fixtures.cuda.harness import emulate, inspect

from workbench.languages.faults import BadAccess, DeviceFault

# For each form: its dtype, then the (row, k) of element i of A and the k of element i of B, in the ISA's own terms.
MMA = {
    "m16n8k16.row.col.f32.bf16.bf16.f32": (
        torch.bfloat16,
        lambda g, t, i: (g + 8 * (i in (2, 3, 6, 7)), 2 * t + i % 2 + 8 * (i >= 4)),
        lambda t, i: 2 * t + i % 2 + 8 * (i >= 2),
    ),
    "m16n8k8.row.col.f32.tf32.tf32.f32": (
        torch.float32,
        lambda g, t, i: (g + 8 * (i in (1, 3)), t + 4 * (i >= 2)),
        lambda t, i: t + 4 * i,
    ),
    **{
        f"m16n8k32.row.col.{types}": (
            dtype,
            lambda g, t, i: (g + 8 * (4 <= i < 8 or i >= 12), 4 * t + i % 4 + 16 * (i >= 8)),
            lambda t, i: 4 * t + i % 4 + 16 * (i >= 4),
        )
        for types, dtype in (("s32.s8.s8.s32", torch.int8), ("f32.e4m3.e4m3.f32", torch.float8_e4m3fn))
    },
}
LANES = [divmod(lane, 4) for lane in range(32)]


def small(*shape):
    return torch.randint(-7, 8, shape, generator=torch.Generator().manual_seed(sum(shape))).double()


@pytest.mark.parametrize("form", MMA)
def test_mma_follows_the_layouts_of_the_isa(form):
    dtype, in_a, in_b = MMA[form]
    k, sums = 32 // dtype.itemsize, torch.int32 if dtype == torch.int8 else torch.float32
    a, b, c = small(16, k), small(k, 8), small(16, 8)

    def dealt(matrix, count, place):
        return torch.tensor([[matrix[place(g, t, i)] for i in range(count)] for g, t in LANES])

    def in_c(g, t, i):
        return g + 8 * (i >= 2), 2 * t + i % 2

    body = f"""uint4 x = a[t], z = c[t]; uint2 y = b[t];
    asm("mma.sync.aligned.{form} {{%0,%1,%2,%3}}, {{%4,%5,%6,%7}}, {{%8,%9}}, {{%0,%1,%2,%3}};"
        : "+r"(z.x), "+r"(z.y), "+r"(z.z), "+r"(z.w) : "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w), "r"(y.x), "r"(y.y));
    c[t] = z;"""
    for order in ("forward", "reverse"):
        given = dealt(a, k // 2, in_a).to(dtype), dealt(b, k // 4, lambda g, t, i: (in_b(t, i), g)).to(dtype)
        out = dealt(c, 4, in_c).to(sums)
        emulate("uint4* a, uint2* b, uint4* c", body, *given, out, order=order)
        assert torch.equal(out.double(), dealt(a @ b + c, 4, in_c))


@pytest.mark.parametrize(
    ("shape", "element", "dtype", "sums", "sums_dtype"),
    [
        ((16, 16, 16), "__half", torch.float16, "__half", torch.float16),
        ((32, 8, 16), "__nv_bfloat16", torch.bfloat16, "float", torch.float32),
        ((8, 32, 16), "__half", torch.float16, "float", torch.float32),
        ((16, 16, 8), "precision::tf32", torch.float32, "float", torch.float32),
        ((16, 16, 16), "signed char", torch.int8, "int", torch.int32),
        ((8, 8, 4), "double", torch.float64, "double", torch.float64),
    ],
)
def test_wmma_in_each_shape_and_layout(shape, element, dtype, sums, sums_dtype):
    (m, n, k), sizes = shape, ", ".join(map(str, shape))
    a, b, c = small(32, 48), small(48, 32).T.contiguous(), small(32, 48) // 2
    body = f"""using namespace nvcuda::wmma; fragment<accumulator, {sizes}, {sums}> z;
    fragment<matrix_a, {sizes}, {element}, row_major> x; fragment<matrix_b, {sizes}, {element}, col_major> y;
    fragment<matrix_a, {sizes}, {element}, col_major> u; fragment<matrix_b, {sizes}, {element}, row_major> v;
    load_matrix_sync(z, c, 48, mem_row_major);
    load_matrix_sync(x, a, 48); load_matrix_sync(y, b, 48); mma_sync(z, x, y, z);
    load_matrix_sync(u, a, 48); load_matrix_sync(v, b, 48); mma_sync(z, u, v, z);
    store_matrix_sync(out, z, {m}, mem_col_major);"""
    out, held = torch.zeros(n, m, dtype=sums_dtype), element.replace("precision::tf32", "float")
    parameters = f"{held}* a, {held}* b, {sums}* c, {sums}* out"
    emulate(parameters, body, a.to(dtype), b.to(dtype), c.to(sums_dtype), out, before="#include <mma.h>")
    assert torch.equal(out.T.double(), c[:m, :n] + a[:m, :k] @ b[:n, :k].T + a[:k, :m].T @ b[:k, :n])


TILE = """__shared__ uint4 tile[64]; unsigned at = __cvta_generic_to_shared(tile + t); uint4 r;
#define FOUR "{%0,%1,%2,%3}"
#define LOAD(HOW) asm volatile("ldmatrix.sync.aligned.m8n8.x4" HOW ".shared.b16 " FOUR ", [%4];" \\
    : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w) : "r"(at) : "memory")
#define COPY(BYTES) asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" :: "r"(at), "l"(x + t), "r"(BYTES))
#define PTX(TEXT) asm volatile(TEXT ::: "memory")
"""


def test_matrices_are_loaded_transposed_and_stored():
    x, y = torch.arange(256, dtype=torch.int16).view(4, 8, 8), torch.zeros(3, 32, 4, 2, dtype=torch.int16)
    body = """tile[t] = x[t]; LOAD(""); y[t] = r; LOAD(".trans"); y[32 + t] = r;
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(r.x));
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared::cta.b16 [%4], " FOUR ";"
        :: "r"(r.x), "r"(r.y), "r"(r.z), "r"(r.w), "r"(at) : "memory");
    y[64 + t] = tile[t];"""
    emulate("uint4* x, uint4* y", TILE + body, x, y)
    for loaded, matrices in zip(y, (x, x.mT), strict=False):
        assert loaded.tolist() == [matrices[:, g, 2 * t : 2 * t + 2].tolist() for g, t in LANES]
    assert torch.equal(y[2].view(4, 8, 8), torch.cat([x[:1], x[1:].mT]))


COMMIT, WAIT = 'PTX("cp.async.commit_group;");', 'PTX("cp.async.wait_group {};");'.format
FAULTS = {
    "no wait": (f"COPY(16); {COMMIT} __syncthreads(); y[t] = tile[t];", BadAccess, "may still be writing"),
    "no commit": (f"COPY(16); {WAIT(0)} y[t] = tile[t];", BadAccess, "may still be writing"),
    "one group too many": (f"COPY(16); {COMMIT} {WAIT(1)} y[t] = tile[t];", BadAccess, "may still be writing"),
    "no barrier": (f"COPY(16); {COMMIT} {WAIT(0)} y[t] = tile[t ^ 32];", BadAccess, "after that thread's wait"),
    "barrier first": (f"COPY(16); {COMMIT} __syncthreads(); {WAIT(0)} y[t] = tile[t ^ 32];", BadAccess, "a race"),
    "overwritten": ("COPY(16); tile[t] = y[t]; __syncthreads(); y[0] = tile[1];", BadAccess, "writes byte 0"),
    "past the end": ("x += 1; COPY(16);", BadAccess, "reads out of bounds"),
    "too large": ("COPY(t);", DeviceFault, "more than the 16 bytes"),
    "misaligned row": ('at += 8 * (t == 3); LOAD(""); y[t] = r;', BadAccess, "multiples of 16 bytes"),
    "half a warp": ('if (t % 32 < 16) { LOAD(""); y[t] = r; }', DeviceFault, "needs all 32 lanes"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_each_hazard_is_named(name):
    body, kind, words = FAULTS[name]
    with pytest.raises(kind, match=words):
        emulate("uint4* x, uint4* y", TILE + body, torch.ones(256), torch.zeros(256), block=64)


def test_a_copy_reads_only_its_source_size_and_an_empty_group_counts():
    x, y = torch.ones(62, 16, dtype=torch.uint8), torch.full((64, 16), 7, dtype=torch.uint8)
    body = f"COPY(t < 62 ? t % 17 : 0); {COMMIT} {COMMIT} {WAIT(1)} __syncthreads(); y[t ^ 32] = tile[t ^ 32];"
    emulate("uint4* x, uint4* y", TILE + body, x, y, block=64)
    assert y.tolist() == [[int(byte < t % 17 and t < 62) for byte in range(16)] for t in range(64)]


@pytest.mark.parametrize("order", ["forward", "reverse"])
def test_named_barriers_order_only_the_warps_that_take_part(order):
    body = """__shared__ int box[32];
    for (int trip = 0; trip < 3; trip++)
        if (t < 32) { box[t] = trip + t; asm volatile("bar.arrive 1, 64; bar.sync 2, 64;" ::: "memory"); }
        else if (t < 64) {
            asm volatile("bar.sync 1, 64;" ::: "memory"); y[t] += box[63 - t];
            asm volatile("bar.arrive 2, 64;" ::: "memory");
        } else if (spies) y[t] = box[0];"""
    y = torch.zeros(96, dtype=torch.int32)
    emulate("int* y, bool spies", body, y, False, block=96, order=order)
    assert y[32:64].tolist() == [3 + 3 * (63 - t) for t in range(32, 64)]
    with pytest.raises(BadAccess, match="a race"):
        emulate("int* y, bool spies", body, y, True, block=96, order=order)


def test_inline_ptx_keeps_its_own_labels_and_registers():
    before = r"""__device__ __forceinline__ unsigned odd_part(unsigned n) {
        asm("{ .reg .pred p; .reg .b32 low; /* halve */\n AGAIN: and.b32 low, %0, 1; setp.ne.u32 p, low, 0;\n"
            "@p bra DONE; shr.u32 %0, %0, 1; bra AGAIN; // until odd\n DONE: }" : "+r"(n));
        return n;
    }"""
    body = """unsigned mixed, rounded;
    asm("lop3.b32 %0, %1, 0x0f, 0x100, %2;" : "=r"(mixed) : "r"(t), "n"((0xf0 & 0xcc) | 0xaa));
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(1.0f + t * 0x1p-13f));
    y[t] = odd_part(t + 1) * odd_part(12 << t % 4); y[32 + t] = mixed; y[64 + t] = rounded >> 13 & 1023;"""
    y = torch.zeros(3, 32, dtype=torch.int32)
    emulate("int* y", body, y, before=before)
    assert y[0].tolist() == [3 * n // (n & -n) for n in range(1, 33)]
    assert y[1:].tolist() == [[t & 15 | 256 for t in range(32)], [(t + 4) // 8 for t in range(32)]]


def test_the_estimate_counts_products_and_the_depth_of_a_pipeline():
    body = f"""uint4 z = {{}};
    _Pragma("unroll 1") for (int trip = 0; trip < n; trip++, x += 32) {{
        {WAIT(2)} __syncthreads(); at += 512; COPY(16); {COMMIT} at -= 512; LOAD("");
        asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 " FOUR ", {{%4,%4,%4,%4}}, {{%4,%4}}, " FOUR ";"
            : "+r"(z.x), "+r"(z.y), "+r"(z.z), "+r"(z.w) : "r"(r.x));
    }}
    y[t] = z;"""
    work = inspect("uint4* x, uint4* y, int n", TILE + body, torch.zeros(10, 128), torch.zeros(128), 10).workload
    (loop,) = (each for each in work.sections if each.matrix_flops)
    assert (loop.trips.tolist(), loop.matrix_flops, loop.load_bytes, loop.prefetch_trips) == ([10], 4096, 512, 3)
