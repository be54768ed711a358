import torch
import triton
import triton.language as tl

SPACE = {"PARTS": [4, 8], "num_stages": [2, 3]}


@triton.jit
def unpack(q):
    """Each 16-bit word holds two rows of two columns. Every result is (level - 8) / 512."""
    return tl.inline_asm_elementwise(
        """{
        .reg .b32 t, a, b, c, d, lo, hi, z;
        mov.b32 lo, 0x78007800;
        mov.b32 hi, 0x68006800;
        mov.b32 z, 0xA400A400;
        shr.u32 t, $4, 8;
        and.b32 a, $4, 0x000F000F;
        and.b32 b, $4, 0x00F000F0;
        and.b32 c, t, 0x000F000F;
        and.b32 d, t, 0x00F000F0;
        fma.rn.f16x2 $0, a, lo, z;
        fma.rn.f16x2 $1, b, hi, z;
        fma.rn.f16x2 $2, c, lo, z;
        fma.rn.f16x2 $3, d, hi, z;
        }""",
        "=r,=r,=r,=r,r", [q], (tl.float16, tl.float16, tl.float16, tl.float16), True, 2)


@triton.jit
def kernel(X, P, S, O, M, N, K, BN: tl.constexpr, PARTS: tl.constexpr):
    P = P.to(tl.pointer_type(tl.int16))
    half = tl.multiple_of(N // 2, 8)
    w = tl.program_id(0) * (BN // 2) + tl.arange(0, BN // 2)
    n = tl.program_id(0) * BN + tl.arange(0, BN)
    m = tl.program_id(1) * 16 + tl.arange(0, 16)
    h = tl.arange(0, 64)
    k = tl.arange(0, 128)
    part = tl.arange(0, PARTS)
    G = K // 128
    acc0 = tl.zeros((PARTS, BN // 2, 16), tl.float32)
    acc1 = tl.zeros((PARTS, BN // 2, 16), tl.float32)
    for first in range(0, G, PARTS):
        g = (first + part)[:, None, None]
        q = tl.load(P + (g * 64 + h[None, None, :]) * half + w[None, :, None], (g < G) & (w[None, :, None] < half), other=0)
        x = tl.load(X + m[None, :, None] * K + g * 128 + k[None, None, :], (g < G) & (m[None, :, None] < M), other=0.0)
        s = tl.load(S + g * N + n[None, None, :], (g < G) & (n[None, None, :] < N), other=0.0)
        s0, s1 = s.reshape(PARTS, BN // 2, 2).split()
        even, odd = x.reshape(PARTS, 16, 64, 2).split()
        even, odd = even.permute(0, 2, 1), odd.permute(0, 2, 1)
        a, b, c, d = unpack(q)
        acc0 += tl.dot(b, odd, tl.dot(a, even)) * s0[:, :, None].to(tl.float32)
        acc1 += tl.dot(d, odd, tl.dot(c, even)) * s1[:, :, None].to(tl.float32)
    acc = tl.join(tl.sum(acc0, 0), tl.sum(acc1, 0)).permute(1, 0, 2).reshape(16, BN)
    tl.store(O + m[:, None] * N + n[None, :], acc * 512, (m[:, None] < M) & (n[None, :] < N))


def run(x, packed, scales, BN=64, PARTS=4, num_stages=3):
    M, K = x.shape
    N = packed.shape[1]
    out = torch.empty(M, N, dtype=x.dtype, device=x.device)
    kernel[(triton.cdiv(N, BN), triton.cdiv(M, 16))](x, packed, scales, out, M, N, K, BN, PARTS, num_warps=PARTS, num_stages=num_stages)
    return out
