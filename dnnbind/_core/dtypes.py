"""The element types, and the rule for converting between them."""

from __future__ import annotations

import functools
from typing import Any, TypeAlias

import numpy as np

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = np.ndarray[Any, Any]

FLOATS = ("float16", "bfloat16", "float32", "float64")
#: These are stored and converted, and have no arithmetic. Their `kind`s are "V" and "f".
FLOAT8S = ("float8_e4m3fn", "float8_e5m2")
_INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))

BOOL: DType = np.dtype("bool")
UINT8: DType = np.dtype("uint8")
INT64: DType = np.dtype("int64")
FLOAT32: DType = np.dtype("float32")
FLOAT64: DType = np.dtype("float64")

# The NaN that a GPU's conversions to and from float8 give, by the width of the result.
_CANONICAL_NANS = {1: 0x7F, 2: 0x7FFF, 4: 0x7FFF_FFFF, 8: 0x7FFF_FFFF_E000_0000}
# The bits of a float64's significand that a float32 lacks.
_EXTRA_BITS = (1 << 29) - 1


def as_dtype(value: Any) -> DType:
    """Return the supported NumPy dtype that `value` names, in native byte order."""
    if value is None:
        raise TypeError("dtype must name a type, such as 'float32', not None")
    if isinstance(value, str) and (value == "bfloat16" or "float8" in value):
        return _from_ml_dtypes(value)
    return _supported(np.dtype(value))


@functools.cache
def _from_ml_dtypes(name: str) -> DType:
    if name not in ("bfloat16", *FLOAT8S):
        raise _unsupported(name)
    import ml_dtypes  # noqa: PLC0415 - only its own types pay for the import

    dtype: DType = np.dtype(getattr(ml_dtypes, name))
    return dtype


@functools.cache
def _supported(dtype: DType) -> DType:
    if dtype.name not in ("bool", *_INTEGERS, *FLOATS, *FLOAT8S):
        raise _unsupported(dtype)
    return np.dtype(dtype.type)


def _unsupported(dtype: DType | str) -> TypeError:
    floats = ", ".join(FLOATS + FLOAT8S)
    return TypeError(f"dtype {dtype} is not supported; use bool, an integer type or {floats}")


@functools.cache
def is_float8(dtype: DType) -> bool:
    """Tell whether `dtype` is one of `FLOAT8S`."""
    return dtype.name in FLOAT8S


def is_half(dtype: DType) -> bool:
    """Tell whether `dtype` is float16 or bfloat16."""
    return dtype.itemsize == 2 and dtype.kind not in "iu"


def _is_narrow(dtype: DType) -> bool:
    return dtype.itemsize < 4 and dtype.kind not in "biu"


def compute_dtype(dtype: DType) -> DType:
    """Return the type that `dtype` is read as: itself, or float32 for a narrower float."""
    return FLOAT32 if _is_narrow(dtype) else dtype


def accumulator_dtype(dtype: DType) -> DType:
    """Return the floating-point type in which multiply-adds on `dtype` accumulate."""
    return FLOAT64 if dtype == FLOAT64 else FLOAT32


def bits_dtype(dtype: DType) -> DType:
    """Return the unsigned type in which elements are moved unchanged."""
    return np.dtype(f"uint{8 * dtype.itemsize}")


def widen(values: Array) -> Array:
    """Return half types and float8 as float32, and any other array as it is."""
    return values.astype(FLOAT32) if _is_narrow(values.dtype) else values


def convert(values: Array, dtype: DType) -> Array:
    """Return `values` as `dtype`.

    To an integer or to float8, round half to even and saturate. NaN gives the integer 0.
    """
    if values.dtype == dtype:
        return values
    if is_float8(values.dtype):
        return np.asarray(_float8_table(values.dtype, dtype)[values.view(UINT8)])
    with np.errstate(over="ignore", invalid="ignore"):
        if is_float8(dtype):
            return _to_float8(values, dtype)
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


@functools.cache
def _float8_table(source: DType, target: DType) -> Array:
    """Return each of a float8 type's 256 codes as `target`."""
    wide = widen(np.arange(256, dtype=UINT8).view(source))
    table = convert(wide, target)
    if target.kind not in "biu":
        table.view(bits_dtype(target))[np.isnan(wide)] = _CANONICAL_NANS[target.itemsize]
    return table


def _to_float8(values: Array, dtype: DType) -> Array:
    """Round once, and saturate. ml_dtypes' own cast overflows, and rounds a float64 twice."""
    import ml_dtypes  # noqa: PLC0415 - loaded already, since `dtype` is one of its types

    if values.dtype.type is np.float64:
        # Round to odd: the last bit that float32 keeps says whether any later one was set.
        bits = values.astype(FLOAT64, copy=False).view(np.int64)
        values = np.where(bits & _EXTRA_BITS, bits & ~_EXTRA_BITS | _EXTRA_BITS + 1, bits)
        values = values.view(FLOAT64)
    # An integer that float32 cannot hold saturates either way.
    wide, largest = values.astype(FLOAT32, copy=False), float(ml_dtypes.finfo(dtype).max)
    result = np.asarray(wide.clip(-largest, largest), dtype)
    result.view(UINT8)[np.isnan(wide)] = _CANONICAL_NANS[1]
    return result
