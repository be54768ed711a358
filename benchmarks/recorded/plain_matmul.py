"""ThunderKittens' first three matmuls: a thread for each result, and then tiles in shared memory."""

import torch

from workbench import CudaKernel, Problem

SOURCE = r"""
#include <cuda_bf16.h>
extern "C" __global__ void matmul(const T* a, const T* b, T* c, int n) {
    const int row = blockIdx.y * 32 + threadIdx.y, column = blockIdx.x * 32 + threadIdx.x;
    float sum = 0;
#if TILED
    __shared__ T left[32][32], right[32][32];
    for (int first = 0; first < n; first += 32) {
        left[threadIdx.y][threadIdx.x] = a[row * n + first + threadIdx.x];
        right[threadIdx.y][threadIdx.x] = b[(first + threadIdx.y) * n + column];
        __syncthreads();
        for (int k = 0; k < 32; k++) sum += float(left[threadIdx.y][k] * right[k][threadIdx.x]);
        __syncthreads();
    }
#else
    for (int k = 0; k < n; k++) sum += float(a[row * n + k] * b[k * n + column]);
#endif
    c[row * n + column] = sum;
}
"""


def run(a, b, *, tiled=False):
    c, defines = torch.empty_like(a), {"T": "float" if a.itemsize == 4 else "__nv_bfloat16", "TILED": tiled}
    CudaKernel(SOURCE, "matmul", defines).launch((len(a) // 32,) * 2, (32, 32), (a, b, c, len(a)))
    return c


def reference(a, b):
    return a @ b


def inputs(n, dtype, device):
    return tuple(torch.randn(n, n, dtype=dtype, device=device) for _ in range(2))


problem = Problem(reference=reference, inputs=inputs, shapes=[{"n": 4096}], multiple_of={"n": 32})
