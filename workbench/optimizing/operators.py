"""Sorts the PyTorch calls that a model makes by whether a kernel can take them in."""

from typing import Any, Literal

from workbench.optimizing.steps import tensors_in

Nature = Literal["nothing", "part", "layout", "fusable", "opaque", "writes"]
"""`part` takes a view without naming a size, and `layout` is any other view."""
ORDER: tuple[Nature, ...] = ("nothing", "part", "layout", "fusable", "opaque", "writes")
_FUSABLE = (
    "add sub mul div truediv radd rsub rmul rdiv rtruediv neg pow rpow square sqrt rsqrt reciprocal abs exp exp2 log "
    "log1p sin cos tanh sigmoid erf silu gelu relu relu6 mish softplus hardswish hardsigmoid hardtanh leaky_relu elu "
    "glu clamp clamp_min clamp_max clip maximum minimum lerp addcmul mean sum var std norm normalize layer_norm "
    "rms_norm softmax log_softmax to float half bfloat16 type type_as cat concat stack repeat_interleave"
)
_NATURES: dict[str, Nature] = {
    **dict.fromkeys(["getitem", "chunk", "split", "unbind", "narrow", "unsqueeze"], "part"),
    **dict.fromkeys(
        ["view", "reshape", "flatten", "unflatten", "transpose", "permute", "contiguous", "expand"], "layout"
    ),
    **dict.fromkeys(_FUSABLE.split(), "fusable"),
}
_READS_VALUES = ("item", "tolist", "bool", "int", "float", "index", "numpy", "equal", "allclose")


def name_of(function: Any) -> str:
    return getattr(function, "__name__", "").strip("_")


def nature(function: Any, args: tuple, kwargs: dict[str, Any], result: Any) -> Nature:
    raw, name, given, made = (
        getattr(function, "__name__", ""),
        name_of(function),
        tensors_in((args, kwargs)),
        tensors_in(result),
    )
    in_place = (raw.endswith("_") and not raw.endswith("__")) or raw in (
        "__setitem__",
        "__iadd__",
        "__isub__",
        "__imul__",
        "__itruediv__",
    )
    if in_place or kwargs.get("inplace") or kwargs.get("out") is not None:
        return "writes"
    if not made:
        return "opaque" if given and name in _READS_VALUES else "nothing"
    if name == "dropout":
        return "opaque" if kwargs.get("p", args[1] if len(args) > 1 else 1) else "nothing"
    if not given or not all(each.is_floating_point() for each in (*given, *made)) or name not in _NATURES:
        return "opaque"
    if _NATURES[name] == "part" and not _keeps_rows(name, args, made[0]):
        return "layout"
    return "nothing" if result is given[0] and _NATURES[name] == "fusable" else _NATURES[name]


def _keeps_rows(name: str, args: tuple, made: Any) -> bool:
    """Whether a view leaves the leading axes whole. One that cuts a table to a length never does."""
    if name != "getitem":
        return made.shape[:-1].numel() == args[0].shape[:-1].numel()
    index = args[1] if isinstance(args[1], tuple) else args[1:]
    reaches_the_last = any(each is ... for each in index) or sum(each is not None for each in index) == args[0].dim()
    return all(each in (None, ..., slice(None)) for each in (index[:-1] if reaches_the_last else index))
