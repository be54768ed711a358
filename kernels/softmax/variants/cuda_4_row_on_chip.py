"""Keep the row in shared memory, so that it is read from global memory once.

Each thread reads back only what it stored itself, which needs no barrier. Of a row that is too long, the first
`held` packs are kept and the rest is read again.
"""

import math

import torch

from workbench import CudaKernel

ADDRESSES = ["cache_traffic", "latency"]
BUILDS_ON = "cuda_3_vector_loads.py"
SPACE = {"THREADS": [128, 256, 512]}
MAX_HELD_BYTES = 32768

SOURCE = r"""
#include <cuda_bf16.h>
#include <math.h>

struct alignas(2 * WIDTH) Pack {
    __nv_bfloat16 at[WIDTH];
};

// Each lambda makes an instance of its own, with its own shared array, so two calls do not race.
template <class Join> __device__ float across_block(float value, Join join) {
    __shared__ float partial[THREADS / 32];
    for (int step = 16; step > 0; step /= 2) value = join(value, __shfl_xor_sync(0xffffffff, value, step));
    if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = value;
    __syncthreads();
    value = partial[0];
    for (int warp = 1; warp < THREADS / 32; ++warp) value = join(value, partial[warp]);
    return value;
}

extern "C" __global__ void softmax(const Pack* __restrict__ x, Pack* __restrict__ y, long long packs, int held) {
    extern __shared__ Pack row[];
    x += blockIdx.x * packs;
    y += blockIdx.x * packs;

    float top = -INFINITY;
    for (long long i = threadIdx.x; i < packs; i += THREADS) {
        const Pack pack = x[i];
        if (i < held) row[i] = pack;
        for (int j = 0; j < WIDTH; ++j) top = fmaxf(top, float(pack.at[j]));
    }
    top = across_block(top, [](float a, float b) { return fmaxf(a, b); });

    float total = 0.0f;
    for (long long i = threadIdx.x; i < packs; i += THREADS) {
        const Pack pack = i < held ? row[i] : x[i];
        for (int j = 0; j < WIDTH; ++j) total += __expf(float(pack.at[j]) - top);
    }
    const float scale = 1.0f / across_block(total, [](float a, float b) { return a + b; });

    for (long long i = threadIdx.x; i < packs; i += THREADS) {
        Pack pack = i < held ? row[i] : x[i];
        for (int j = 0; j < WIDTH; ++j) pack.at[j] = __expf(float(pack.at[j]) - top) * scale;
        y[i] = pack;
    }
}
"""


def run(x, *, THREADS=256):
    rows, cols = x.shape
    y = torch.empty_like(x)
    width = math.gcd(cols, 8)
    held = min(cols, MAX_HELD_BYTES // 2) // width
    kernel = CudaKernel(SOURCE, "softmax", defines={"THREADS": THREADS, "WIDTH": width})
    kernel.launch(grid=(rows,), block=(THREADS,), args=(x, y, cols // width, held), shared_bytes=2 * width * held)
    return y
