"""Finite differences of three taps."""

from __future__ import annotations

from typing import Any

from dnnbind._core.arguments import integer
from dnnbind._core.dtypes import DType
from dnnbind._core.problems.base import Problem
from dnnbind._core.problems.filter import Pass
from dnnbind._core.spec import Spec
from dnnbind._dispatch.plan import dispatch
from dnnbind._dispatch.schema import LIKE_NUMPY, Operation
from dnnbind._ops.checks import resolve_axes, resolve_axis
from dnnbind._ops.ndimage.arguments import (
    Axes,
    axes_of,
    borders_of,
    destination,
    for_each_axis,
    window,
)
from dnnbind._ops.ndimage.separable import separable

_FIRST_DIFFERENCE, _SECOND_DIFFERENCE = (-1.0, 0.0, 1.0), (1.0, -2.0, 1.0)


def sobel(
    input: Any,
    axis: int = -1,
    output: Any = None,
    mode: Any = "reflect",
    cval: float = 0.0,
    *,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """Filter with ``[-1, 0, 1]`` along `axis`, and with ``[1, 2, 1]`` along every other.

    An unsigned result saturates at 0, so give such an input a signed `output`. `mode` is one for
    all axes, or one for each. The other arguments are those of `correlate`.

    >>> db.ndimage.sobel(np.array([[9, 9, 0], [9, 9, 0]], "uint8"), output="int16").tolist()
    [[0, -36, -36], [0, -36, -36]]
    """
    dtype, out = destination(output, out)
    arguments = dtype, integer("axis", axis), *borders_of(mode, cval), (1.0, 2.0, 1.0)
    return dispatch(_SOBEL, (input,), arguments, (), out, stream)


def prewitt(
    input: Any,
    axis: int = -1,
    output: Any = None,
    mode: Any = "reflect",
    cval: float = 0.0,
    *,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """Like `sobel`, with ``[1, 1, 1]`` along the other axes.

    >>> db.ndimage.prewitt([[9, 9, 0], [9, 9, 0]]).tolist()
    [[0, -27, -27], [0, -27, -27]]
    """
    dtype, out = destination(output, out)
    arguments = dtype, integer("axis", axis), *borders_of(mode, cval), (1.0, 1.0, 1.0)
    return dispatch(_PREWITT, (input,), arguments, (), out, stream)


def laplace(
    input: Any,
    output: Any = None,
    mode: Any = "reflect",
    cval: float = 0.0,
    *,
    axes: Any = None,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """Add up the second differences ``[1, -2, 1]`` along each of `axes`.

    `mode` is one for all axes, or one for each. The other arguments are those of `correlate`.

    >>> db.ndimage.laplace([[0, 0, 0], [0, 1, 0], [0, 0, 0]]).tolist()
    [[0, 1, 0], [1, -4, 1], [0, 1, 0]]
    """
    dtype, out = destination(output, out)
    arguments = dtype, axes_of(axes), *borders_of(mode, cval)
    return dispatch(_LAPLACE, (input,), arguments, (), out, stream)


def _describe_gradient(
    x: Spec, dtype: DType | None, axis: int, border: Any, value: float, smoothing: tuple[float, ...]
) -> Problem:
    axis, borders = resolve_axis(axis, x), for_each_axis("mode", border, len(x.shape))
    weights = {axis: _FIRST_DIFFERENCE} | {a: smoothing for a in range(len(x.shape)) if a != axis}
    passes = tuple(Pass(window(a, 3, 0, borders[a]), each) for a, each in weights.items())
    return separable(x, dtype, (passes,), value)


def _describe_laplace(
    x: Spec, dtype: DType | None, axes: Axes, border: Any, value: float
) -> Problem:
    named = resolve_axes("axes", axes, x)
    pairs = zip(named, for_each_axis("mode", border, len(named)), strict=True)
    addends = tuple((Pass(window(a, 3, 0, b), _SECOND_DIFFERENCE),) for a, b in pairs)
    return separable(x, dtype, addends, value)


_SOBEL = Operation("sobel", _describe_gradient, {"input": LIKE_NUMPY})
_PREWITT = Operation("prewitt", _describe_gradient, {"input": LIKE_NUMPY})
_LAPLACE = Operation("laplace", _describe_laplace, {"input": LIKE_NUMPY})
