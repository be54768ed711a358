"""Kernels and problems that several test files use."""

import json

from support import FAST, IMPORTS, changed, write_problem

from workbench import CudaKernel

STORE = "tl.store(y_ptr + base + at, e / tl.sum(e, 0), mask=at < cols)"
WITH_WARPS = changed(
    FAST,
    "run(x)",
    "run(x, *, warps=4)",
    "(cols))",
    "(cols), W=warps, num_warps=warps)",
    "constexpr",
    "constexpr, W: tl.constexpr",
)

PRODUCT_INPUTS = "lambda n, dtype, device: (torch.randn(n, device=device), torch.randn(n, device=device))"
PRODUCT = f"""{IMPORTS}
@triton.jit
def product(x_ptr, y_ptr, out_ptr, n):
    at = tl.program_id(0) * 256 + tl.arange(0, 256)
    tl.store(out_ptr + at, tl.load(x_ptr + at, at < n, 0.0) * tl.load(y_ptr + at, at < n, 0.0), at < n)

def times(x, y):
    assert x.is_cuda
    out = torch.empty(x.shape, device=x.device)
    product[(triton.cdiv(len(x), 256),)](x, y, out, len(x))
    return out

class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gate):
        ctx.save_for_backward(x, gate)
        return times(x, gate)

    @staticmethod
    def backward(ctx, upstream):
        x, gate = ctx.saved_tensors
        return times(upstream, gate), times(upstream, x)

def run(x, gate):
    return Product.apply(x, gate)
"""


def product_problem(folder, reference="lambda x, gate: x * gate", **fields):
    return write_problem(folder, reference, PRODUCT_INPUTS, shapes='[{"n": 1024}]', backward=True, **fields)


SCALE = r"""
extern "C" __global__ void scale(const float* x, float* y, int count, float factor) {
    extern __shared__ float staged[];
    const int at = blockIdx.x * blockDim.x + threadIdx.x;
    staged[LAST - threadIdx.x] = at < count ? x[at] : 0;
    if (at < count) y[at] = staged[LAST - threadIdx.x] * factor;
}
"""
LARGE_BYTES = 60 * 1024


def scale(x, y, *, blocks=4, shared_bytes=LARGE_BYTES):
    kernel = CudaKernel(SCALE, "scale", defines={"LAST": LARGE_BYTES // 4 - 1})
    kernel.launch(grid=(blocks,), block=(256,), args=(x, y, len(x), 2), shared_bytes=shared_bytes)


TWICE = f"""{IMPORTS}
@triton.jit
def twice_kernel(x_ptr, y_ptr, n):
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(y_ptr + at, 2 * tl.load(x_ptr + at, at < n), at < n)

def twice(x, y=None):
    y = torch.empty_like(x) if y is None else y
    twice_kernel[(triton.cdiv(x.numel(), 1024),)](x, y, x.numel())
    return y
"""
VECTOR = "lambda n, dtype, device: torch.randn(n, dtype=dtype, device=device)"
MATRICES = "lambda m, k, dtype, device: (torch.randn(m, k, device=device), torch.randn(24, k, device=device))"
LINEAR = f"{TWICE}\ndef run(x, w):\n    return twice(torch.nn.functional.linear(x, w))\n"


def linear_problem(folder, **fields):
    return write_problem(folder, "lambda x, w: 2 * (x @ w.T)", MATRICES, shapes='[{"m": 512, "k": 256}]', **fields)


DEFINITION = {
    "name": "double_h64",
    "axes": {
        "rows": {"type": "var"},
        "half": {"type": "const", "value": 32},
        "cols": {"type": "expr", "expression": "2 * half"},
    },
    "inputs": {"x": {"shape": ["rows", "cols"], "dtype": "float16"}, "factor": {"shape": None, "dtype": "float32"}},
    "outputs": {"y": {"shape": ["rows", "cols"], "dtype": "float16"}},
    "reference": "def run(x, factor):\n    return x * factor\n",
}
INPUTS = {"x": {"type": "random"}, "factor": {"type": "scalar", "value": 2.0}}


def write_definition(folder, encoding="utf-8", newline="\n", **changes):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "definition.json").write_text(json.dumps(DEFINITION | changes, indent=1), encoding, newline=newline)
    lines = [json.dumps({"uuid": "u", "axes": {"rows": rows}, "inputs": INPUTS}) for rows in (256, 7, 256)]
    (folder / "workload.jsonl").write_text("\n".join(lines) + "\n\n", encoding, newline=newline)
    return folder
