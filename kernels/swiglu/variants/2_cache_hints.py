"""Tell L2 that the inputs are read only once.

They are evicted first, so L2 keeps the output instead: more of it is still there when the down projection reads it.
The cost model has no cache policies, so only a GPU can tell this from the variant before.
"""

import torch
import triton
import triton.language as tl

ADDRESSES = ["memory_bound"]
BUILDS_ON = "1_flat.py"
SPACE = {"BLOCK": [1024, 2048, 4096]}


@triton.jit
def _swiglu_kernel(gate_ptr, up_ptr, out_ptr, size, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(gate_ptr + at, mask=at < size, other=0.0, eviction_policy="evict_first").to(tl.float32)
    up = tl.load(up_ptr + at, mask=at < size, other=0.0, eviction_policy="evict_first").to(tl.float32)
    tl.store(out_ptr + at, (gate * tl.sigmoid(gate) * up).to(out_ptr.dtype.element_ty), mask=at < size)


def run(gate, up, *, BLOCK=2048):
    out = torch.empty_like(gate)
    _swiglu_kernel[(triton.cdiv(out.numel(), BLOCK),)](gate, up, out, out.numel(), BLOCK)
    return out
