import torch
import triton
import triton.language as tl

SPACE = {"BN": [32, 64]}


@triton.jit
def kernel(X, P, S, O, M, N, K, BN: tl.constexpr):
    n = tl.program_id(0) * BN + tl.arange(0, BN)
    m = tl.program_id(1) * 16 + tl.arange(0, 16)
    h = tl.arange(0, 64)
    k = tl.arange(0, 128)
    acc = tl.zeros((16, BN), tl.float32)
    for g in range(K // 128):
        q = tl.load(P + (g * 64 + h[:, None]) * N + n[None, :], n[None, :] < N, other=0)
        x = tl.load(X + m[:, None] * K + g * 128 + k[None, :], m[:, None] < M, other=0.0)
        s = tl.load(S + g * N + n, n < N, other=0.0)
        w = tl.join(q & 15, q >> 4).permute(0, 2, 1).reshape(128, BN).to(tl.float16) - 8
        acc += tl.dot(x, w) * s[None, :].to(tl.float32)
    tl.store(O + m[:, None] * N + n[None, :], acc, (m[:, None] < M) & (n[None, :] < N))


def run(x, packed, scales, BN=64):
    M, K = x.shape
    N = packed.shape[1]
    out = torch.empty(M, N, dtype=x.dtype, device=x.device)
    kernel[(triton.cdiv(N, BN), triton.cdiv(M, 16))](x, packed, scales, out, M, N, K, BN, num_stages=4)
    return out
