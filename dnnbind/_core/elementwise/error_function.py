"""The error function for float32 and float64 arrays, which NumPy lacks.

A value is that of the nearest point in a table, plus the integral of the slope from there.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from dnnbind._core.dtypes import Array, DType

# Beyond this limit erf and erfc are constant, even in float64.
_LIMIT, _POINTS_PER_UNIT = 28, 1024


def erf(x: Array) -> Any:
    """Return the error function, within 4 ulp."""
    nearest, rest = _split(math.erf, x)
    return np.copysign(nearest + rest, x)


def erfc(x: Array) -> Any:
    """Return ``1 - erf(x)``, with a small relative error in the tail too."""
    nearest, rest = _split(math.erfc, x)
    return nearest - rest


def _split(function: Callable[[float], float], x: Array) -> tuple[Any, Any]:
    """Return the function at the nearest point, and how much erf rises from there to `x`."""
    x = np.clip(x, -_LIMIT, _LIMIT)
    point = np.rint(x * _POINTS_PER_UNIT)
    index = point.astype(np.intp) + _LIMIT * _POINTS_PER_UNIT  # any will do for NaN
    step = x - point / _POINTS_PER_UNIT
    # The midpoint rule for exp(-t**2), with its corrections up to the step's fourth power.
    exponent, square = np.square(x - step / 2), step * step
    correction = square * (exponent * (1 / 6 + exponent * square / 120) - 1 / 12)
    rest = step * np.exp(-exponent) * (2 / math.sqrt(math.pi)) * (1 + correction)
    return _table(function, x.dtype).take(index, mode="clip"), rest


@functools.cache
def _table(function: Callable[[float], float], dtype: DType) -> Array:
    points = np.linspace(-_LIMIT, _LIMIT, 2 * _LIMIT * _POINTS_PER_UNIT + 1)
    return np.fromiter(map(function, points.tolist()), dtype)
