"""Python numbers and nested lists, whose dtype comes from the other operands."""

from __future__ import annotations

import functools
import numbers
from typing import Any

import numpy as np

from dnnbind._core.arguments import is_number_type
from dnnbind._core.dtypes import FLOAT32, INT64, Array, DType, as_dtype, convert, is_float8

_LITERALS = (list, tuple, range, bool, int, float)
_EXACT_IN_FLOAT64 = 2**53


def is_literal(obj: Any) -> bool:
    """Tell whether `obj` is a Python number or nested sequence."""
    return isinstance(obj, _LITERALS) and not isinstance(obj, np.generic)


def is_literal_type(kind: type) -> bool:
    """Tell whether values of a type are literals."""
    return issubclass(kind, _LITERALS) and not issubclass(kind, np.generic)


def literal_dtype(*literals: Any) -> DType:
    """Return the dtype that literals have when no array suggests one."""
    kinds = {_values(literal).dtype.kind for literal in literals}
    if "u" in kinds and any(_values(literal).max(initial=0) >= 2**63 for literal in literals):
        raise ValueError("an integer is too large for int64; pass a dtype, such as 'uint64'")
    if kinds == {"b"}:
        return as_dtype("bool")
    return INT64 if kinds <= set("biu") else FLOAT32


def literal_array(literal: Any, dtype: DType | None) -> Array:
    """Return a literal as a new array, converted as `convert` does."""
    values = _values(literal)
    result = convert(values, literal_dtype(values) if dtype is None else dtype)
    if result.dtype.kind in "iu" and values.dtype.kind == "f":
        # NumPy makes floats of integers that fit no one type, which loses their low bits.
        huge = np.isfinite(values) & (abs(values) >= np.float64(_EXACT_IN_FLOAT64))
        if huge.any():
            limits, exact = np.iinfo(result.dtype), np.array(literal, object)[huge]
            result[huge] = [min(max(int(number), limits.min), limits.max) for number in exact]
    return result


def exact_array(name: str, literal: Any, dtype: DType) -> Array:
    """Return a literal as an array of bool or of an integer type, or raise as `exact_integer`."""
    values = _values(literal)
    is_whole = values.dtype.kind in "biu" and values.size
    for number in (values.min(), values.max()) if is_whole else np.array(literal, object).flat:
        exact_integer(f"an entry of {name}", number, dtype)
    return literal_array(literal, dtype)


def exact_integer(name: str, number: Any, dtype: DType) -> int:
    """Return a number for an array of bool or of an integer type.

    Raises:
        TypeError: It is a float, or an integer for bool. NumPy's result would have another dtype.
        OverflowError: It is out of range.
    """
    is_integer = type(number) is int or isinstance(number, numbers.Integral)
    if not (is_integer and dtype.kind != "b") and not isinstance(number, bool | np.bool_):
        raise TypeError(
            f"{name} is the {'integer' if is_integer else 'float'} {number}, but the array is "
            f"{dtype}; convert that with asarray(..., dtype='{INT64 if is_integer else FLOAT32}')"
        )
    whole, (low, high) = int(number), integer_range(dtype)
    if not low <= whole <= high:
        raise OverflowError(
            f"{name} is {whole}, but {dtype} holds {low} to {high}; "
            "convert the array to a dtype that holds both"
        )
    return whole


@functools.cache
def integer_range(dtype: DType) -> tuple[int, int]:
    """Return the lowest and the highest value of bool or of an integer type."""
    return (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def index_array(literal: Any) -> Array:
    """Return a literal that should hold integers. If it does, they are int64, saturated."""
    values = np.asarray(literal)
    whole = values.dtype.kind in "iu" or all(
        type(each) is int for each in np.array(literal, object).flat
    )
    return literal_array(literal, INT64 if whole else None)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.generic) and is_number_type(type(value))


def _values(literal: Any) -> Array:
    values = np.asarray(literal)
    if values.dtype == object and all(map(_is_number, values.flat)):
        return values.astype(np.float64)
    if is_float8(as_dtype(values.dtype)):  # NumPy may have rounded other entries to that type
        return np.asarray(literal, FLOAT32)
    return values
