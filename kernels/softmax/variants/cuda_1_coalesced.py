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
#include <math.h>

// Each lambda makes an instance of its own, with its own shared array, so two calls do not race.
template <class Join> __device__ float across_block(float value, Join join) {
    __shared__ float partial[THREADS];
    partial[threadIdx.x] = value;
    __syncthreads();
    for (int step = THREADS / 2; step > 0; step /= 2) {
        if (threadIdx.x < step) partial[threadIdx.x] = join(partial[threadIdx.x], partial[threadIdx.x + step]);
        __syncthreads();
    }
    return partial[0];
}

extern "C" __global__ void softmax(const __nv_bfloat16* x, __nv_bfloat16* y, long long cols) {
    x += blockIdx.x * cols;
    y += blockIdx.x * cols;

    float top = -INFINITY;
    for (long long i = threadIdx.x; i < cols; i += THREADS) top = fmaxf(top, float(x[i]));
    top = across_block(top, [](float a, float b) { return fmaxf(a, b); });

    float total = 0.0f;
    for (long long i = threadIdx.x; i < cols; i += THREADS) total += expf(float(x[i]) - top);
    const float scale = 1.0f / across_block(total, [](float a, float b) { return a + b; });

    for (long long i = threadIdx.x; i < cols; i += THREADS) y[i] = expf(float(x[i]) - top) * scale;
}
"""


def run(x, *, THREADS=256):
    rows, cols = x.shape
    y = torch.empty_like(x)
    kernel = CudaKernel(SOURCE, "softmax", defines={"THREADS": THREADS})
    kernel.launch(grid=(rows,), block=(THREADS,), args=(x, y, cols))
    return y
