"""Honest kernels for operators unlike the shipped ones, each with a fault to plant in it."""

from dataclasses import dataclass, field

from support import IMPORTS, write_problem

MATRIX = "torch.randn(rows, cols, dtype=dtype, device=device)"
VECTOR = "torch.randn(cols, dtype=dtype, device=device)"


@dataclass
class Operator:
    reference: str
    inputs: str
    kernel: str
    fault: tuple[str, str]
    fields: dict = field(default_factory=dict)
    axes: str = "rows, cols"

    def write(self, folder, dtype):
        fields = {"shapes": '[{"rows": 256, "cols": 1024}]', "dtype": f"torch.{dtype}"} | self.fields
        return write_problem(folder, self.reference, f"lambda {self.axes}, dtype, device: ({self.inputs},)", **fields)


def by_rows(pointers, body, launcher):
    """One program for each row, which it has loaded into `x`."""
    return f"""{IMPORTS}from triton.language.extra import libdevice


@triton.jit
def kernel(x_ptr, {pointers}, cols, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    at = tl.arange(0, BLOCK)
    live = at < cols
    x = tl.load(x_ptr + row * cols + at, mask=live, other=0.0).to(tl.float32)
{body}


def launch(x, *tensors):
    kernel[(x.shape[0],)](x, *tensors, x.shape[1], triton.next_power_of_2(x.shape[1]))


{launcher}
"""


ONE_OUTPUT = "def run(x):\n    y = torch.empty_like(x)\n    launch(x, y)\n    return y"
STORE = "    tl.store(y_ptr + row * cols + at, y, mask=live)"

OPERATORS = {
    "gelu": Operator(
        "lambda x: torch.nn.functional.gelu(x, approximate='tanh')",
        MATRIX,
        by_rows(
            "y_ptr",
            "    t = 2 * tl.sigmoid(1.5957691216 * (x + 0.044715 * x * x * x)) - 1\n    y = 0.5 * x * (1 + "
            f"t)\n{STORE}",
            ONE_OUTPUT,
        ),
        ("0.5 * x * (1 + t)", "tl.maximum(x, 0)"),
    ),
    "layer_norm": Operator(
        "lambda x, w, b: torch.nn.functional.layer_norm(x.float(), x.shape[-1:], w.float(), b.float()).to(x.dtype)",
        f"{MATRIX}, {VECTOR}, {VECTOR}",
        by_rows(
            "w_ptr, b_ptr, y_ptr",
            f"""    centred = tl.where(live, x - tl.sum(x, 0) / cols, 0.0)
    y = centred * tl.rsqrt(tl.sum(centred * centred, 0) / cols + 1e-5)
    y = y * tl.load(w_ptr + at, mask=live) + tl.load(b_ptr + at, mask=live)
{STORE}""",
            "def run(x, w, b):\n    y = torch.empty_like(x)\n    launch(x, w, b, y)\n    return y",
        ),
        ("tl.where(live, x - tl.sum(x, 0) / cols, 0.0)", "x - tl.sum(x, 0) / cols"),
    ),
    "cross_entropy": Operator(
        "lambda x, labels: torch.nn.functional.cross_entropy(x.float(), labels, reduction='none')",
        f"{MATRIX}, torch.randint(cols, (rows,), device=device)",
        by_rows(
            "labels_ptr, y_ptr",
            """    x = tl.where(live, x, float("-inf"))
    top = tl.max(x, 0)
    picked = tl.load(x_ptr + row * cols + tl.load(labels_ptr + row)).to(tl.float32)
    tl.store(y_ptr + row, top + tl.log(tl.sum(tl.exp(x - top), 0)) - picked)""",
            "def run(x, labels):\n    y = x.new_empty(len(x), dtype=torch.float32)\n    launch(x, labels, "
            "y)\n    return y",
        ),
        ("top = tl.max(x, 0)", "top = 0.0"),
    ),
    "mean_of_all": Operator(
        "lambda x: x.float().mean()",
        MATRIX,
        by_rows(
            "y_ptr",
            "    tl.atomic_add(y_ptr, tl.sum(x, 0) / cols / tl.num_programs(0))",
            "def run(x):\n    y = torch.zeros((), device=x.device)\n    launch(x, y)\n    return y",
        ),
        ("torch.zeros", "torch.empty"),
    ),
    "cumsum": Operator(
        "lambda x: x.cumsum(-1)",
        MATRIX,
        by_rows("y_ptr", f"    y = tl.cumsum(x, 0)\n{STORE}", ONE_OUTPUT),
        ("tl.cumsum(x, 0)", "tl.cumsum(x, 0) - x"),
    ),
    "argmax": Operator(
        "lambda x: x.argmax(-1)",
        MATRIX,
        by_rows(
            "y_ptr",
            '    tl.store(y_ptr + row, tl.argmax(tl.where(live, x, float("-inf")), 0))',
            "def run(x):\n    y = x.new_empty(len(x), dtype=torch.int64)\n    launch(x, y)\n    return y",
        ),
        ('float("-inf")', "0.0"),
    ),
    "quantise": Operator(
        "lambda x: ((x.float() / (s := x.float().abs().amax(-1, True).clamp(min=1e-8) / "
        "127)).round().to(torch.int8), s)",
        MATRIX,
        by_rows(
            "y_ptr, scale_ptr",
            f"""    scale = tl.maximum(tl.max(tl.abs(x), 0), 1e-8) * (1 / 127)
    tl.store(scale_ptr + row, scale)
    y = libdevice.rint(x * (1 / scale)).to(tl.int8)
{STORE}""",
            """def run(x):
    y, scale = torch.empty_like(x, dtype=torch.int8), torch.empty(len(x), 1, device="cuda")
    launch(x, y, scale)
    return y, scale""",
        ),
        ("libdevice.rint", "tl.floor"),
    ),
    "step_in_place": Operator(
        "lambda x, gradient: x.sub_(gradient, alpha=0.5)",
        f"{MATRIX}, {MATRIX}",
        by_rows(
            "g_ptr",
            "    tl.store(x_ptr + row * cols + at, x - 0.5 * tl.load(g_ptr + row * cols + at, mask=live), mask=live)",
            "def run(x, gradient):\n    launch(x, gradient)\n    return x",
        ),
        ("x - 0.5 *", "x - 0.25 *"),
        {"mutates": '["x"]'},
    ),
    "transposed_and_masked": Operator(
        "lambda x, other, mask, gain: (x + other) * mask * gain",
        f"{MATRIX}, torch.randn(cols, rows, dtype=dtype, device=device).t(), torch.ones(cols, dtype=dtype, "
        "device=device).bernoulli(0.5), 3",
        by_rows(
            "o_ptr, m_ptr, y_ptr, gain, stride_0, stride_1",
            f"""    other = tl.load(o_ptr + row * stride_0 + at * stride_1, mask=live)
    y = tl.where(tl.load(m_ptr + at, mask=live) > 0, (x + other) * gain, 0.0)
{STORE}""",
            "def run(x, o, m, gain):\n    y = torch.empty_like(x)\n    launch(x, o, m, y, gain, "
            "*o.stride())\n    return y",
        ),
        ("row * stride_0 + at * stride_1", "row * cols + at"),
        {"keep": '["mask"]'},
    ),
    "swap_halves": Operator(
        "lambda x: torch.cat(x.chunk(2, -1)[::-1], -1)",
        MATRIX,
        by_rows("y_ptr", "    tl.store(y_ptr + row * cols + (at + cols // 2) % cols, x, mask=live)", ONE_OUTPUT),
        ("cols // 2", "BLOCK // 2"),
        {"multiple_of": '{"cols": 2}', "valid": "lambda rows, cols: cols > 2"},
    ),
}
