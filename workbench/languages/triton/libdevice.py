"""Implements NVIDIA's libdevice functions in NumPy."""

from collections.abc import Callable
from typing import Any

import numpy as np

from workbench.languages.faults import Unsupported
from workbench.languages.triton import formats


def _special(name: str) -> Callable[..., np.ndarray]:
    def function(x: np.ndarray) -> np.ndarray:
        from scipy import special  # The import takes a quarter of a second, and most kernels do not need it.

        return getattr(special, name)(x)

    return function


def _round(x: np.ndarray) -> np.ndarray:
    return np.trunc(x + np.copysign(0.5, x))


_NUMPY = (
    "sin cos tan sinh cosh tanh exp exp2 expm1 log log2 log10 log1p sqrt cbrt ceil floor trunc rint fabs abs hypot "
    "copysign fmod fmax fmin ldexp isnan isinf isfinite signbit pow asin acos atan atan2 asinh acosh atanh"
)
_SCIPY = "erf erfc erfcx erfinv erfcinv j0 j1 y0 y1"
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _NUMPY.split()},
    **{name: _special(name) for name in _SCIPY.split()},
    **dict.fromkeys(["round", "llround"], _round),
    **dict.fromkeys(["nearbyint", "llrint", "float2int", "float2ll", "double2int", "double2ll"], np.rint),
    **dict.fromkeys(["int2float", "ll2float", "int2double", "ll2double", "double2float"], lambda x: x),
    **dict.fromkeys(["div", "fdivide"], np.divide),
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "rcp": np.reciprocal,
    "ex2": np.exp2,
    "lg2": np.log2,
    "powi": np.power,
    "scalbn": np.ldexp,
    "finite": np.isfinite,
    "llabs": np.abs,
    "lgamma": _special("gammaln"),
    "tgamma": _special("gamma"),
    "normcdf": _special("ndtr"),
    "normcdfinv": _special("ndtri"),
    "cyl_bessel_i0": _special("i0"),
    "cyl_bessel_i1": _special("i1"),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "rcbrt": lambda x: 1 / np.cbrt(x),
    "rhypot": lambda x, y: 1 / np.hypot(x, y),
    "exp10": lambda x: 10.0**x,
    "sinpi": lambda x: np.sin(np.pi * np.fmod(x, 2)),
    "cospi": lambda x: np.cos(np.pi * np.fmod(x, 2)),
    "fma": lambda x, y, z: x * y + z,
    "fdim": lambda x, y: np.maximum(x - y, 0),
    "saturate": lambda x: np.fmin(np.fmax(x, 0), 1),
    "remainder": lambda x, y: x - y * np.rint(x / y),
    **dict.fromkeys(["popc", "popcll"], lambda x: np.bitwise_count(formats.unsigned(x))),
}


def function(name: str, result: np.dtype) -> Callable[..., np.ndarray]:
    """Returns a NumPy version of a symbol such as `__nv_fast_expf`, which computes in float64 and rounds once."""
    stem = name.removeprefix("__nv_").removeprefix("fast_").removesuffix("_rn")
    if "_as_" in stem:
        return lambda x: x.view(result)
    spellings = [stem, stem.removesuffix("f"), stem.removesuffix("d"), stem[1:] if name.endswith("_rn") else ""]
    exact = next((FUNCTIONS[spelling] for spelling in spellings if spelling in FUNCTIONS), None)
    if exact is None:
        raise Unsupported(f"the interpreter has no function {name}")
    return lambda *args: exact(*(x if x.dtype.kind == "i" else x.astype(np.float64) for x in args)).astype(result)
