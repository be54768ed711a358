"""Plain causal attention in CUDA, with an online softmax and no tensor cores.

A block takes QUERIES queries of one head and brings the keys and values through shared memory, a tile at a time.
Four neighbouring lanes share a query: each holds a quarter of its dimensions, and shuffles join their products.
"""

import torch

from workbench import CudaKernel

QUERIES = 32

SOURCE = r"""
#include <cuda_bf16.h>
#include <math.h>

constexpr int KEYS = 32, LANES = 4, OWN = HEAD_DIM / LANES;

// A lane's dimensions come in runs of four, so that it reads shared memory 16 bytes at a time.
__device__ int dimension(int i) { return (i / 4 * LANES + threadIdx.x % LANES) * 4 + i % 4; }

extern "C" __global__ void attention(const __nv_bfloat16* q, const __nv_bfloat16* k, const __nv_bfloat16* v,
                                     __nv_bfloat16* out, int group, int seq, float scale) {
    __shared__ __align__(16) float k_tile[KEYS][HEAD_DIM];
    __shared__ __align__(16) float v_tile[KEYS][HEAD_DIM];
    const int tiles = (seq + QUERIES - 1) / QUERIES;
    const long long head = blockIdx.x / tiles, kv_head = blockIdx.x / tiles / group;
    const int first = blockIdx.x % tiles * QUERIES, row = first + threadIdx.x / LANES;
    const int end = min(first + QUERIES, seq);
    // Lanes past the last row repeat it, because they must still take part in the barriers and shuffles.
    const long long own = (head * seq + min(row, seq - 1)) * HEAD_DIM;

    float query[OWN], acc[OWN] = {};
    for (int i = 0; i < OWN; ++i) query[i] = q[own + dimension(i)];
    float top = -INFINITY, total = 0.0f;

    for (int start = 0; start < end; start += KEYS) {
        const int keys = min(KEYS, end - start);
        const long long tile = (kv_head * seq + start) * HEAD_DIM;
        __syncthreads();
        for (int i = threadIdx.x; i < keys * HEAD_DIM; i += blockDim.x) {
            k_tile[i / HEAD_DIM][i % HEAD_DIM] = k[tile + i];
            v_tile[i / HEAD_DIM][i % HEAD_DIM] = v[tile + i];
        }
        __syncthreads();
        for (int key = 0; key < keys; ++key) {
            float score = 0.0f;
            for (int i = 0; i < OWN; ++i) score += query[i] * k_tile[key][dimension(i)];
            for (int step = LANES / 2; step > 0; step /= 2) score += __shfl_xor_sync(0xffffffff, score, step);
            if (start + key > row) continue;
            const float new_top = fmaxf(top, score);
            const float shrink = __expf((top - new_top) * scale), p = __expf((score - new_top) * scale);
            total = total * shrink + p;
            for (int i = 0; i < OWN; ++i) acc[i] = acc[i] * shrink + p * v_tile[key][dimension(i)];
            top = new_top;
        }
    }
    if (row < seq)
        for (int i = 0; i < OWN; ++i) out[own + dimension(i)] = acc[i] / total;
}
"""


def run(q, k, v):
    batch, kv_heads, group, seq, head_dim = q.shape
    out = torch.empty_like(q)
    kernel = CudaKernel(SOURCE, "attention", defines={"HEAD_DIM": head_dim, "QUERIES": QUERIES})
    blocks = batch * kv_heads * group * ((seq + QUERIES - 1) // QUERIES)
    kernel.launch(grid=(blocks,), block=(4 * QUERIES,), args=(q, k, v, out, group, seq, head_dim**-0.5))
    return out
