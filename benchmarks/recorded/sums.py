"""The four sums of 32-bit integers in fast.cu. Each block ends with one atomic addition."""

import torch

from workbench import CudaKernel, Problem

SOURCE = r"""
extern "C" __global__ void sum(const int* x, int* total, long long n) {
    __shared__ int parts[512];
    const int t = threadIdx.x;
    int own = 0;
#if DESIGN == 1
    for (int i = 0; i < 20; i++) {
        const long long at = (blockIdx.x * 20ll + i) * 512 + t;
        if (at < n) own += x[at];
    }
    parts[t] = own;
    for (int half = 256; half; half /= 2) {
        __syncthreads();
        if (t < half) parts[t] += parts[t + half];
    }
    if (!t) atomicAdd(total, parts[0]);
#else
    #pragma unroll
    for (int i = 0; i < 16; i++) {
        const long long at = (blockIdx.x * 16ll + i) * 1024 + t;
        const int4 four = at >= n / 4 ? int4{} : DESIGN == 4 ? __ldcg((const int4*)x + at) : ((const int4*)x)[at];
        own += four.x + four.y + four.z + four.w;
    }
    auto over_warp = [](int value) {
        if (DESIGN == 4) return __reduce_add_sync(~0u, value);
        for (int step = 16; step; step /= 2) value += __shfl_xor_sync(~0u, value, step);
        return value;
    };
    own = over_warp(own);
    if (DESIGN > 2 && !t) parts[0] = 0;
    if (DESIGN > 2) __syncthreads();
    if (t % 32 == 0) DESIGN > 2 ? atomicAdd(parts, own) : parts[t / 32] = own;
    __syncthreads();
    if (t < 32) own = DESIGN > 2 ? parts[0] : over_warp(parts[t]);
    if (!t) atomicAdd(total, own);
#endif
}
"""


def run(x, total, *, design=2):
    threads, each = (512, 20) if design == 1 else (1024, 64)
    CudaKernel(SOURCE, "sum", {"DESIGN": design}).launch(-(-len(x) // (threads * each)), threads, (x, total, len(x)))


def reference(x, total):
    total += x.sum(dtype=torch.int32)


def inputs(n, dtype, device):
    return torch.randint(100, (n,), dtype=torch.int32, device=device), torch.zeros(1, dtype=torch.int32, device=device)


problem = Problem(reference=reference, inputs=inputs, shapes=[{"n": 2**30}], multiple_of={"n": 4}, mutates=["total"])
