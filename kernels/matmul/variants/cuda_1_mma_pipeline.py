"""Feed mma.sync from a ring of tiles that cp.async fills several steps ahead.

Each of four warps keeps 64 by 64 results in registers, so a fragment from ldmatrix serves four or eight products. The
16-byte chunks of a row are permuted by the row's number, which spreads a matrix's eight rows over all the banks. One
barrier a step is enough: it publishes the tile that has landed, and frees the slot that was read in the step before.
"""

from workbench import CudaKernel

ADDRESSES = ["latency", "occupancy"]
SPACE = {"STAGES": [3, 4]}
SOURCE = r"""
#include <cuda_bf16.h>
using bf16 = __nv_bfloat16;
constexpr int TILE = 128, DEPTH = 64, CHUNKS = DEPTH / 8, THREADS = 128, TILE_BYTES = TILE * DEPTH * 2;

__device__ unsigned place(int row, int chunk) { return (row * CHUNKS + (chunk ^ row % 8)) * 16; }

// A chunk outside the matrix reads no bytes, and becomes zeros.
__device__ void fetch(unsigned tile, const bf16* matrix, int top, int rows, int start, int k) {
    const int chunk = threadIdx.x % CHUNKS, column = start + 8 * chunk;
    #pragma unroll
    for (int pass = 0; pass < TILE * CHUNKS / THREADS; pass++) {
        const int row = threadIdx.x / CHUNKS + pass * (THREADS / CHUNKS);
        const int bytes = top + row < rows && column < k ? 16 : 0;
        const bf16* source = matrix + (long long)(top + row) * k + column;
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                     :: "r"(tile + place(row, chunk)), "l"(source), "r"(bytes));
    }
}

__device__ void load_matrices(unsigned (&to)[4], unsigned address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(address));
}

__device__ void multiply(float (&sums)[4], const unsigned (&a)[4], unsigned low, unsigned high) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(low), "r"(high));
}

extern "C" __global__ void __launch_bounds__(THREADS)
matmul(const bf16* x, const bf16* w, bf16* out, int m, int n, int k) {
    extern __shared__ __align__(128) char memory[];
    const unsigned ring = __cvta_generic_to_shared(memory);
    const int top = blockIdx.x * TILE, left = blockIdx.y * TILE, steps = (k + DEPTH - 1) / DEPTH;
    const int lane = threadIdx.x % 32, own_top = threadIdx.x / 64 * 64, own_left = threadIdx.x / 32 % 2 * 64;
    float sums[4][8][4] = {};

    // Every step commits a group, even an empty one, so that the wait below always counts the same.
    auto prefetch = [&](int step) {
        if (step < steps) {
            const unsigned slot = ring + step % STAGES * 2 * TILE_BYTES;
            fetch(slot, x, top, m, step * DEPTH, k);
            fetch(slot + TILE_BYTES, w, left, n, step * DEPTH, k);
        }
        asm volatile("cp.async.commit_group;");
    };
    for (int step = 0; step < STAGES - 1; step++) prefetch(step);

    for (int step = 0; step < steps; step++) {
        asm volatile("cp.async.wait_group %0;" :: "n"(STAGES - 2));
        __syncthreads();
        prefetch(step + STAGES - 1);
        const unsigned slot = ring + step % STAGES * 2 * TILE_BYTES;
        #pragma unroll
        for (int chunk = 0; chunk < CHUNKS; chunk += 2) {
            unsigned a[4][4], b[4][4];
            #pragma unroll
            for (int i = 0; i < 4; i++) {
                load_matrices(a[i], slot + place(own_top + 16 * i + lane % 16, chunk + lane / 16));
                load_matrices(b[i], slot + TILE_BYTES + place(own_left + 16 * i + lane % 16, chunk + lane / 16));
            }
            #pragma unroll
            for (int i = 0; i < 4; i++)
                #pragma unroll
                for (int j = 0; j < 8; j++) multiply(sums[i][j], a[i], b[j / 2][j % 2], b[j / 2][j % 2 + 2]);
        }
    }

    #pragma unroll
    for (int i = 0; i < 8; i++)
        #pragma unroll
        for (int j = 0; j < 8; j++) {
            const int row = top + own_top + 8 * i + lane / 4, column = left + own_left + 8 * j + lane % 4 * 2;
            const __nv_bfloat162 pair = __floats2bfloat162_rn(sums[i / 2][j][i % 2 * 2], sums[i / 2][j][i % 2 * 2 + 1]);
            if (row < m && column < n) *(__nv_bfloat162*)(out + (long long)row * n + column) = pair;
        }
}
"""


def run(x, weight, *, STAGES=3):
    (m, k), n = x.shape, len(weight)
    out = x.new_empty((m, n))
    kernel = CudaKernel(SOURCE, "matmul", defines={"STAGES": STAGES})
    kernel.launch((-(-m // 128), -(-n // 128)), 128, (x, weight, out, m, n, k), shared_bytes=STAGES * 2 * 128 * 64 * 2)
    return out
