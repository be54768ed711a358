"""The problem file that `workbench new` writes."""

import re
from pathlib import Path

from workbench.errors import UserError

_TEMPLATE = '''"""{name}: a bias and a SiLU, until you put your own operator here."""

import torch

from workbench import Problem


def reference(x, bias):
    """The operator in plain PyTorch. It returns a tensor or a tuple of tensors."""
    return torch.nn.functional.silu(x + bias)


def inputs(rows, cols, dtype, device):
    """The reference's arguments. It takes one keyword for each axis in `shapes`."""
    x = torch.randn(rows, cols, dtype=dtype, device=device)
    bias = torch.randn(cols, dtype=dtype, device=device)
    return x, bias


problem = Problem(
    reference=reference,
    inputs=inputs,
    shapes=[{{"rows": 8192, "cols": 4096}}],  # What is timed. A kernel must be right at every other size too.
    dtype=torch.bfloat16,
    allow=["library"],  # Matrix products, convolutions and attention may stay with cuBLAS and cuDNN.
    # fixed=["cols"],  # Axes that never have another size.
    # keep=["bias"],  # Arguments whose values mean something, such as masks. The judge varies the others.
    # mutates=["x"],  # Arguments that the reference writes in place.
)
'''


def write_new(name: str) -> Path:
    """Writes the template and returns its path. `name` is a folder to make, or a file name that ends in .py."""
    path = Path(name)
    if not re.fullmatch(r"\w[\w .-]*", path.name):
        raise UserError(f"{name!r} cannot name a problem. Use letters, digits, - and _, as in `workbench new my_op`.")
    file = path if path.suffix == ".py" else path / "problem.py"
    if file.exists() or path.is_file():
        raise UserError(f"{file if file.exists() else path} exists, and is left as it is. Choose another name.")
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("x", encoding="utf-8") as new:
        new.write(_TEMPLATE.format(name=path.name.removesuffix(".py")))
    return file
