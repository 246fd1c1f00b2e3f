"""Every reduction, once: its result's dtype, its reducer in reduce.cu, and its NumPy function."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from dnnbind._core.arguments import Shape
from dnnbind._core.dtypes import FLOAT64, INT64, Array, DType, compute_dtype, convert, widen

_UINT64: DType = np.dtype("uint64")


class Reduction(NamedTuple):
    """One reduction."""

    #: From the operand's dtype to the first result's, unless the call names that.
    dtype: Callable[[DType], DType]
    #: A reducer of reduce.cu. Its last template argument is the first result's dtype.
    cuda: str
    #: Takes the operand, the axes, the first result's dtype and the divisor. It returns the values
    #: of each result, with or without the reduced axes.
    numpy: Callable[[Array, Shape, DType, int], tuple[Any, ...]]
    #: What the error says that an empty slice lacks; ``None`` if an empty slice gives `identity`.
    noun: str | None = None
    #: Whether the divisor is a slice's length, less the problem's `ddof`. Otherwise it is 1.
    averages: bool = False
    #: Whether a result is a position in the slice, which counts in row-major order.
    finds_position: bool = False
    #: The result for an empty slice, where there is no `noun`.
    identity: int = 0


def sum_dtype(dtype: DType) -> DType:
    """Return the dtype of NumPy's sum: bool and the integers widen to 64 bits."""
    return {"b": INT64, "i": INT64, "u": _UINT64}.get(dtype.kind, dtype)


def summands(a: Array, dtype: DType) -> tuple[Array, DType]:
    """Return the terms of a sum that gives `dtype`, and the type in which NumPy is to add them.

    Floats add up in float64: across rows NumPy adds one by one, and float32 would stall at 2**24.
    """
    if dtype.kind not in "biu":
        return a, FLOAT64
    if dtype.kind != "b" and a.dtype.kind not in "biu":
        a = convert(np.asarray(np.trunc(widen(a))), dtype)
    return a, dtype


def _mean_dtype(dtype: DType) -> DType:
    return FLOAT64 if dtype.kind in "biu" else dtype


def _same_dtype(dtype: DType) -> DType:
    return dtype


def _sum(a: Array, axes: Shape, dtype: DType, divisor: int) -> tuple[Any, ...]:
    terms, accumulator = summands(a, dtype)
    total = np.add.reduce(terms, axes, accumulator)
    if divisor == 1:
        return (total,)
    if accumulator == FLOAT64:
        return (total / divisor,)
    total = total.astype(sum_dtype(dtype))
    return ((total - np.fmod(total, divisor)) // divisor,)  # towards zero


def _prod(a: Array, axes: Shape, dtype: DType, divisor: int) -> tuple[Any, ...]:
    factors, accumulator = summands(a, dtype)
    return (np.multiply.reduce(factors, axes, accumulator),)


def _var(a: Array, axes: Shape, dtype: DType, divisor: int) -> tuple[Any, ...]:
    deviations = np.array(a, FLOAT64)
    deviations -= deviations.mean(axes, keepdims=True)
    return (np.square(deviations, out=deviations).sum(axes) / divisor,)


def _max(a: Array, axes: Shape, dtype: DType, divisor: int) -> tuple[Any, ...]:
    return (np.maximum.reduce(a, axes, compute_dtype(dtype)),)


def _min(a: Array, axes: Shape, dtype: DType, divisor: int) -> tuple[Any, ...]:
    return (np.minimum.reduce(a, axes, compute_dtype(dtype)),)


def _argmax(a: Array, axes: Shape, dtype: DType, divisor: int) -> tuple[Any, ...]:
    return (np.argmax(widen(a), axes[0] if len(axes) == 1 else None, keepdims=True),)


def _max_argmax(a: Array, axes: Shape, dtype: DType, divisor: int) -> tuple[Any, ...]:
    (best,) = _argmax(a, axes, INT64, divisor)
    return np.take_along_axis(a, best, axes[0]), best


def _farthest(a: Array, axes: Shape, dtype: DType, divisor: int) -> tuple[Any, ...]:
    low, high = int(a.min()), int(a.max())
    return (low if ~low > high else high,)


REDUCTIONS: dict[str, Reduction] = {
    "sum": Reduction(sum_dtype, "Sum", _sum),
    "prod": Reduction(sum_dtype, "Product", _prod, identity=1),
    "mean": Reduction(_mean_dtype, "Sum", _sum, "mean", averages=True),
    "var": Reduction(_mean_dtype, "Variance", _var, "variance", averages=True),
    "max": Reduction(_same_dtype, "Max", _max, "maximum"),
    "min": Reduction(_same_dtype, "Min", _min, "minimum"),
    # Over one axis, or all.
    "argmax": Reduction(lambda _: INT64, "Argmax", _argmax, "maximum", finds_position=True),
    # Over one axis.
    "max_argmax": Reduction(_same_dtype, "MaxArgmax", _max_argmax, "maximum", finds_position=True),
    # Over all axes, for bounds checks: the index that needs the longest axis.
    "farthest": Reduction(_same_dtype, "Farthest", _farthest, "index"),
}
