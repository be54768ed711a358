"""Liger's embedding, forward: a gather of rows by random indices, in tiles of 128 by 128."""

import torch
import triton
import triton.language as tl

from workbench import Problem


@triton.jit
def _kernel(table, indices, y, rows, WIDTH: tl.constexpr):
    down, across = tl.program_id(0) * 128 + tl.arange(0, 128), tl.program_id(1) * 128 + tl.arange(0, 128)
    inside = (down < rows)[:, None] & (across < WIDTH)[None, :]
    chosen = tl.load(indices + down, down < rows, 0)
    tile = tl.load(table + chosen[:, None] * WIDTH + across[None, :], inside, 0.0)
    tl.store(y + down[:, None] * WIDTH + across[None, :], tile, inside)


def run(table, indices):
    y = table.new_empty(len(indices), table.shape[1])
    _kernel[triton.cdiv(len(y), 128), triton.cdiv(y.shape[1], 128)](table, indices, y, *y.shape)
    return y


def reference(table, indices):
    return table[indices]


def inputs(rows, width, words, dtype, device):
    return torch.randn(words, width, dtype=dtype, device=device), torch.randint(words, (rows,), device=device)


problem = Problem(
    reference=reference, inputs=inputs, shapes=[{"rows": 16384, "width": 768, "words": 4096}], dtype=torch.float32
)
