"""Reads a CUDA kernel's parameters, and checks and converts a launch's arguments against them."""

import ctypes
import numbers
import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
import torch

from workbench.languages.cuda.tensor_map import SIZE_BYTES, TensorMap
from workbench.languages.faults import DoesNotCompile

Argument = torch.Tensor | bytes | TensorMap
_SCALARS = {
    "bool": torch.bool,
    "char": torch.int8,
    "signed char": torch.int8,
    "short": torch.int16,
    "int": torch.int32,
    "long": torch.int64,
    "long long": torch.int64,
    "unsigned char": torch.uint8,
    "unsigned short": torch.uint16,
    "unsigned int": torch.uint32,
    "unsigned long": torch.uint64,
    "unsigned long long": torch.uint64,
    "float": torch.float32,
    "double": torch.float64,
    "__half": torch.float16,
    "__nv_bfloat16": torch.bfloat16,
}
_POINTEES = _SCALARS | {
    "__half2": torch.float16,
    "__nv_bfloat162": torch.bfloat16,
    "__nv_fp8_e4m3": torch.float8_e4m3fn,
    "__nv_fp8_e5m2": torch.float8_e5m2,
}
_FLOATS = {torch.float16: "f2", torch.float32: "f4", torch.float64: "f8", torch.bfloat16: ml_dtypes.bfloat16}
_DECLARED = r"[\w>*)][\s*]+(?!(?:int|long|short|char|float|double|const|__restrict__)\b)(\w+)\s*(\[[^=]*\])?\s*(=.*)?$"
_PTX_PARAMETER = r"\.param[^,]*?\.[a-z](\d+)\b[^,\[)]*(?:\[(\d+)\])?"
_TOKENS = r"""'\\?"'|"(?:\\.|[^"\\\n])*+"?|//[^\n]*|/\*.*?(?:\*/|\Z)"""
_MOST_CHARACTERS = 20_000
"""The longest parameter list that is read. Beyond it the names are lost, which affects only error messages."""


class BadArguments(DoesNotCompile, TypeError):
    """A C++ compiler would have refused this call."""


@dataclass(frozen=True)
class Parameter:
    name: str
    type: str
    """The C++ type as the compiler spells it, with aliases resolved and without qualifiers."""
    size_bytes: int = 8

    @property
    def is_structure(self) -> bool:
        return not self.is_pointer and self.type not in _SCALARS

    @property
    def is_pointer(self) -> bool:
        return self.type.endswith("*") or "(*)" in self.type

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def without_comments(source: str) -> str:
    """Returns the source without comments and string literals. Every line keeps its number."""
    return re.sub(_TOKENS, lambda found: " " + "\n" * found[0].count("\n"), source, flags=re.DOTALL)


def parameters(function_type: str, source: str, name: str, entry: str = "") -> tuple[Parameter, ...]:
    """Returns the parameters, with types from `function_type`, as in `void (float*, int)`, and names from `source`.

    Their sizes come from `entry`, the head of the kernel's PTX.
    """
    types = [re.sub(r" (const|volatile|restrict)\b", "", each) for each in _split(function_type.partition("(")[2])]
    text, plain = without_comments(source), name.partition("<")[0].rpartition(":")[2]
    names = [f"args[{position}]" for position in range(len(types))]
    text = " ".join(text.split())
    for found in list(re.finditer(rf"__global__[^;{{}}]{{0,400}}?\b{re.escape(plain)} ?\(", text))[-8:]:
        listed = _split(text[found.end() : found.end() + _MOST_CHARACTERS])
        declared = [re.search(_DECLARED, each[-200:]) for each in listed]
        if len(declared) == len(types):
            names = [each[1] if each else fallback for each, fallback in zip(declared, names, strict=True)]
    sizes = [int(bits) // 8 * int(count or 1) for bits, count in re.findall(_PTX_PARAMETER, entry)]
    return tuple(map(Parameter, names, types, sizes or [8] * len(types)))


def _split(text: str) -> list[str]:
    """Splits a comma-separated list that ends at the first unmatched bracket."""
    items, depth = [""], 0
    for token in re.findall(r"<<|.", text, re.DOTALL):
        depth += (token in "(<[") - (token in ")>]")
        if depth < 0:
            break
        if token == "," and not depth:
            items.append("")
        else:
            items[-1] += token
    return [item.strip() for item in items if item.strip()]


def convert(kernel: str, expected: Sequence[Parameter], args: Sequence[Any]) -> list[Argument]:
    """Checks the arguments against the parameters. Tensors stay as they are, and other values become raw bytes."""
    if len(args) != len(expected):
        raise BadArguments(
            f"{kernel}({', '.join(map(str, expected))}) takes {len(expected)} arguments, and `args` holds {len(args)}."
        )
    values: list[Argument] = []
    for parameter, value in zip(expected, args, strict=True):
        try:
            if parameter.is_structure:
                values.append(_structure(parameter.size_bytes, value))
            else:
                values.append((_pointer if parameter.is_pointer else _scalar)(parameter.type, value))
        except TypeError as error:
            given = f"a {value.dtype} tensor" if isinstance(value, torch.Tensor) else f"{value!r:.60}"
            raise BadArguments(f"the parameter `{parameter}` of {kernel} is given {given}: {error}.") from None
    return values


def _pointer(type_name: str, value: Any) -> torch.Tensor | bytes:
    if value is None:
        return bytes(8)
    if not isinstance(value, torch.Tensor):
        raise TypeError("it takes a tensor, or None")
    # A pointer to char, a vector or a struct takes any tensor. An unsigned pointer takes any dtype of its width.
    pointee = type_name.removesuffix("*")
    dtype = _POINTEES.get(pointee, value.dtype)
    as_bits = pointee.endswith("char") or (pointee.startswith("unsigned") and dtype.itemsize == value.dtype.itemsize)
    if dtype != value.dtype and not as_bits:
        raise TypeError(f"it takes a {dtype} tensor. Change the parameter's type, and convert in the kernel")
    return value


def _structure(size_bytes: int, value: Any) -> bytes | TensorMap:
    if isinstance(value, TensorMap):
        given = SIZE_BYTES
    elif isinstance(value, (bytes, bytearray, ctypes.Structure, ctypes.Array, np.void, np.ndarray)):
        value = memoryview(value).tobytes()  # type: ignore[arg-type]
        given = len(value)
    else:
        raise TypeError(f"it takes {size_bytes} bytes: a ctypes.Structure, bytes from struct.pack, or a tensor map")
    if given != size_bytes:
        raise TypeError(f"it takes {size_bytes} bytes, and that has {given}. Mind the padding between fields")
    return value


def _scalar(type_name: str, value: Any) -> bytes:
    dtype = _SCALARS[type_name]
    if dtype in _FLOATS:
        if not isinstance(value, numbers.Real):
            raise TypeError("it takes a number")
        with np.errstate(over="ignore"):
            return np.array(float(value), _FLOATS[dtype]).tobytes()
    if not isinstance(value, numbers.Integral):
        raise TypeError("it takes an integer")
    if dtype == torch.bool:
        return struct.pack("?", value)
    try:
        return int(value).to_bytes(dtype.itemsize, "little", signed=dtype.is_signed)
    except OverflowError:
        raise TypeError("that is outside the type's range. Use long long") from None
