"""Move 16 bytes with each load and store.

A load takes hundreds of cycles however small it is, so eight elements at a time put eight times the bytes in
flight, for an eighth of the instructions. Such an access must be aligned: WIDTH shrinks until it divides the row.
"""

import math

import torch

from workbench import CudaKernel

ADDRESSES = ["latency", "addressing"]
BUILDS_ON = "cuda_2_warp_shuffles.py"
SPACE = {"THREADS": [128, 256, 512]}

SOURCE = r"""
#include <cuda_bf16.h>

struct alignas(2 * WIDTH) Pack {
    __nv_bfloat16 at[WIDTH];
};

__device__ float block_sum(float value) {
    __shared__ float partial[THREADS / 32];
    for (int step = 16; step > 0; step /= 2) value += __shfl_xor_sync(0xffffffff, value, step);
    if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = value;
    __syncthreads();
    value = partial[0];
    for (int warp = 1; warp < THREADS / 32; ++warp) value += partial[warp];
    return value;
}

extern "C" __global__ void rmsnorm(const Pack* __restrict__ x, const Pack* __restrict__ weight, Pack* __restrict__ y,
                                   long long packs, float eps) {
    x += blockIdx.x * packs;
    y += blockIdx.x * packs;

    float squares = 0.0f;
    for (long long i = threadIdx.x; i < packs; i += THREADS) {
        const Pack pack = x[i];
        for (int j = 0; j < WIDTH; ++j) squares += float(pack.at[j]) * float(pack.at[j]);
    }
    const float scale = rsqrtf(block_sum(squares) / (packs * WIDTH) + eps);

    for (long long i = threadIdx.x; i < packs; i += THREADS) {
        Pack pack = x[i];
        const Pack weights = weight[i];
        for (int j = 0; j < WIDTH; ++j) pack.at[j] = float(pack.at[j]) * scale * float(weights.at[j]);
        y[i] = pack;
    }
}
"""


def run(x, weight, *, THREADS=256):
    rows, cols = x.shape
    y = torch.empty_like(x)
    width = math.gcd(cols, 8)
    kernel = CudaKernel(SOURCE, "rmsnorm", defines={"THREADS": THREADS, "WIDTH": width})
    kernel.launch(grid=(rows,), block=(THREADS,), args=(x, weight, y, cols // width, 1e-6))
    return y
