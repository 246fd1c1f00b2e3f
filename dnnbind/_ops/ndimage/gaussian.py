"""Gaussian filters and their derivatives."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.polynomial.hermite_e import hermeval

from dnnbind._core.arguments import integer
from dnnbind._core.dtypes import DType
from dnnbind._core.problems.base import Problem
from dnnbind._core.problems.filter import Pass
from dnnbind._core.spec import Spec
from dnnbind._dispatch.plan import dispatch
from dnnbind._dispatch.schema import LIKE_NUMPY, Operation
from dnnbind._ops.checks import real_item, resolve_axes
from dnnbind._ops.ndimage.arguments import (
    MAX_TAPS,
    Axes,
    axes_of,
    borders_of,
    destination,
    for_each_axis,
    one_or_each,
    window,
)
from dnnbind._ops.ndimage.separable import separable

# SciPy leaves an axis alone up to this sigma.
_NO_SIGMA = 1e-15


def gaussian_filter(
    input: Any,
    sigma: Any,
    order: Any = 0,
    output: Any = None,
    mode: Any = "reflect",
    cval: float = 0.0,
    truncate: float = 4.0,
    *,
    radius: Any = None,
    axes: Any = None,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """Convolve an array with a Gaussian, or with a derivative of one.

    `sigma`, `order`, `mode` and `radius` are one value for all axes, or one for each.

    Args:
        input: An array of any rank and any real dtype.
        sigma: The standard deviation, in elements. With 0, an axis is left alone.
        order: Which derivative to take; 0 only smooths.
        output: As for `correlate`: a dtype, or an array to fill.
        mode: As for `correlate`.
        cval: The value beyond a constant border.
        truncate: The filter's radius, in standard deviations.
        radius: The filter's radius in elements, instead of `truncate`.
        axes: The axes to filter, by default all.
        out: The same as an array for `output`.
        stream: Where the work is queued.

    >>> db.ndimage.gaussian_filter(np.array([0, 0, 100, 0, 0], "uint8"), 1).tolist()
    [6, 24, 40, 24, 6]
    """
    dtype, out = destination(output, out)
    orders = one_or_each(_count, "order", order)
    arguments = dtype, axes_of(axes), *_bell(sigma, mode, cval, truncate, radius), orders
    return dispatch(_GAUSSIAN, (input,), arguments, (), out, stream)


def gaussian_filter1d(
    input: Any,
    sigma: float,
    axis: int = -1,
    order: int = 0,
    output: Any = None,
    mode: str = "reflect",
    cval: float = 0.0,
    truncate: float = 4.0,
    *,
    radius: int | None = None,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """Like `gaussian_filter`, along one axis. `sigma` must be above 0.

    >>> db.ndimage.gaussian_filter1d(np.arange(0, 90, 10), 1, order=1)[4].item()
    10
    """
    dtype, out = destination(output, out)
    if _length("sigma", sigma) <= _NO_SIGMA:
        raise ValueError(f"sigma must be above {_NO_SIGMA}, not {sigma}")
    axes, orders = (integer("axis", axis),), _count("order", order)
    arguments = dtype, axes, *_bell(sigma, mode, cval, truncate, radius), orders
    return dispatch(_GAUSSIAN1D, (input,), arguments, (), out, stream)


def gaussian_laplace(
    input: Any,
    sigma: Any,
    output: Any = None,
    mode: Any = "reflect",
    cval: float = 0.0,
    *,
    axes: Any = None,
    truncate: float = 4.0,
    radius: Any = None,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """Add up the second derivatives of `gaussian_filter` along each of `axes`.

    As in SciPy, each entry of a sequence of modes serves one derivative, along all of its axes;
    and a sequence of radii has an entry for every axis of the input.

    >>> db.ndimage.gaussian_laplace(np.array([0, 0, 100, 0, 0], "int16"), 1).tolist()
    [20, 0, -40, 0, 20]
    """
    dtype, out = destination(output, out)
    arguments = dtype, axes_of(axes), *_bell(sigma, mode, cval, truncate, radius)
    return dispatch(_LAPLACE, (input,), arguments, (), out, stream)


def _bell(sigma: Any, mode: Any, cval: Any, truncate: Any, radius: Any) -> tuple[Any, ...]:
    return (
        one_or_each(_length, "sigma", sigma),
        *borders_of(mode, cval),
        _length("truncate", truncate),
        one_or_each(_radius, "radius", radius),
    )


def _length(name: str, value: Any) -> float:
    if not 0 <= (number := real_item(name, value)) < math.inf:
        raise ValueError(f"{name} must be finite and at least 0, not {value}")
    return number


def _count(name: str, value: Any) -> int:
    return integer(name, value, 0)


def _radius(name: str, value: Any) -> int | None:
    return None if value is None else _count(name, value)


def _pass(
    axis: int, sigma: float, order: int, border: str, radius: int | None, truncate: float
) -> Pass:
    reach = truncate * sigma + 0.5 if radius is None else radius
    if reach > MAX_TAPS // 2:
        raise ValueError(f"a radius of {reach:.0f} along axis {axis} is over {MAX_TAPS // 2}")
    distances = np.arange(-int(reach), int(reach) + 1) / sigma
    bell = np.exp(-0.5 * distances**2)
    # A derivative is a Hermite polynomial times the bell. Reversing it cancels the sign.
    weights = hermeval(distances, [0] * order + [1]) * bell / bell.sum() * sigma**-order
    return Pass(window(axis, len(weights), 0, border), tuple(weights.tolist()))


def _describe(
    x: Spec,
    dtype: DType | None,
    axes: Axes,
    sigma: Any,
    border: Any,
    value: float,
    truncate: float,
    radius: Any,
    order: Any,
) -> Problem:
    named = resolve_axes("axes", axes, x)
    given = {"sigma": sigma, "order": order, "mode": border, "radius": radius}
    rows = zip(named, *(for_each_axis(*each, len(named)) for each in given.items()), strict=True)
    passes = tuple(_pass(a, s, o, b, r, truncate) for a, s, o, b, r in rows if s > _NO_SIGMA)
    return separable(x, dtype, (passes,), value)


def _describe_laplace(
    x: Spec,
    dtype: DType | None,
    axes: Axes,
    sigma: Any,
    border: Any,
    value: float,
    truncate: float,
    radius: Any,
) -> Problem:
    named, rank = resolve_axes("axes", axes, x), len(x.shape)
    sigmas, radii = for_each_axis("sigma", sigma, len(named)), for_each_axis("radius", radius, rank)
    # SciPy pairs sigmas with `axes` as they are given, unless those are all axes.
    pairs = sorted(zip(range(rank) if len(named) == rank else named, sigmas, strict=True))
    addends = tuple(
        tuple(
            _pass(a, s, 2 * (a == axis), b, radii[a], truncate) for a, s in pairs if s > _NO_SIGMA
        )
        for axis, b in zip(named, for_each_axis("mode", border, len(named)), strict=True)
    )
    return separable(x, dtype, addends, value)


_GAUSSIAN = Operation("gaussian_filter", _describe, {"input": LIKE_NUMPY})
_GAUSSIAN1D = Operation("gaussian_filter1d", _describe, {"input": LIKE_NUMPY})
_LAPLACE = Operation("gaussian_laplace", _describe_laplace, {"input": LIKE_NUMPY})
