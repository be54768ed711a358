"""Give each row to a block, so that neighbouring threads read neighbouring elements.

A warp's load then takes 2 sectors instead of 32, and there are enough blocks to fill the GPU. The threads'
partial results are joined by a tree in shared memory.
"""

import torch

from workbench import CudaKernel

ADDRESSES = ["uncoalesced", "tail"]
SPACE = {"THREADS": [128, 256, 512]}

SOURCE = r"""
#include <cuda_bf16.h>

__device__ float block_sum(float value) {
    __shared__ float partial[THREADS];
    partial[threadIdx.x] = value;
    __syncthreads();
    for (int step = THREADS / 2; step > 0; step /= 2) {
        if (threadIdx.x < step) partial[threadIdx.x] += partial[threadIdx.x + step];
        __syncthreads();
    }
    return partial[0];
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
