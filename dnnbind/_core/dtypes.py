"""The element types, and the rule for converting between them."""

from __future__ import annotations

import functools
from typing import Any, TypeAlias

import numpy as np

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = np.ndarray[Any, Any]

FLOATS = ("float16", "bfloat16", "float32", "float64")
_INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))

BOOL: DType = np.dtype("bool")
UINT8: DType = np.dtype("uint8")
INT64: DType = np.dtype("int64")
FLOAT32: DType = np.dtype("float32")
FLOAT64: DType = np.dtype("float64")


def as_dtype(value: Any) -> DType:
    """Return the supported NumPy dtype that `value` names, in native byte order."""
    if value is None:
        raise TypeError("dtype must name a type, such as 'float32', not None")
    if isinstance(value, str) and value == "bfloat16":
        import ml_dtypes  # noqa: PLC0415 - only bfloat16 pays for the import

        value = ml_dtypes.bfloat16
    return _supported(np.dtype(value))


@functools.cache
def _supported(dtype: DType) -> DType:
    if dtype.name not in ("bool", *_INTEGERS, *FLOATS):
        raise TypeError(
            f"dtype {dtype} is not supported; use bool, an integer type or {', '.join(FLOATS)}"
        )
    return np.dtype(dtype.type)


def is_half(dtype: DType) -> bool:
    """Tell whether `dtype` is float16 or bfloat16."""
    return dtype.itemsize == 2 and dtype.kind not in "iu"


def compute_dtype(dtype: DType) -> DType:
    """Return the type in which arithmetic on `dtype` is done: itself, or float32 for a half."""
    return FLOAT32 if is_half(dtype) else dtype


def accumulator_dtype(dtype: DType) -> DType:
    """Return the floating-point type in which multiply-adds on `dtype` accumulate."""
    return FLOAT64 if dtype == FLOAT64 else FLOAT32


def bits_dtype(dtype: DType) -> DType:
    """Return the unsigned type in which elements are moved unchanged."""
    return np.dtype(f"uint{8 * dtype.itemsize}")


def widen(values: Array) -> Array:
    """Return half types as float32, and any other array as it is."""
    return values.astype(FLOAT32) if is_half(values.dtype) else values


def convert(values: Array, dtype: DType) -> Array:
    """Return `values` as `dtype`. To an integer: round half to even and saturate; NaN gives 0."""
    if values.dtype == dtype:
        return values
    with np.errstate(over="ignore", invalid="ignore"):
        if is_half(values.dtype) or dtype.type.__name__ == "bfloat16":
            values = values.astype(FLOAT32, copy=False)
        if dtype.kind not in "iu" or values.dtype.kind == "b":
            return values.astype(dtype, copy=False)
        limits = np.iinfo(dtype)
        if values.dtype.kind in "iu":
            own = np.iinfo(values.dtype)
            clipped = np.clip(values, max(limits.min, own.min), min(limits.max, own.max))
            return np.asarray(clipped, dtype)
        rounded = np.asarray(np.rint(values))
        rounded[np.isnan(rounded)] = 0
        if limits.bits <= np.finfo(values.dtype).nmant:
            return np.asarray(rounded.clip(limits.min, limits.max, out=rounded), dtype)
        # The maximum may not be a float, but the power of two after it is.
        too_large = rounded >= values.dtype.type(limits.max + 1)
        result = np.asarray(np.maximum(rounded, limits.min, out=rounded), dtype)
        result[too_large] = limits.max
        return result
