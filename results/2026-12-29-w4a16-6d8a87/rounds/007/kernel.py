import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

SPACE = {"STAGES": [2, 3]}


def asm(shift, mask, factor):
    return gl.constexpr(
        f"{{ .reg .b32 t, f, z; mov.b32 f, {factor}; mov.b32 z, 0xA400A400; shr.u32 t, $1, {shift};"
        f" and.b32 t, t, {mask}; fma.rn.f16x2 $0, t, f, z; }}")


# Each 16-bit word holds two rows of two columns. Every result is (level - 8) / 512.
N0 = asm(0, "0x000F000F", "0x78007800")
N1 = asm(0, "0x00F000F0", "0x68006800")
N2 = asm(8, "0x000F000F", "0x78007800")
N3 = asm(8, "0x00F000F0", "0x68006800")


@gluon.jit
def nibble(q, ASM: gl.constexpr):
    return gl.inline_asm_elementwise(ASM, "=r,r", [q], gl.float16, True, 2)


@gluon.jit
def axis(SIZE: gl.constexpr, DIM: gl.constexpr, L: gl.constexpr):
    if DIM == 0:
        r = gl.arange(0, SIZE, gl.SliceLayout(1, gl.SliceLayout(2, L)))[:, None][:, :, None]
    elif DIM == 1:
        r = gl.arange(0, SIZE, gl.SliceLayout(0, gl.SliceLayout(2, L)))[None, :][:, :, None]
    else:
        r = gl.arange(0, SIZE, gl.SliceLayout(0, gl.SliceLayout(1, L)))[None, :][:, None, :]
    return r


@gluon.jit
def fetch(X, P, S, M, N, K, first, qs, xs, ss, PARTS: gl.constexpr):
    LQ: gl.constexpr = gl.BlockedLayout([1, 8, 1], [1, 4, 8], [PARTS, 1, 1], [1, 2, 0])
    LX: gl.constexpr = gl.BlockedLayout([1, 1, 8], [1, 2, 16], [PARTS, 1, 1], [2, 1, 0])
    LS: gl.constexpr = gl.BlockedLayout([1, 2], [1, 32], [PARTS, 1], [1, 0])
    G = K // 128
    g = first + axis(PARTS, 0, LQ)
    half = N // 16 * 8
    w = gl.program_id(0) * 32 + axis(32, 1, LQ)
    async_copy.async_copy_global_to_shared(qs, P + ((g * 64 + axis(64, 2, LQ)) * half + w), (g < G) & (w < half))
    g = first + axis(PARTS, 0, LX)
    m = gl.program_id(1) * 16 + axis(16, 1, LX)
    async_copy.async_copy_global_to_shared(xs, X + (m * K + g * 128 + axis(128, 2, LX)), (g < G) & (m < M))
    g = first + gl.arange(0, PARTS, gl.SliceLayout(1, LS))[:, None]
    n = gl.program_id(0) * 64 + gl.arange(0, 64, gl.SliceLayout(0, LS))[None, :]
    async_copy.async_copy_global_to_shared(ss, S + (g * N + n), (g < G) & (n < N))
    async_copy.commit_group()


@gluon.constexpr_function
def columns(parts):
    """Four neighbouring activations to a thread: two even and two odd."""
    return gl.DistributedLinearLayout(
        [[0, 0, 1], [0, 0, 2], [0, 0, 16], [0, 0, 32], [0, 0, 64], [0, 8, 0]],
        [[0, 0, 4], [0, 0, 8], [0, 1, 0], [0, 2, 0], [0, 4, 0]],
        [[1 << i, 0, 0] for i in range(parts.bit_length() - 1)], [], [parts, 16, 128])


@gluon.jit
def step(qs, xs, ss, acc0, acc1, PARTS: gl.constexpr, MMA: gl.constexpr):
    B: gl.constexpr = gl.DotOperandLayout(1, MMA, 2)
    q = qs.load(gl.DotOperandLayout(0, MMA, 2))
    even, odd = gl.split(xs.load(columns(PARTS)).reshape(PARTS, 16, 64, 2))
    even = gl.convert_layout(even.permute(0, 2, 1), B)
    odd = gl.convert_layout(odd.permute(0, 2, 1), B)
    s = ss.load(gl.SliceLayout(2, gl.BlockedLayout([1, 2, 1], [1, 8, 4], [PARTS, 1, 1], [2, 1, 0])))
    s0, s1 = gl.split(s.reshape(PARTS, 32, 2))
    s0 = gl.convert_layout(s0, gl.SliceLayout(2, MMA)).to(gl.float32)
    s1 = gl.convert_layout(s1, gl.SliceLayout(2, MMA)).to(gl.float32)
    zero = gl.zeros((PARTS, 32, 16), gl.float32, MMA)
    acc0 += mma_v2(nibble(q, N1), odd, mma_v2(nibble(q, N0), even, zero)) * s0[:, :, None]
    acc1 += mma_v2(nibble(q, N3), odd, mma_v2(nibble(q, N2), even, zero)) * s1[:, :, None]
    return acc0, acc1


@gluon.jit
def kernel(X, P, S, O, M, N, K, PARTS: gl.constexpr, STAGES: gl.constexpr):
    MMA: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [PARTS, 1, 1], [1, 16, 8])
    qs = gl.allocate_shared_memory(gl.int16, [STAGES, PARTS, 32, 64], gl.SwizzledSharedLayout(8, 2, 4, [1, 2, 0]))
    xs = gl.allocate_shared_memory(gl.float16, [STAGES, PARTS, 16, 128], gl.SwizzledSharedLayout(16, 1, 4, [2, 1, 0]))
    ss = gl.allocate_shared_memory(gl.float16, [STAGES, PARTS, 64], gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))
    acc0 = gl.zeros((PARTS, 32, 16), gl.float32, MMA)
    acc1 = gl.zeros((PARTS, 32, 16), gl.float32, MMA)
    for i in gl.static_range(STAGES - 1):
        fetch(X, P, S, M, N, K, i * PARTS, qs.index(i), xs.index(i), ss.index(i), PARTS)
    for i in range(gl.cdiv(K // 128, PARTS)):
        j = (i + STAGES - 1) % STAGES
        fetch(X, P, S, M, N, K, (i + STAGES - 1) * PARTS, qs.index(j), xs.index(j), ss.index(j), PARTS)
        async_copy.wait_group(STAGES - 1)
        j = i % STAGES
        acc0, acc1 = step(qs.index(j), xs.index(j), ss.index(j), acc0, acc1, PARTS, MMA)
    async_copy.wait_group(0)
    acc = gl.join(acc0, acc1).permute(0, 2, 1, 3).reshape(PARTS, 16, 64)
    LO: gl.constexpr = gl.BlockedLayout([1, 1, 2], [1, 1, 32], [1, PARTS, 1], [2, 1, 0])
    out = gl.sum(gl.convert_layout(acc, LO), 0)
    m = gl.program_id(1) * 16 + gl.arange(0, 16, gl.SliceLayout(1, gl.SliceLayout(0, LO)))[:, None]
    n = gl.program_id(0) * 64 + gl.arange(0, 64, gl.SliceLayout(0, gl.SliceLayout(0, LO)))[None, :]
    gl.store(O + m * N + n, (out * 512).to(gl.float16), (m < M) & (n < N))


def run(x, packed, scales, PARTS=8, STAGES=3):
    M, K = x.shape
    N = packed.shape[1]
    out = torch.empty(M, N, dtype=x.dtype, device=x.device)
    kernel[(triton.cdiv(N, 64), triton.cdiv(M, 16))](x, packed.view(torch.int16), scales, out, M, N, K, PARTS, STAGES, num_warps=PARTS)
    return out
