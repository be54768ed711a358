"""Move 16 bytes with each load and store.

A load takes hundreds of cycles however small it is, so eight elements at a time put eight times the bytes in
flight, for an eighth of the instructions. Such an access must be aligned: WIDTH shrinks until it divides the row.
With the loads out of the way the exponentials show, so __expf, which bfloat16 can afford, replaces expf.
"""

import math

import torch

from workbench import CudaKernel

ADDRESSES = ["latency", "addressing", "vector_math"]
BUILDS_ON = "cuda_2_warp_shuffles.py"
SPACE = {"THREADS": [128, 256, 512]}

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

extern "C" __global__ void softmax(const Pack* __restrict__ x, Pack* __restrict__ y, long long packs) {
    x += blockIdx.x * packs;
    y += blockIdx.x * packs;

    float top = -INFINITY;
    for (long long i = threadIdx.x; i < packs; i += THREADS) {
        const Pack pack = x[i];
        for (int j = 0; j < WIDTH; ++j) top = fmaxf(top, float(pack.at[j]));
    }
    top = across_block(top, [](float a, float b) { return fmaxf(a, b); });

    float total = 0.0f;
    for (long long i = threadIdx.x; i < packs; i += THREADS) {
        const Pack pack = x[i];
        for (int j = 0; j < WIDTH; ++j) total += __expf(float(pack.at[j]) - top);
    }
    const float scale = 1.0f / across_block(total, [](float a, float b) { return a + b; });

    for (long long i = threadIdx.x; i < packs; i += THREADS) {
        Pack pack = x[i];
        for (int j = 0; j < WIDTH; ++j) pack.at[j] = __expf(float(pack.at[j]) - top) * scale;
        y[i] = pack;
    }
}
"""


def run(x, *, THREADS=256):
    rows, cols = x.shape
    y = torch.empty_like(x)
    width = math.gcd(cols, 8)
    kernel = CudaKernel(SOURCE, "softmax", defines={"THREADS": THREADS, "WIDTH": width})
    kernel.launch(grid=(rows,), block=(THREADS,), args=(x, y, cols // width))
    return y
