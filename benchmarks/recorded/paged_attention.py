"""vLLM's unified attention for one sequence, whose keys lie in pages of 16. Four query heads share each of 8 others.

The later of the two recorded versions stops at the last key that a tile may see, and the earlier one does not.
"""

import torch
import triton
import triton.language as tl

from workbench import Problem


@triton.jit
def _kernel(q, k, v, pages, out, queries, seq, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, STOPS: tl.constexpr):
    first, head = tl.program_id(0) * (BLOCK_M // 4), tl.program_id(1)
    if first >= queries:
        return
    rows, dims = tl.arange(0, BLOCK_M), tl.arange(0, 128)
    tokens = first + rows // 4
    own = (tokens.to(tl.int64) * 32 + head * 4 + rows % 4)[:, None] * 128 + dims[None, :]
    query = tl.load(q + own, tokens[:, None] < queries, 0.0)
    result, total = tl.zeros([BLOCK_M, 128], tl.float32), tl.full([BLOCK_M], 1.0, tl.float32)
    top = tl.full([BLOCK_M], float("-inf"), tl.float32)
    end = tl.minimum(seq - queries + first + BLOCK_M // 4, seq) if STOPS else seq
    for start in range(0, end, BLOCK_N):
        columns = start + tl.arange(0, BLOCK_N)
        page = tl.load(pages + columns // 16, columns < seq, 0).to(tl.int64)
        places = ((page * 16 + columns % 16) * 8 + head) * 128
        key = tl.load(k + places[None, :] + dims[:, None], columns[None, :] < end, 0.0)
        value = tl.load(v + places[:, None] + dims[None, :], columns[:, None] < end, 0.0)
        seen = (tokens[:, None] < queries) & (columns[None, :] <= seq - queries + tokens[:, None])
        scores = tl.where(seen, tl.dot(query, key) * 128**-0.5, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        new_top = tl.where(new_top > float("-inf"), new_top, 0.0)
        weights, shrink = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        total, top = total * shrink + tl.sum(weights, 1), new_top
        result = result * shrink[:, None] + tl.dot(weights.to(value.dtype), value)
    tl.store(out + own, result / total[:, None], tokens[:, None] < queries)


def run(q, k, v, pages, *, BLOCK_M=64, BLOCK_N=16, num_warps=4, num_stages=4, stops=True):
    out, sizes = torch.empty_like(q), (len(q), len(k), BLOCK_M, BLOCK_N, stops)
    _kernel[len(q) // (BLOCK_M // 4) + 1, 8](q, k, v, pages, out, *sizes, num_warps=num_warps, num_stages=num_stages)
    return out


def reference(q, k, v, pages):
    k, v = (each.unflatten(0, (-1, 16))[pages].flatten(0, 1) for each in (k, v))
    seen = torch.ones(len(q), len(k), dtype=torch.bool, device=q.device).tril(len(k) - len(q))
    by_head = (each.transpose(0, 1)[None] for each in (q, k, v))
    return torch.nn.functional.scaled_dot_product_attention(*by_head, seen, enable_gqa=True)[0].transpose(0, 1)


def inputs(queries, seq, dtype, device):
    q, k, v = (torch.randn(*each, 128, dtype=dtype, device=device) for each in ((queries, 32), (seq, 8), (seq, 8)))
    return q, k, v, torch.randperm(seq // 16, dtype=torch.int32, device=device)


problem = Problem(
    reference=reference,
    inputs=inputs,
    shapes=[{"queries": 1024, "seq": 2048}],
    multiple_of={"seq": 16},
    at_most={"queries": "seq"},
    dtype=torch.float16,
    flops=lambda queries, seq: 2 * 32 * 128 * queries * (2 * seq - queries),
)
