"""Kernel Tuner's dedispersion: for each trial dispersion, a sum of bytes over 1,536 shifted channels."""

import torch

from workbench import CudaKernel, Problem

SOURCE = r"""
extern "C" __global__ void dedisperse(const unsigned char* x, const int* delays, float* out, int dms, int samples) {
    for (int down = 0; down < tile_size_y; down++)
        for (int across = 0; across < tile_size_x; across++) {
            const int row = tile_stride_y ? down * block_size_y + threadIdx.y : threadIdx.y * tile_size_y + down;
            const int column = tile_stride_x ? across * block_size_x + threadIdx.x : threadIdx.x * tile_size_x + across;
            const int dm = blockIdx.y * block_size_y * tile_size_y + row;
            const int sample = blockIdx.x * block_size_x * tile_size_x + column;
            if (dm >= dms || sample >= samples) continue;
            float sum = 0;
            for (int channel = 0; channel < 1536; channel++) {
                const unsigned shift = 0.02f * dm * __int_as_float(delays[channel]);
                sum += x[channel * (samples + 650) + sample + shift];
            }
            out[dm * samples + sample] = sum;
        }
}
"""
DMS = 2048


def run(x, delays, **sizes):
    out = torch.empty(DMS, x.shape[1] - 650, device=x.device)
    grid = [-(-n // (sizes[f"block_size_{a}"] * sizes[f"tile_size_{a}"])) for a, n in zip("yx", out.shape, strict=True)]
    block = sizes["block_size_x"], sizes["block_size_y"]
    CudaKernel(SOURCE, "dedisperse", sizes).launch(grid[::-1], block, (x, delays, out, *out.shape))
    return out


def reference(x, delays):
    shifts = (0.02 * torch.arange(DMS, device=x.device)[:, None] * delays.view(torch.float32)).long()
    return x.unfold(1, x.shape[1] - 650, 1)[torch.arange(1536, device=x.device), shifts].sum(1, dtype=torch.float32)


def inputs(samples, dtype, device):
    """The delays are floats, held as integers so that the estimate has their values."""
    x = torch.randint(256, (1536, samples + 650), dtype=torch.uint8, device=device)
    return x, torch.linspace(15.8, 0, 1536, device=device).view(torch.int32)


problem = Problem(reference=reference, inputs=inputs, shapes=[{"samples": 25000}])
