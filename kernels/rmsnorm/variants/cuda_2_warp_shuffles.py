"""Join the partial results with warp shuffles.

Lanes read one another's registers with no barrier, so only one value for each warp goes through shared memory.
One barrier takes the place of one for every level of the tree.
"""

import torch

from workbench import CudaKernel

ADDRESSES = ["latency", "addressing", "masking"]
BUILDS_ON = "cuda_1_coalesced.py"
SPACE = {"THREADS": [128, 256, 512]}

SOURCE = r"""
#include <cuda_bf16.h>

__device__ float block_sum(float value) {
    __shared__ float partial[THREADS / 32];
    for (int step = 16; step > 0; step /= 2) value += __shfl_xor_sync(0xffffffff, value, step);
    if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = value;
    __syncthreads();
    value = partial[0];
    for (int warp = 1; warp < THREADS / 32; ++warp) value += partial[warp];
    return value;
}

extern "C" __global__ void rmsnorm(const __nv_bfloat16* x, const __nv_bfloat16* weight, __nv_bfloat16* y,
                                   long long cols, float eps) {
    x += blockIdx.x * cols;
    y += blockIdx.x * cols;

    float squares = 0.0f;
    for (long long i = threadIdx.x; i < cols; i += THREADS) squares += float(x[i]) * float(x[i]);
    const float scale = rsqrtf(block_sum(squares) / cols + eps);

    for (long long i = threadIdx.x; i < cols; i += THREADS) y[i] = float(x[i]) * scale * float(weight[i]);
}
"""


def run(x, weight, *, THREADS=256):
    rows, cols = x.shape
    y = torch.empty_like(x)
    kernel = CudaKernel(SOURCE, "rmsnorm", defines={"THREADS": THREADS})
    kernel.launch(grid=(rows,), block=(THREADS,), args=(x, weight, y, cols, 1e-6))
    return y
