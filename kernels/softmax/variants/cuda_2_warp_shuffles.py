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
#include <math.h>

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
