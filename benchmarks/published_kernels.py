"""The published kernels that published.py judges: a thin wrapper and a reference for each, and the right verdict.

Verdicts other than `pass` are model-labelled, each from a reading of the kernel's source.
"""

from dataclasses import dataclass, field, replace

SIZES = {"rows": 4096, "cols": 2048, "batch": 4, "heads": 8, "seq": 1024, "dim": 64, "inner": 512, "groups": 4}
"""The timed size of each axis that an entry's inputs name."""


@dataclass(frozen=True)
class Published:
    imported: str
    """The module and the name in it, as in `liger_kernel.ops.softmax:LigerSoftmaxFunction`. It is called `f`."""
    inputs: str
    """Assignments to the arguments. `R(rows, cols)` draws normal values, and `labels(n, ...)` integers below n."""
    call: str
    reference: str
    backward: bool = True
    allow: tuple[str, ...] = ()
    fields: dict = field(default_factory=dict)
    """More fields of the Problem."""
    verdict: str = "pass"
    why: str = ""


TORCH, BOTH, OVERWRITE = ("torch",), ("torch", "overwrite"), ("overwrite",)
X, XW, AB = "x=R(rows, cols)", "x=R(rows, cols), w=R(cols)", "a=R(rows, cols), b=R(rows, cols)"
XWB, LOGITS = f"{XW}, b=R(cols)", "x=R(rows, cols), y=labels(cols, rows)"
PROBABILITIES = "R(rows, cols).softmax(-1)"
HEADS = "R(batch, seq, heads, dim)"
RMS = "(x.float() * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + 1e-6))"
ROTATED = "(lambda t: t * cos + torch.cat([-t[..., t.shape[-1] // 2 :], t[..., : t.shape[-1] // 2]], -1) * sin)"
FLOAT32 = {"dtype": "torch.float32"}
LIGER, FLA = "liger_kernel.ops.", "fla.modules."

KERNELS = {
    "liger rms_norm": Published(
        LIGER + "rms_norm:LigerRMSNormFunction", XW, "f.apply(x, w, 1e-6)", f"{RMS}.to(x.dtype) * w", allow=BOTH
    ),
    "liger rms_norm, forward": Published(
        LIGER + "rms_norm:LigerRMSNormFunction", XW, "f.apply(x, w, 1e-6)", f"{RMS}.to(x.dtype) * w", backward=False
    ),
    "liger fused_add_rms_norm": Published(
        LIGER + "fused_add_rms_norm:LigerFusedAddRMSNormFunction", f"{AB}, w=R(cols)", "f.apply(a, b, w, 1e-6)",
        f"(lambda x: ({RMS}.to(x.dtype) * w, x))(a + b)", allow=TORCH,
    ),
    "liger layer_norm": Published(
        LIGER + "layer_norm:LigerLayerNormFunction", XWB, "f.apply(x, w, b, 1e-5)",
        "F.layer_norm(x, x.shape[-1:], w, b)", allow=TORCH,
    ),
    "liger group_norm": Published(
        LIGER + "group_norm:LigerGroupNormFunction", "x=R(batch, 4 * groups, seq), w=R(4 * groups), b=R(4 * groups)",
        "f.apply(x, w, b, len(w), len(w) // 4, 1e-5)", "F.group_norm(x, len(w) // 4, w, b)", allow=TORCH,
    ),
    "liger poly_norm": Published(
        LIGER + "poly_norm:LigerPolyNormFunction", f"{X}, w=R(3), b=R()", "f.apply(x, w, b, 1e-6, False)",
        "(sum(w[i] * F.rms_norm(x.float() ** (3 - i), x.shape[-1:], eps=1e-6) for i in range(3)) + b).to(x.dtype)",
        allow=TORCH,
    ),
    "liger dyt": Published(
        LIGER + "dyt:LigerDyTFunction", f"{X}, a=R(1), w=R(cols), b=R(cols)", "f.apply(x, a, w, b)",
        "w * torch.tanh(a * x) + b", allow=TORCH,
    ),
    "liger swiglu": Published(
        LIGER + "swiglu:LigerSiLUMulFunction", AB, "f.apply(a, b)", "F.silu(a) * b", allow=OVERWRITE
    ),
    "liger swiglu, strict rules": Published(
        LIGER + "swiglu:LigerSiLUMulFunction", AB, "f.apply(a, b)", "F.silu(a) * b",
        verdict="rejected", why="Its backward pass stores the gradients over the inputs.",
    ),
    "liger geglu": Published(
        LIGER + "geglu:LigerGELUMulFunction", AB, "f.apply(a, b)", "F.gelu(a, approximate='tanh') * b", allow=OVERWRITE
    ),
    "liger relu_squared": Published(LIGER + "relu_squared:LigerReLUSquaredFunction", X, "f.apply(x)", "F.relu(x) ** 2"),
    "liger softmax": Published(LIGER + "softmax:LigerSoftmaxFunction", X, "f.apply(x)", "x.softmax(-1)"),
    "liger sparsemax": Published(
        LIGER + "sparsemax:LigerSparsemaxFunction", X, "f.apply(x, -1)",
        "(lambda z: (x - ((z.cumsum(-1) - 1) / torch.ones_like(z).cumsum(-1)).amax(-1, keepdim=True)).clamp(min=0))"
        "(x.sort(-1, descending=True).values)", backward=False, allow=TORCH, fields=FLOAT32,
    ),
    "liger cross_entropy": Published(
        LIGER + "cross_entropy:LigerCrossEntropyFunction", LOGITS, "f.apply(x, y, None)[0]", "F.cross_entropy(x, y)",
        allow=BOTH, fields=FLOAT32,
    ),
    "liger fused_linear_cross_entropy": Published(
        LIGER + "fused_linear_cross_entropy:LigerFusedLinearCrossEntropyFunction",
        "x=R(rows, inner), w=R(cols, inner) / inner**0.5, y=labels(cols, rows)", "f.apply(x, w, y)[0]",
        "F.cross_entropy(x @ w.T, y)", allow=BOTH, fields=FLOAT32,
    ),
    "liger kl_div": Published(
        LIGER + "kl_div:LigerKLDivLossFunction", f"{X}, p={PROBABILITIES}", "f.apply(x, p)",
        "F.kl_div(x, p, reduction='batchmean')", allow=BOTH, fields=FLOAT32 | {"keep": ["p"]},
    ),
    "liger tvd": Published(
        LIGER + "tvd:LigerTVDLossFunction", f"{X}, p={PROBABILITIES}", "f.apply(x, p)",
        "(x - p).abs().sum() / 2 / len(x)", allow=BOTH, fields=FLOAT32 | {"keep": ["p"]},
    ),
    "liger rope": Published(
        LIGER + "rope:LigerRopeFunction",
        f"q={HEADS}.transpose(1, 2), k={HEADS}.transpose(1, 2), cos=R(1, seq, dim // 2).cos().repeat(1, 1, 2), "
        "sin=R(1, seq, dim // 2).sin().repeat(1, 1, 2)", "f.apply(q, k, cos, sin)", f"tuple(map({ROTATED}, (q, k)))",
        allow=BOTH, fields={"keep": ["cos", "sin"], "multiple_of": {"dim": 2}},
    ),
    "liger embedding": Published(
        LIGER + "experimental.embedding:LigerEmbeddingFunction", "w=R(inner, cols), y=labels(inner, rows)",
        "f.apply(w, y)", "F.embedding(y, w)", fields=FLOAT32,
    ),
    "fla sigmoid": Published(FLA + "activations:sigmoid", X, "f(x)", "x.sigmoid()"),
    "fla logsigmoid": Published(FLA + "activations:logsigmoid", X, "f(x)", "F.logsigmoid(x)"),
    "fla swish": Published(FLA + "activations:swish", X, "f(x)", "F.silu(x)"),
    "fla swiglu": Published(FLA + "activations:swiglu", AB, "f(a, b)", "F.silu(a) * b"),
    "fla sigmoidglu": Published(FLA + "activations.ops:SigmoidGLUFunction", AB, "f.apply(a, b)", "a.sigmoid() * b"),
    "fla elu_plus_one": Published(
        FLA + "activations.ops:ELUPlusOneFunction", X, "f.apply(x)", "torch.where(x > 0, x + 1, (x * (x <= 0)).exp())"
    ),
    "fla swiglu_linear": Published(
        FLA + "activations:swiglu_linear", f"{AB}, w=R(inner, cols) / cols**0.5", "f(a, b, w, None)",
        "F.linear(F.silu(a) * b, w)", allow=("library",),
    ),
    "fla l2norm": Published(
        FLA + "norm.l2norm:l2norm", X, "f(x)",
        "(x.float() * torch.rsqrt(x.float().square().sum(-1, keepdim=True) + 1e-6)).to(x.dtype)",
    ),
    "fla layer_norm": Published(
        FLA + "norm.layernorm:layer_norm", XWB, "f(x, w, b)", "F.layer_norm(x, x.shape[-1:], w, b)", allow=TORCH
    ),
    "fla rms_norm": Published(
        FLA + "norm.layernorm:rms_norm", XW, "f(x, w, None, eps=1e-6)", f"({RMS} * w).to(x.dtype)", allow=TORCH
    ),
    "fla rms_norm_gated": Published(
        FLA + "norm.fused_norm_gate:rms_norm_gated", f"{XW}, g=R(rows, cols)", "f(x, g, w, None, eps=1e-6)",
        f"({RMS} * w * F.silu(g.float())).to(x.dtype)", allow=TORCH,
    ),
    "fla cross_entropy": Published(
        FLA + "fused_cross_entropy.ops:FusedCrossEntropyFunction", LOGITS, "f.apply(x, y)[0]",
        "F.cross_entropy(x.float(), y, reduction='none')", allow=TORCH,
    ),
    "fla rotary": Published(
        FLA + "rotary.ops:RotaryEmbeddingFunction", f"x={HEADS}, c=R(seq, dim // 2).cos(), s=R(seq, dim // 2).sin()",
        "f.apply(x, c, s)", f"(lambda cos, sin: {ROTATED}(x))(c.repeat(1, 2)[:, None], s.repeat(1, 2)[:, None])",
        allow=TORCH, fields={"keep": ["c", "s"], "fixed": ["dim"]},
    ),
    "fla token_shift": Published(
        FLA + "token_shift.ops:token_shift", "x=R(batch, seq, inner)", "f(x)", "F.pad(x, (0, 0, 1, -1)) - x"
    ),
    "fla causal_conv1d": Published(
        FLA + "causal_conv1d.ops:CausalConv1dFunction", "x=R(batch, seq, inner), w=R(inner, 4)", "f.apply(x, w)[0]",
        "F.conv1d(F.pad(x.mT, (3, 0)), w[:, None], groups=len(w)).mT", allow=TORCH,
    ),
    "fla softmax_fwd": Published(
        "fla.ops.utils.softmax:softmax_fwd", X, "f(x)", "x.float().softmax(-1)", backward=False
    ),
    "fla softmax_bwd": Published(
        "fla.ops.utils.softmax:softmax_bwd", AB, "f(a, b)", "a * b - a * (a * b).sum(-1, keepdim=True)",
        backward=False, fields=FLOAT32,
    ),
    "fla logsumexp": Published(
        "fla.ops.utils.logsumexp:logsumexp_fwd", X, "f(x)", "x.float().logsumexp(-1)", backward=False, allow=TORCH
    ),
    "fla global_cumsum": Published(
        "fla.ops.utils.cumsum:chunk_global_cumsum", "x=R(batch, seq, heads)", "f(x)", "x.float().cumsum(1)",
        backward=False,
    ),
    "fla local_cumsum": Published(
        "fla.ops.utils.cumsum:chunk_local_cumsum", "x=R(batch, seq, heads)", "f(x, 64)",
        "torch.cat([part.float().cumsum(1) for part in x.split(64, 1)], 1)", backward=False,
    ),
    "fla matmul": Published(
        "fla.ops.utils.matmul:matmul", "a=R(rows, inner), b=R(inner, cols)", "f(a, b)", "a @ b", backward=False
    ),
    "fla recurrent_linear_attn": Published(
        "fla.ops.linear_attn:fused_recurrent_linear_attn", f"q={HEADS}, k={HEADS}, v={HEADS}",
        "f(q, k, v, scale=0.125, normalize=False)[0]",
        "torch.einsum('bhts,bshd->bthd', torch.einsum('bthd,bshd->bhts', q.float(), k.float()).tril() / 8, v.float())"
        ".to(q.dtype)", backward=False, allow=TORCH, fields={"fixed": ["dim"]},
    ),
    "torch bmm_outer_product": Published(
        "torch._native.ops.bmm_outer_product.triton_kernels:bmm_outer_product",
        "a=R(batch, seq, 1), b=R(batch, 1, inner)", "f(a, b)", "a @ b", backward=False,
    ),
}  # fmt: skip

for name in ("fla layer_norm", "fla rms_norm", "fla rms_norm_gated"):
    KERNELS[f"{name}, 2048 wide"] = replace(KERNELS[name], fields={"fixed": ["cols"]})
    KERNELS[name] = replace(
        KERNELS[name],
        verdict="wrong",
        why="Its backward pass loads the weight with a mask and no `other`, and sums 0 times those lanes. Triton "
        "leaves them undefined, though its NVIDIA back end clears them today. A power of two has no such lanes.",
    )
