import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

WINDOW = tl.constexpr(1024)
SPACE = {"BM": [64, 128], "BN": [64, 128]}


@triton.jit
def kernel(Q, K, V, O, L, scale, BM: tl.constexpr, BN: tl.constexpr, D: tl.constexpr):
    tiles = tl.cdiv(L, BM)
    head = tl.program_id(0) // tiles
    row = (tiles - 1 - tl.program_id(0) % tiles) * BM
    q = Q.load([head, row, 0]).reshape(BM, D)
    top = tl.full((BM,), float("-inf"), tl.float32)
    total = tl.zeros((BM,), tl.float32)
    acc = tl.zeros((BM, D), tl.float32)
    gap = row + tl.arange(0, BM)[:, None] - tl.arange(0, BN)[None, :]
    for col in range(tl.maximum(row - WINDOW, 0), row + BM, BN):
        s = tl.dot(q, K.load([head, col, 0]).reshape(BN, D).T)
        if (col + BN > row) | (col < row + BM - WINDOW):
            s = tl.where((gap >= col) & (gap < col + WINDOW), s, float("-inf"))
        new = tl.maximum(top, tl.max(s, 1) * scale)
        safe = tl.where(new == float("-inf"), 0.0, new)
        shrink = tl.exp2(top - safe)
        p = tl.exp2(s * scale - safe[:, None])
        total = total * shrink + tl.sum(p, 1)
        acc = tl.dot(p.to(q.dtype), V.load([head, col, 0]).reshape(BN, D), acc * shrink[:, None])
        top = new
    O.store([head, row, 0], (acc * (1 / total)[:, None]).to(q.dtype).reshape(1, BM, D))


def run(q, k, v, BM=128, BN=128, num_stages=3):
    B, H, L, D = q.shape
    out = torch.empty_like(q)
    desc = lambda t, rows: TensorDescriptor.from_tensor(t.view(B * H, L, D), [1, rows, D])
    kernel[(B * H * triton.cdiv(L, BM),)](desc(q, BM), desc(k, BN), desc(v, BN), desc(out, BM), L,
        D**-0.5 * 1.4426950408889634, BM, BN, D, num_warps=BM // 16, num_stages=num_stages)
    return out
