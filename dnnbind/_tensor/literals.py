"""Python numbers and nested lists, whose dtype comes from the other operands."""

from __future__ import annotations

from typing import Any

import numpy as np

from dnnbind._core.arguments import is_number_type
from dnnbind._core.dtypes import FLOAT32, INT64, Array, DType, as_dtype, convert, is_float8

_LITERALS = (list, tuple, range, bool, int, float)
_EXACT_IN_FLOAT64 = 2**53


def is_literal(obj: Any) -> bool:
    """Tell whether `obj` is a Python number or nested sequence."""
    return isinstance(obj, _LITERALS) and not isinstance(obj, np.generic)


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
