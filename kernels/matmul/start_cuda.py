"""The textbook kernel on tensor cores: stage one tile of each operand in shared memory, then multiply with wmma."""

from workbench import CudaKernel

SOURCE = r"""
#include <cuda_bf16.h>
#include <mma.h>
using namespace nvcuda;
using bf16 = __nv_bfloat16;
constexpr int TILE = 64, DEPTH = 32, PITCH = DEPTH + 8, THREADS = 128;

__device__ void stage(bf16 (*tile)[PITCH], const bf16* matrix, int top, int rows, int start, int k) {
    for (int chunk = threadIdx.x; chunk < TILE * DEPTH / 8; chunk += THREADS) {
        const int row = chunk / (DEPTH / 8), column = chunk % (DEPTH / 8) * 8;
        const bf16* source = matrix + (long long)(top + row) * k + start + column;
        *(uint4*)&tile[row][column] = top + row < rows && start + column < k ? *(const uint4*)source : uint4{};
    }
}

extern "C" __global__ void matmul(const bf16* x, const bf16* w, bf16* out, int m, int n, int k) {
    __shared__ __align__(32) bf16 x_tile[TILE][PITCH], w_tile[TILE][PITCH];
    __shared__ __align__(32) float result[TILE][TILE];
    const int top = blockIdx.x * TILE, left = blockIdx.y * TILE, own = threadIdx.x / 32 * 16;
    wmma::fragment<wmma::accumulator, 16, 16, 16, float> sums[TILE / 16];
    for (auto& each : sums) wmma::fill_fragment(each, 0.0f);

    for (int start = 0; start < k; start += DEPTH) {
        stage(x_tile, x, top, m, start, k);
        stage(w_tile, w, left, n, start, k);
        __syncthreads();
        for (int inner = 0; inner < DEPTH; inner += 16) {
            wmma::fragment<wmma::matrix_a, 16, 16, 16, bf16, wmma::row_major> a;
            wmma::fragment<wmma::matrix_b, 16, 16, 16, bf16, wmma::col_major> b;
            wmma::load_matrix_sync(a, &x_tile[own][inner], PITCH);
            for (int j = 0; j < TILE / 16; j++) {
                wmma::load_matrix_sync(b, &w_tile[16 * j][inner], PITCH);
                wmma::mma_sync(sums[j], a, b, sums[j]);
            }
        }
        __syncthreads();
    }

    for (int j = 0; j < TILE / 16; j++)
        wmma::store_matrix_sync(&result[own][16 * j], sums[j], TILE, wmma::mem_row_major);
    __syncthreads();
    for (int at = threadIdx.x; at < TILE * TILE; at += THREADS) {
        const int row = top + at / TILE, column = left + at % TILE;
        if (row < m && column < n) out[(long long)row * n + column] = __float2bfloat16(result[at / TILE][at % TILE]);
    }
}
"""


def run(x, weight):
    (m, k), n = x.shape, len(weight)
    out = x.new_empty((m, n))
    CudaKernel(SOURCE, "matmul").launch((-(-m // 64), -(-n // 64)), 128, (x, weight, out, m, n, k))
    return out
