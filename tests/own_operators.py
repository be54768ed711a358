"""Operators as a user would bring them: each is a problem file's source, with no kernel."""

HEAD = "import math\n\nimport torch\nimport torch.nn.functional as F\n\nfrom workbench import Problem\n"

BIAS_GELU = """
def reference(x, bias):
    return F.gelu(x + bias)

def inputs(rows, cols, dtype, device):
    return torch.randn(rows, cols, dtype=dtype, device=device), torch.randn(cols, dtype=dtype, device=device)

problem = Problem(reference=reference, inputs=inputs, shapes=[{"rows": 8192, "cols": 4096}], dtype=torch.bfloat16)
"""

RESIDUAL_LAYER_NORM = """
def reference(x, residual, weight, bias, eps):
    total = x + residual
    return F.layer_norm(total, total.shape[-1:], weight, bias, eps), total

def inputs(rows, cols, dtype, device):
    x, residual = (torch.randn(rows, cols, dtype=dtype, device=device) for _ in range(2))
    weight = torch.ones(cols, dtype=dtype, device=device)
    return x, residual, weight, torch.zeros(cols, dtype=dtype, device=device), 1e-5

problem = Problem(reference=reference, inputs=inputs, shapes=[{"rows": 8192, "cols": 4096}], dtype=torch.bfloat16)
"""

LOG_SUM_EXP = """
def reference(x):
    return torch.logsumexp(x, dim=-1)

def inputs(rows, cols, dtype, device):
    return torch.randn(rows, cols, dtype=dtype, device=device)

problem = Problem(reference=reference, inputs=inputs, shapes=[{"rows": 4096, "cols": 32000}])
"""

INT8_ROWS = """
def reference(x):
    scale = x.float().abs().amax(-1, keepdim=True).clamp(min=1e-8) / 127
    return (x.float() / scale).round().clamp(-127, 127).to(torch.int8), scale

def inputs(rows, cols, dtype, device):
    return torch.randn(rows, cols, dtype=dtype, device=device)

problem = Problem(reference=reference, inputs=inputs, shapes=[{"rows": 8192, "cols": 4096}], dtype=torch.float16)
"""

ADAM_STEP = """
def reference(param, grad, m, v, lr, beta1, beta2, eps, step):
    m.mul_(beta1).add_(grad, alpha=1 - beta1)
    v.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
    denominator = (v.sqrt() / math.sqrt(1 - beta2**step)).add_(eps)
    param.addcdiv_(m, denominator, value=-lr / (1 - beta1**step))

def inputs(n, dtype, device):
    param, grad, m = (torch.randn(n, dtype=dtype, device=device) for _ in range(3))
    return param, grad, m, torch.rand(n, dtype=dtype, device=device), 1e-3, 0.9, 0.999, 1e-8, 1 + n % 7

problem = Problem(reference=reference, inputs=inputs, shapes=[{"n": 2**24}], mutates=["param", "m", "v"])
"""

FIVE = {
    "bias_gelu": HEAD + BIAS_GELU,
    "residual_layer_norm": HEAD + RESIDUAL_LAYER_NORM,
    "log_sum_exp": HEAD + LOG_SUM_EXP,
    "int8_rows": HEAD + INT8_ROWS,
    "adam_step": HEAD + ADAM_STEP,
}
