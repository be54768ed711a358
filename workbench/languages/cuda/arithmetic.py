"""Translates PTX arithmetic to C++ that calls native/arithmetic.h. An unknown instruction raises KeyError."""

import re
from collections.abc import Sequence

from workbench.languages.cuda.ptx import PtxInstruction, bits, items

_ROUNDINGS = {"rn": "nearest", "rz": "to_zero", "rm": "down", "rp": "up"}
_TO_INTEGER = {"rni": "rint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
_FLOAT_MODIFIERS = {*_ROUNDINGS, *_TO_INTEGER, "ftz", "noftz", "sat", "satfinite", "relu", "approx", "full", "NaN"}
_FLOAT = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "fma": "fused({0}, {1}, {2})",
    "mad": "fused({0}, {1}, {2})",
    "neg": "-{0}",
    "abs": "signed_as({0}, 1)",
    "copysign": "signed_as({1}, {0})",
    "min": "least({0}, {1})",
    "max": "most({0}, {1})",
    "rcp": "1 / {0}",
    "sqrt": "__builtin_sqrt({0})",
    "rsqrt": "1 / __builtin_sqrt({0})",
    "ex2": "__builtin_exp2f({0})",
    "lg2": "__builtin_log2f({0})",
    "sin": "__builtin_sinf({0})",
    "cos": "__builtin_cosf({0})",
    "tanh": "as_tf32(__builtin_tanhf({0}), 0x1000)",  # It is good to 11 bits. The others are nearly exact.
}
# T is the instruction's type, and W is twice as wide.
_INTEGER = {
    "add": "T({0} + {1})",
    "sub": "T({0} - {1})",
    "mul.lo": "T({0} * {1})",
    "mul.hi": "high({0}, {1})",
    "mul.wide": "W({0}) * {1}",
    "mad.lo": "T({0} * {1} + {2})",
    "mad.hi": "T(high({0}, {1}) + {2})",
    "mad.wide": "W(W({0}) * {1} + {raw[2]})",
    "mul24.lo": "T(field({0}, 0, 24) * field({1}, 0, 24))",
    "add.cc": "sum({0}, {1}, 0, carry)",
    "addc": "T({0} + {1} + carry)",
    "addc.cc": "sum({0}, {1}, carry, carry)",
    "sub.cc": "difference({0}, {1}, 0, carry)",
    "subc": "T({0} - {1} - carry)",
    "subc.cc": "difference({0}, {1}, carry, carry)",
    "mad.lo.cc": "sum(T({0} * {1}), {2}, 0, carry)",
    "mad.hi.cc": "sum(high({0}, {1}), {2}, 0, carry)",
    "madc.lo": "T({0} * {1} + {2} + carry)",
    "madc.hi": "T(high({0}, {1}) + {2} + carry)",
    "madc.lo.cc": "sum(T({0} * {1}), {2}, carry, carry)",
    "madc.hi.cc": "sum(high({0}, {1}), {2}, carry, carry)",
    "div": "quotient({0}, {1})",
    "rem": "T({0} - quotient({0}, {1}) * {1})",
    "neg": "T(-{0})",
    "abs": "T({0} < 0 ? -{0} : {0})",
    "min": "least({0}, {1})",
    "max": "most({0}, {1})",
    "and": "T({0} & {1})",
    "or": "T({0} | {1})",
    "xor": "T({0} ^ {1})",
    "not": "T({0} ^ T(-1))",
    "inc": "T({0} >= {1} ? 0 : {0} + 1)",
    "dec": "T({0} == 0 || {0} > {1} ? {1} : {0} - 1)",
    "exch": "{1}",
    "cas": "({0} == {1} ? {2} : {0})",
    "shl": "shift_left({0}, {raw[1]})",
    "shr": "shift_right({0}, {raw[1]})",
    "shf.l.wrap": "u32(join({0}, {1}) << ({2} & 31) >> 32)",
    "shf.r.wrap": "u32(join({0}, {1}) >> ({2} & 31))",
    "shf.l.clamp": "u32(join({0}, {1}) << least({2}, 32u) >> 32)",
    "shf.r.clamp": "u32(join({0}, {1}) >> least({2}, 32u))",
    "popc": "u32(__builtin_popcountll({0}))",
    "clz": "u32(8 * sizeof(T) - 1 - top_bit({0}))",
    "bfind": "top_bit({0})",
    "bfind.shiftamt": "u32(top_bit({0}) < 0 ? -1 : 8 * sizeof(T) - 1 - top_bit({0}))",
    "brev": "reversed({0})",
    "bfe": "field({0}, {raw[1]}, {raw[2]})",
    "bfi": "with_field({1}, {0}, {raw[2]}, {raw[3]})",
    "prmt": "permuted(join({0}, {1}), {2})",
    "lop3": "looked_up({0}, {1}, {2}, {3})",
    "cnot": "T(!{0})",
    "sad": "T({2} + ({0} < {1} ? {1} - {0} : {0} - {1}))",
    "add.sat": "clamped<T>(W({0}) + {1})",
    "sub.sat": "clamped<T>(W({0}) - {1})",
    "mad24.lo": "T(field({0}, 0, 24) * field({1}, 0, 24) + {2})",
    "bmsk.clamp": "shift_left(~shift_left(~0u, {1}), {0})",
    "bmsk.wrap": "shift_left(~shift_left(~0u, {1} & 31), {0} & 31)",
    "szext.clamp": "field({0}, 0, least(u32({1}), 32u))",
    "szext.wrap": "field({0}, 0, {1} & 31)",
}
_COMPARISONS = {
    **{"eq": "{0} == {1}", "ne": "({0} < {1} || {0} > {1})", "equ": "!({0} < {1} || {0} > {1})", "neu": "{0} != {1}"},
    **{"lt": "{0} < {1}", "le": "{0} <= {1}", "gt": "{0} > {1}", "ge": "{0} >= {1}"},
    **{"lo": "{0} < {1}", "ls": "{0} <= {1}", "hi": "{0} > {1}", "hs": "{0} >= {1}"},
    **{"ltu": "!({0} >= {1})", "leu": "!({0} > {1})", "gtu": "!({0} <= {1})", "geu": "!({0} < {1})"},
    **{"num": "({0} == {0} && {1} == {1})", "nan": "({0} != {0} || {1} != {1})"},
}
_TF32_BIASES = {"rna": "0x1000", "rz": "0", "rn": "0xfff + (as<u32>({0}) >> 13 & 1)"}
_TESTS = {"finite": "__builtin_isfinite", "infinite": "__builtin_isinf", "notanumber": "__builtin_isnan"}
DECIMAL = re.compile(r"-?\d+(\.\d*([eE][+-]?\d+)?|[eE][+-]?\d+)")
_TYPES = re.compile(r"pred|[bsu](8|16|32|64)|f(16|32|64)|bf16|e4m3|e5m2")


def is_float(type_name: str) -> bool:
    return type_name.startswith(("f", "bf", "tf", "e"))


def raw_type(type_name: str) -> str:
    """Returns the C++ type that holds a value of this type unchanged."""
    if type_name in ("f32", "f64", "pred", "s8", "s16", "s32", "s64"):
        return type_name
    return {8: "u8", 16: "u16", 32: "u32", 64: "u64"}[bits(type_name)]


def statement(op: PtxInstruction, results: Sequence[str], sources: Sequence[str]) -> str:
    """Returns the C++ statement for an instruction. `results` and `sources` are C++ expressions for its operands."""
    if op.name in ("setp", "set"):
        values = _comparison(op, sources)
    elif op.name == "cvt":
        values = [_conversion(op, sources)]
    elif op.name == "mov":
        values = _move(op, sources, len(results))
    elif op.name == "selp":
        values = [f"{sources[2]} ? {_raw(op.types[0], sources[0])} : {_raw(op.types[0], sources[1])}"]
    elif op.name == "dp4a":
        values = [f"byte_dot({', '.join(map(_raw, [*op.types, 'u32'], sources))})"]
    elif op.name == "testp":
        values = [f"bool({_TESTS[op.modifiers[0]]}({_read(op.types[0], sources[0], op)}))"]
    else:
        values = [expression(op.name, op, sources)]
    # An instruction may overwrite its own operand, so all results are computed before any is assigned.
    made = "".join(f"auto x{number} = {value}; " for number, value in enumerate(values))
    return made + " ".join(f"put({result}, x{number});" for number, result in enumerate(results) if result != "_")


def expression(name: str, op: PtxInstruction, sources: Sequence[str]) -> str:
    """Returns the C++ expression for the operation `name`, with the type and the modifiers of `op`."""
    type_name, flags = op.types[-1], [each for each in op.modifiers if each not in op.types]
    if len(set(op.types)) > 1:
        raise KeyError(name)
    lane_type, lanes = type_name.removesuffix("x2"), []
    for parts in _lanes(type_name, sources):
        values = [_read(lane_type, part, op) for part in parts]
        if is_float(lane_type):
            lanes.append(_rounded(lane_type, _float(name, lane_type, flags, values), flags))
        else:
            own = raw_type(lane_type)
            form = re.sub(r"\bT\b", own, _INTEGER[".".join([name, *flags])])
            lanes.append(form.replace("W(", f"{own[0]}{2 * bits(own)}(").format(*values, raw=parts))
    return _joined(lanes)


def _float(name: str, type_name: str, flags: list[str], values: list[str]) -> str:
    if len(values) != len(set(re.findall(r"\{\d\}", _FLOAT[name]))):
        raise KeyError(name)
    if bits(type_name) < 32 or {"rz", "rm", "rp"} & set(flags):  # Widen, so that the result is rounded only once.
        values = [f"{'f80' if type_name == 'f64' else 'f64'}({value})" for value in values]
    result = _FLOAT[name].format(*values)
    return f"{_COMPARISONS['nan'].format(*values)} ? {values[0]} + {values[1]} : {result}" if "NaN" in flags else result


def _lanes(type_name: str, sources: Sequence[str]) -> list[list[str]]:
    if not type_name.endswith("x2"):
        return [list(sources)]
    return [[f"part<u{bits(type_name) // 2}>({source}, {lane})" for source in sources] for lane in (0, 1)]


def _joined(lanes: Sequence[str]) -> str:
    half = len(lanes) // 2
    return f"join({_joined(lanes[:half])}, {_joined(lanes[half:])})" if half else lanes[0]


def _raw(type_name: str, source: str) -> str:
    if DECIMAL.fullmatch(source):
        return {"f32": f"f32({source})", "f64": source}[type_name]
    return f"as<{raw_type(type_name)}>({source})"


def _read(type_name: str, source: str, op: PtxInstruction) -> str:
    if not _TYPES.fullmatch(type_name):
        raise KeyError(type_name)
    value = _raw(type_name, source)
    if is_float(type_name) and bits(type_name) < 32:
        return f"{type_name}::decode({value})"
    return f"flushed({value})" if "ftz" in op.modifiers and type_name == "f32" else value


def _rounded(type_name: str, value: str, flags: Sequence[str]) -> str:
    if set(flags) - _FLOAT_MODIFIERS or not _TYPES.fullmatch(type_name):
        raise KeyError(type_name)
    rounding = next((_ROUNDINGS[each] for each in flags if each in _ROUNDINGS), "nearest")
    value = f"saturated({value})" if "sat" in flags else f"rectified({value})" if "relu" in flags else value
    if bits(type_name) < 32:
        return f"{type_name}::encode({value}, {rounding}, {int('satfinite' in flags)})"
    value = f"rounded<{type_name}>({value}, {rounding})"
    return f"flushed({value})" if "ftz" in flags and type_name == "f32" else value


def _conversion(op: PtxInstruction, sources: Sequence[str]) -> str:
    (to, of), flags = op.types, [each for each in op.modifiers if each not in op.types]
    if to == "tf32":
        (rounding,), value = flags, _raw(of, sources[0])
        return f"as_tf32({value}, {_TF32_BIASES[rounding].format(value)})"
    parts = [lane[0] for lane in _lanes(of, sources)] if len(sources) == 1 else sources[::-1]
    to, of = to.removesuffix("x2"), of.removesuffix("x2")
    lanes = []
    for value in (_read(of, part, op) for part in parts):
        value = next((f"__builtin_{_TO_INTEGER[each]}({value})" for each in flags if each in _TO_INTEGER), value)
        if is_float(to):
            exact = value if is_float(of) else f"{'f80' if bits(of) == 64 else 'f64'}({value})"
            lanes.append(_rounded(to, exact, flags))
        else:
            lanes.append(f"clamped<{raw_type(to)}>({value})" if flags else f"{raw_type(to)}({value})")
    return _joined(lanes)


def _comparison(op: PtxInstruction, sources: Sequence[str]) -> list[str]:
    of = op.types[-1]
    tests = [
        _COMPARISONS[op.modifiers[0]].format(*(_read(of.removesuffix("x2"), part, op) for part in parts))
        for parts in _lanes(of, sources[:2])
    ]
    if op.name == "setp" and len(tests) < len(items(op.operands[0])):
        tests.append(f"!({tests[0]})")
    if len(sources) > 2:
        tests = [
            f"bool(({test}) {({'and': '&', 'or': '|', 'xor': '^'})[op.modifiers[1]]} {sources[2]})" for test in tests
        ]
    if op.name == "setp":
        return tests
    to = op.types[0]
    if is_float(to):
        return [_joined([_rounded(to.removesuffix("x2"), f"f32({test})", []) for test in tests])]
    return [_joined([f"u{bits(to) // len(tests)}(-({test}))" for test in tests])]


def _move(op: PtxInstruction, sources: Sequence[str], results: int) -> list[str]:
    width = bits(op.types[0]) // max(results, len(sources))
    if results > 1:
        return [f"part<{raw_type(f'b{width}')}>({sources[0]}, {number})" for number in range(results)]
    return [_joined([_raw(op.types[0] if len(sources) == 1 else f"b{width}", source) for source in sources])]
