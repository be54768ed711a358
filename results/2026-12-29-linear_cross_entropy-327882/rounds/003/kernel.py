import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor


@triton.jit
def tiles(X, W, Target, Parts, Picked, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, RAGGED: tl.constexpr):
    rows = tl.cdiv(M, BM)
    for tile in tl.range(tl.program_id(0), rows * tl.cdiv(N, BN), tl.num_programs(0), flatten=True):
        i, j = tile % rows, tile // rows
        acc = tl.zeros((BM, BN), tl.float32)
        for k in range(0, K, BK):
            acc = tl.dot(X.load([i * BM, k]), W.load([j * BN, k]).T, acc)
        m = i * BM + tl.arange(0, BM)
        c = tl.arange(0, BN)[None, :]
        target = tl.load(Target + m, m < M, other=-1).to(tl.int32) - j * BN
        tl.store(Picked + m, tl.sum(tl.where(c == target[:, None], acc, 0.0), 1), (target >= 0) & (target < BN))
        if RAGGED:
            acc = tl.where(c < N - j * BN, acc, float("-inf"))
        top = tl.max(acc, 1) * 1.4426950408889634
        total = tl.sum(tl.exp2(acc * 1.4426950408889634 - top[:, None]), 1)
        tl.store(Parts + j.to(tl.int64) * M + m, (top + tl.log2(total)) * 0.6931471805599453, m < M)


@triton.jit
def join(Parts, Picked, Target, Out, M, P, BM: tl.constexpr, BP: tl.constexpr):
    m = tl.program_id(0) * BM + tl.arange(0, BM)
    top = tl.full((BM,), -3.4e38, tl.float32)
    total = tl.zeros((BM,), tl.float32)
    for first in range(0, P, BP):
        p = first + tl.arange(0, BP)[:, None]
        part = tl.load(Parts + p.to(tl.int64) * M + m[None, :], (p < P) & (m[None, :] < M), other=float("-inf"))
        new = tl.maximum(top, tl.max(part, 0))
        total = total * tl.exp(top - new) + tl.sum(tl.exp(part - new[None, :]), 0)
        top = new
    counted = tl.load(Target + m, m < M, other=-1) >= 0
    loss = top - tl.load(Picked + m, counted, other=0.0) + tl.log(total)
    tl.store(Out + m, tl.where(counted, loss, 0.0), m < M)


def run(x, weight, target, BM=128, BN=256, BK=64, num_stages=4):
    (M, K), N = x.shape, weight.shape[0]
    P = triton.cdiv(N, BN)
    new = lambda *shape: torch.empty(shape, dtype=torch.float32, device=x.device)
    parts, picked, out = new(P, M), new(M), new(M)
    X, W = TensorDescriptor.from_tensor(x, [BM, BK]), TensorDescriptor.from_tensor(weight, [BN, BK])
    sms = torch.cuda.get_device_properties(x.device).multi_processor_count
    tiles[(min(sms, triton.cdiv(M, BM) * P),)](X, W, target, parts, picked, M, N, K, BM, BN, BK, N % BN != 0, num_warps=8, num_stages=num_stages)
    join[(triton.cdiv(M, 32),)](parts, picked, target, out, M, P, 32, 128)
    return out
