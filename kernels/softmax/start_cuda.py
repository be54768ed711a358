"""Plain softmax in CUDA: one thread walks its row three times.

One thread takes a whole row, as a loop on a CPU would. The 32 threads of a warp then read 32 different rows, so
each uses 2 bytes of the 32-byte sector that is moved for it.
"""

import torch

from workbench import CudaKernel

SOURCE = r"""
#include <cuda_bf16.h>
#include <math.h>

extern "C" __global__ void softmax(const __nv_bfloat16* x, __nv_bfloat16* y, long long rows, long long cols) {
    const long long row = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (row >= rows) return;
    x += row * cols;
    y += row * cols;

    float top = -INFINITY;
    for (long long i = 0; i < cols; ++i) top = fmaxf(top, float(x[i]));
    float total = 0.0f;
    for (long long i = 0; i < cols; ++i) total += expf(float(x[i]) - top);
    for (long long i = 0; i < cols; ++i) y[i] = expf(float(x[i]) - top) / total;
}
"""
kernel = CudaKernel(SOURCE, "softmax")


def run(x):
    rows, cols = x.shape
    y = torch.empty_like(x)
    kernel.launch(grid=((rows + 63) // 64,), block=(64,), args=(x, y, rows, cols))
    return y
