"""A grouped GEMM over rows that are sorted by expert, twice, with SwiGLU between and a sum over the experts after."""

import torch
import triton
import triton.language as tl


# The group's size only orders the programs, so all its values share one binary.
@triton.jit(do_not_specialize=["rows", "blocks", "group", "repeats"])
def _grouped_gemm_kernel(
    a_ptr, w_ptr, c_ptr, order_ptr, owners_ptr, rows, blocks, n, k, group, repeats,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    per_group = group * tl.cdiv(n, BLOCK_N)
    first = tl.program_id(0) // per_group * group
    height = tl.minimum(blocks - first, group)
    place = tl.program_id(0) % per_group
    block = first + place % height
    chosen = tl.load(order_ptr + block * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)
    live = chosen[:, None] < rows
    cols = place // height * BLOCK_N + tl.arange(0, BLOCK_N)
    depth = tl.arange(0, BLOCK_K)
    a_ptrs = a_ptr + (chosen // repeats)[:, None] * k + depth[None, :]
    w_ptrs = w_ptr + (tl.load(owners_ptr + block).to(tl.int64) * n + cols[None, :] % n) * k + depth[:, None]
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for done in range(0, k, BLOCK_K):
        a = tl.load(a_ptrs, mask=live & (depth[None, :] < k - done), other=0.0)
        w = tl.load(w_ptrs, mask=depth[:, None] < k - done, other=0.0)
        acc = tl.dot(a, w, acc)
        a_ptrs += BLOCK_K
        w_ptrs += BLOCK_K
    tl.store(c_ptr + chosen[:, None] * n + cols[None, :], acc, mask=live & (cols[None, :] < n))


@triton.jit
def _swiglu_kernel(x_ptr, y_ptr, inner, BLOCK: tl.constexpr):
    row, at = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    gate = tl.load(x_ptr + row * 2 * inner + at, mask=at < inner, other=0.0)
    value = tl.load(x_ptr + (row * 2 + 1) * inner + at, mask=at < inner, other=0.0)
    tl.store(y_ptr + row * inner + at, gate * tl.sigmoid(gate) * value, mask=at < inner)


@triton.jit
def _mix_kernel(x_ptr, gates_ptr, y_ptr, hidden, TOP_K: tl.constexpr, BLOCK: tl.constexpr):
    token, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for slot in tl.static_range(TOP_K):
        row = token * TOP_K + slot
        total += tl.load(gates_ptr + row) * tl.load(x_ptr + row * hidden + at, mask=at < hidden, other=0.0)
    tl.store(y_ptr + token * hidden + at, total, mask=at < hidden)


def run(x, up, down, gates, routes, order, owners, *, BLOCK_N=64, BLOCK_K=32, GROUP_M=2, num_warps=4, num_stages=3):
    (tokens, top_k), (_, hidden, inner) = routes.shape, down.shape
    rows, blocks = tokens * top_k, len(owners)

    def multiply(a, weights, repeats):
        n, k = weights.shape[1:]
        c = a.new_empty(rows, n)
        _grouped_gemm_kernel[(blocks * triton.cdiv(n, BLOCK_N),)](
            a, weights, c, order, owners, rows, blocks, n, k, GROUP_M, repeats,
            len(order) // blocks, BLOCK_N, BLOCK_K, num_warps=num_warps, num_stages=num_stages,
        )  # fmt: skip
        return c

    gated, y = x.new_empty(rows, inner), torch.empty_like(x)
    _swiglu_kernel[(rows,)](multiply(x, up, top_k), gated, inner, triton.next_power_of_2(inner))
    _mix_kernel[(tokens, triton.cdiv(hidden, 1024))](multiply(gated, down, 1), gates, y, hidden, top_k, 1024)
    return y
