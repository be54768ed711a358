"""Implements the Triton IR operations that neither touch memory nor branch as NumPy functions.

Every value has one more axis than in the IR, in front, for the programs that run side by side. Any axis may have
length 1, which stands for "the same all along".
"""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from workbench.languages.faults import Unsupported
from workbench.languages.triton import formats, libdevice
from workbench.languages.triton.formats import signed, unsigned
from workbench.languages.triton.ir import DOTS, WGMMA, Op, Type

Function = Callable[..., Any]


def spread(x: np.ndarray, of: Type) -> np.ndarray:
    """Broadcasts `x` to the full shape of its IR type, and leaves the leading axis of programs as it is."""
    return x if x.shape[1:] == of.shape else np.broadcast_to(x, x.shape[:1] + of.shape)


def _as_unsigned(function: Function) -> Function:
    return lambda x, y: function(unsigned(x), unsigned(y)).view(x.dtype)


def _high_product(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    wide = object if x.itemsize == 8 else np.uint64
    return ((x.astype(wide) * y.astype(wide)) >> 8 * x.itemsize).astype(x.dtype)


def _histogram(op: Op) -> Function:
    def count(x: np.ndarray, mask: np.ndarray | bool = True) -> np.ndarray:
        hits = (spread(x, op.types[0])[..., None] == np.arange(op.types[-1].size)) & np.asarray(mask)[..., None]
        return hits.sum(1, dtype=np.int32)

    return count


ELEMENTWISE: dict[str, Function] = {
    "arith.addf": np.add,
    "arith.subf": np.subtract,
    "arith.mulf": np.multiply,
    "arith.divf": np.divide,
    "arith.remf": np.fmod,
    "arith.negf": np.negative,
    "arith.maxnumf": np.fmax,
    "arith.minnumf": np.fmin,
    "arith.maximumf": np.maximum,
    "arith.minimumf": np.minimum,
    "arith.addi": lambda x, y: x ^ y if x.dtype == np.bool_ else x + y,
    "arith.subi": lambda x, y: x ^ y if x.dtype == np.bool_ else x - y,
    "arith.muli": np.multiply,
    "arith.divsi": lambda x, y: (x - np.fmod(x, y)) // y,
    "arith.ceildivsi": lambda x, y: -(-x // y),
    "arith.remsi": np.fmod,
    "arith.divui": _as_unsigned(np.floor_divide),
    "arith.remui": _as_unsigned(np.remainder),
    "arith.maxsi": np.maximum,
    "arith.minsi": np.minimum,
    "arith.maxui": _as_unsigned(np.maximum),
    "arith.minui": _as_unsigned(np.minimum),
    "arith.andi": np.bitwise_and,
    "arith.ori": np.bitwise_or,
    "arith.xori": np.bitwise_xor,
    "arith.shli": np.left_shift,
    "arith.shrsi": np.right_shift,
    "arith.shrui": _as_unsigned(np.right_shift),
    "math.absf": np.abs,
    "math.absi": np.abs,
    "math.exp": np.exp,
    "math.exp2": np.exp2,
    "math.log": np.log,
    "math.log2": np.log2,
    "math.sqrt": np.sqrt,
    "math.rsqrt": lambda x: np.reciprocal(np.sqrt(x)),
    "tt.precise_sqrt": np.sqrt,
    "tt.precise_divf": np.divide,
    "tt.mulhiui": _as_unsigned(_high_product),
    **dict.fromkeys(["tt.broadcast", "ttg.convert_layout"], lambda x: x),
}
_ORDER: dict[str, Function] = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}


def choose(condition: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.where(condition.reshape(condition.shape + (1,) * (x.ndim - condition.ndim)), x, y)


def _compare_floats(predicate: str) -> Function:
    if predicate in ("ord", "uno"):
        return lambda x, y: (np.isnan(x) | np.isnan(y)) == (predicate == "uno")
    compare = _ORDER[predicate[1:]]
    if predicate == "one":
        return lambda x, y: (x < y) | (x > y)
    if predicate[0] == "u" and predicate != "une":
        return lambda x, y: compare(x, y) | np.isnan(x) | np.isnan(y)
    return compare


def keeps_fp8_accumulator(op: Op) -> bool:
    """Returns whether a dot's result stays in Hopper's narrow FP8 accumulator. Tiles under 64 rows do not use it."""
    if op.name not in DOTS or not op.types[0].element.startswith("f8"):
        return False
    rows, depth = op.types[0].shape[-2:]
    return rows >= 64 and int(op.attribute("maxNumImpreciseAcc") or 0) > depth


def input_precision(op: Op) -> str | None:
    """Returns how a dot rounds float32 operands. A wgmma has no choice."""
    return "tf32" if op.name == WGMMA else op.attribute("inputPrecision")


def _dot(op: Op) -> Function:
    precision, narrow = input_precision(op), keeps_fp8_accumulator(op)

    def dot(a: np.ndarray, b: np.ndarray, accumulator: np.ndarray) -> np.ndarray:
        a, b = (spread(formats.dot_operand(x, precision), of) for x, of in zip((a, b), op.types, strict=False))
        if narrow and accumulator.dtype == np.float32 and accumulator.any():
            return formats.add_fp8_products(a, b, accumulator)
        return accumulator + np.matmul(a, b).astype(accumulator.dtype, copy=False)

    return dot


def _inline_assembly(op: Op) -> Function:
    from workbench.languages.cuda import elementwise  # Few kernels need the CUDA emulator.

    text, constraints = re.findall(r'"([^"]*)"', op.text)[:2]
    text = re.sub(r"\\([0-9A-F]{2})", lambda code: chr(int(code[1], 16)), text)
    results = op.types[-len(op.results) :]
    if any(each.pointer for each in op.types):
        raise Unsupported("only a GPU can run inline PTX that is given pointers")
    dtypes = [formats.dtype(each.element) for each in results]
    on_arrays = elementwise.function(text, constraints, int(op.attribute("packed_element") or 1), dtypes)

    def run(*operands: np.ndarray) -> Any:
        arrays = np.broadcast_arrays(*(spread(x, results[0]) for x in operands))
        answers = [x if arrays else x.reshape(1, *[1] * len(results[0].shape)) for x in on_arrays(*arrays)]
        return answers if len(answers) > 1 else answers[0]

    return run


def _conversion(op: Op, to: np.dtype) -> Function | None:
    match op.name:
        case "arith.extsi" | "arith.sitofp":
            return lambda x: signed(x).astype(to)
        case "arith.extui" | "arith.uitofp":
            return lambda x: unsigned(x).astype(to)
        case "arith.trunci":
            return lambda x: (x & 1 if to == np.bool_ else x).astype(to)
        case "arith.extf" | "arith.truncf" | "tt.fp_to_fp":
            toward_zero = op.attribute("rounding") == "rtz"
            return lambda x: formats.to_float(x, to, toward_zero=toward_zero)
        case "arith.fptosi" | "arith.fptoui":
            return lambda x: formats.to_integer(x, to, is_signed=op.name == "arith.fptosi")
        case "tt.bitcast" | "arith.bitcast":
            return lambda x: x if op.types[-1].pointer else x.view(to)
    return None


def _rearrangement(op: Op) -> Function | None:
    source, result = op.types[0], op.types[-1]
    axis = int(op.attribute("axis") or 0) + 1
    match op.name:
        case "tt.splat":
            return lambda x: x.reshape(-1, *[1] * len(result.shape))
        case "tt.expand_dims":
            index = (slice(None),) * axis + (None,)
            return lambda x: x[index]
        case "tt.reshape" | "tt.unsplat":
            shape = result.shape if op.name == "tt.reshape" else ()
            return lambda x: spread(x, source).reshape(-1, *shape)
        case "tt.trans":
            order = [0, *(axis + 1 for axis in op.order)]
            return lambda x: x.transpose(order)
        case "tt.join":
            return lambda x, y: np.stack(np.broadcast_arrays(x, y), -1)
        case "tt.split":
            return lambda x: (x[..., 0], x[..., -1])
        case "tt.cat":
            return lambda x, y: np.concatenate(np.broadcast_arrays(spread(x, source), y), 1)
        case "tt.gather":
            return lambda x, index: np.take_along_axis(spread(x, source), index % source.shape[axis - 1], axis)
    return None


def function(op: Op) -> Function:
    """Returns the NumPy function that computes an op's result from its operands."""
    if op.name in ELEMENTWISE:
        return ELEMENTWISE[op.name]
    result = op.types[-1] if op.types else Type((), "i1")
    to = formats.dtype(result.element)
    match op.name:
        case "arith.constant":
            literal = re.findall(r"(?:dense<|^|\} )(true|false|-?\d[\w.+-]*)", op.text)[0]
            value = formats.constant(literal, to).reshape(1, *[1] * len(result.shape))
            return lambda: value
        case "ub.poison":
            return lambda: np.zeros((1, *[1] * len(result.shape)), np.int64 if result.pointer else to)
        case "tt.make_range":
            value = np.arange(int(op.attribute("start") or 0), int(op.attribute("end") or 0), dtype=np.int32)[None]
            return lambda: value
        case "tt.addptr":
            item_bytes = np.int64(formats.dtype(op.types[0].element).itemsize)
            return lambda pointer, offset: pointer + offset * item_bytes
        case "arith.select":
            return choose if result.shape else np.where
        case "arith.cmpi":
            compare = _ORDER[op.keyword[-2:]]
            return (lambda x, y: compare(unsigned(x), unsigned(y))) if op.keyword[0] == "u" else compare
        case "arith.cmpf":
            return _compare_floats(op.keyword)
        case "tt.clampf":
            keeps_nan = op.attribute("propagateNan") == "all"
            most, least = (np.maximum, np.minimum) if keeps_nan else (np.fmax, np.fmin)
            return lambda x, low, high: least(most(x, low), high)
        case "tt.dot" | "ttng.warp_group_dot":
            return _dot(op)
        case "tt.histogram":
            return _histogram(op)
        case "tt.extern_elementwise":
            return libdevice.function(op.attribute("symbol") or "", to)
        case "tt.elementwise_inline_asm":
            return _inline_assembly(op)
        case name if name.startswith("math."):
            return libdevice.function(name.removeprefix("math."), to)
    if op.types and (found := _conversion(op, to) or _rearrangement(op)):
        return found
    raise Unsupported(f"the interpreter cannot run the operation {op.name}")
