"""Plain RMSNorm in CUDA: one thread walks its row twice.

One thread takes a whole row, as a loop on a CPU would. The 32 threads of a warp then read 32 different rows, so
each uses 2 bytes of the 32-byte sector that is moved for it.
"""

import torch

from workbench import CudaKernel

SOURCE = r"""
#include <cuda_bf16.h>

extern "C" __global__ void rmsnorm(const __nv_bfloat16* x, const __nv_bfloat16* weight, __nv_bfloat16* y,
                                   long long rows, long long cols, float eps) {
    const long long row = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (row >= rows) return;
    x += row * cols;
    y += row * cols;

    float squares = 0.0f;
    for (long long i = 0; i < cols; ++i) squares += float(x[i]) * float(x[i]);
    const float scale = rsqrtf(squares / cols + eps);
    for (long long i = 0; i < cols; ++i) y[i] = float(x[i]) * scale * float(weight[i]);
}
"""
kernel = CudaKernel(SOURCE, "rmsnorm")


def run(x, weight):
    rows, cols = x.shape
    y = torch.empty_like(x)
    kernel.launch(grid=((rows + 63) // 64,), block=(64,), args=(x, weight, y, rows, cols, 1e-6))
    return y
