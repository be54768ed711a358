"""The IR's number formats, and conversions between them that round as a GPU does."""

import ml_dtypes
import numpy as np

from workbench.languages.faults import Unsupported

FP8_ACCUMULATOR_BITS = 13
FP8_PRODUCTS_AT_ONCE = 32
_DTYPES = {
    "i1": np.bool_,
    "i8": np.int8,
    "i16": np.int16,
    "i32": np.int32,
    "i64": np.int64,
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "f32": np.float32,
    "f64": np.float64,
    "f8E4M3FN": ml_dtypes.float8_e4m3fn,
    "f8E5M2": ml_dtypes.float8_e5m2,
    "f8E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "f8E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
}


def dtype(element: str) -> np.dtype:
    if element not in _DTYPES:
        raise Unsupported(f"the interpreter has no type {element}")
    return np.dtype(_DTYPES[element])


def is_float(element: str) -> bool:
    return not element.startswith("i")


def unsigned(x: np.ndarray) -> np.ndarray:
    """Views the same bits as an unsigned integer. The IR's integer types have no sign; its operations do."""
    return x.view(f"u{x.itemsize}")


def signed(x: np.ndarray) -> np.ndarray:
    return -x.astype(np.int8) if x.dtype == np.bool_ else x


def constant(literal: str, to: np.dtype) -> np.ndarray:
    if literal in ("true", "false"):
        return np.array(literal == "true")
    if literal.startswith("0x"):
        return np.array(int(literal, 16), f"u{to.itemsize}").view(to)
    return np.array(int(literal) if to.kind in "ib" else float(literal)).astype(to)


def to_float(x: np.ndarray, to: np.dtype, *, toward_zero: bool = False) -> np.ndarray:
    if x.dtype == ml_dtypes.bfloat16 and to == np.float32:  # A shift is several times as fast as ml_dtypes' cast.
        return np.left_shift(unsigned(x), 16, dtype=np.uint32).view(to)
    if to.itemsize == 1:  # Conversions to 8 bits saturate.
        largest = np.float32(ml_dtypes.finfo(to).max)
        x = np.clip(x.astype(np.float32), -largest, largest)
    rounded = x.astype(to)
    if not toward_zero:
        return rounded
    overshot = np.abs(rounded.astype(np.float64)) > np.abs(x.astype(np.float64))
    return (unsigned(rounded) - overshot).view(to)


def to_integer(x: np.ndarray, to: np.dtype, *, is_signed: bool) -> np.ndarray:
    """Converts as a GPU does: truncates, saturates at 16 bits or more, and maps NaN to 0. An 8-bit result wraps."""
    wide = np.dtype(f"{'i' if is_signed else 'u'}{max(2, to.itemsize)}")
    limits = np.iinfo(wide)
    value = np.nan_to_num(x.astype(np.float64), nan=0.0)
    return np.where(value >= limits.max, wide.type(limits.max), np.maximum(value, limits.min).astype(wide)).astype(to)


def dot_operand(x: np.ndarray, precision: str | None) -> np.ndarray:
    """Returns an operand at the tensor cores' input precision, in a type that NumPy multiplies quickly and exactly."""
    if x.dtype.kind == "i" or x.dtype == np.float64:
        return x.astype(np.float64)
    dropped_bits = {"tf32": 13, "bf16x3": 7, "tf32x3": 1}.get(precision or "", 0)
    if x.dtype == np.float32 and dropped_bits:
        return (x.view(np.int32) & np.int32(-(1 << dropped_bits))).view(np.float32)
    return x.astype(np.float32, copy=False)


def add_fp8_products(a: np.ndarray, b: np.ndarray, accumulator: np.ndarray) -> np.ndarray:
    """Accumulates FP8 products as Hopper does: each product and the sum are truncated to the accumulator's precision.

    The hardware also truncates relative to the largest product, so its error is at least about this one.
    """
    total = accumulator + np.zeros(np.broadcast_shapes(a[..., :1].shape, b[..., :1, :].shape), np.float32)
    # Padding adds nothing, and is most of a tile when the sum is long enough to matter.
    rows, cols = (1 + int(np.nonzero(x)[axis].max(initial=0)) for x, axis in ((a, -2), (b, -1)))
    live = total[..., :rows, :cols]
    for first in range(0, a.shape[-1], FP8_PRODUCTS_AT_ONCE):
        unit = np.ldexp(np.float32(1), np.where(live == 0, -64, np.frexp(live)[1] - 1 - FP8_ACCUMULATOR_BITS))
        for k in range(first, min(first + FP8_PRODUCTS_AT_ONCE, a.shape[-1])):
            live += np.trunc(a[..., :rows, k, None] * b[..., k, None, :cols] / unit) * unit
        live.view(np.int32)[...] &= np.int32(-1 << 23 - FP8_ACCUMULATOR_BITS)
    return total
