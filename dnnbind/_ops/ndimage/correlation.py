"""Filters with weights that the caller gives."""

from __future__ import annotations

from typing import Any

from dnnbind._core.arguments import integer
from dnnbind._core.dtypes import DType
from dnnbind._core.problems.filter import CorrelationProblem
from dnnbind._core.spec import Spec
from dnnbind._dispatch.plan import dispatch
from dnnbind._dispatch.schema import LIKE_NUMPY, Operation
from dnnbind._ops.checks import border_value, resolve_axes, result_spec
from dnnbind._ops.ndimage.arguments import (
    Axes,
    axes_of,
    border_of,
    destination,
    for_each_axis,
    one_or_each,
    window,
)


def correlate(
    input: Any,
    weights: Any,
    output: Any = None,
    mode: str = "reflect",
    cval: float = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """Correlate an array with weights of the same rank, or with one axis for each of `axes`.

    A weight of 0 reads nothing, so a NaN under it does not spread. On a GPU, weights on the host
    are uploaded at each call, which waits.

    Args:
        input: An array of any rank and any real dtype.
        weights: An array of any real dtype. It may be longer than `input`.
        output: The result's dtype, by default the input's; or an array of any real dtype, to be
            filled and returned. Integers round half to even and saturate.
        mode: What lies beyond the row ``abcd``: ``"reflect"`` (``cba|abcd|dcb``), ``"mirror"``
            (``dcb|abcd|cba``), ``"nearest"`` (``aaa|abcd|ddd``), ``"wrap"`` (``bcd|abcd|abc``) or
            ``"constant"``.
        cval: The value beyond a constant border.
        origin: How far the weights' centre lies past ``length // 2``, for all axes or for each.
        axes: The axes to filter, by default all. As in SciPy, the weights' axes are these in
            rising order.
        out: The same as an array for `output`.
        stream: Where the work is queued.

    >>> db.ndimage.correlate([1, 2, np.nan, 8, 16], [-1, 0, 1], mode="nearest").tolist()
    [1.0, nan, 6.0, nan, 8.0]
    """
    dtype, out = destination(output, out)
    arguments = dtype, False, axes_of(axes), *_placement(mode, cval, origin)
    return dispatch(_CORRELATE, (input, weights), arguments, (), out, stream)


def convolve(
    input: Any,
    weights: Any,
    output: Any = None,
    mode: str = "reflect",
    cval: float = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """Like `correlate`, with the weights reversed along every axis.

    >>> db.ndimage.convolve([[0, 1, 0]], [[1, 2, 3]], mode="constant").tolist()
    [[1, 2, 3]]
    """
    dtype, out = destination(output, out)
    arguments = dtype, True, axes_of(axes), *_placement(mode, cval, origin)
    return dispatch(_CONVOLVE, (input, weights), arguments, (), out, stream)


def correlate1d(
    input: Any,
    weights: Any,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: float = 0.0,
    origin: int = 0,
    *,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """Like `correlate`, with a vector of weights along one axis.

    >>> db.ndimage.correlate1d([2, 8, 0, 4], [1, 3]).tolist()
    [8, 26, 8, 12]
    """
    dtype, out = destination(output, out)
    arguments = dtype, False, (integer("axis", axis),), *_placement(mode, cval, origin)
    return dispatch(_CORRELATE1D, (input, weights), arguments, (), out, stream)


def convolve1d(
    input: Any,
    weights: Any,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: float = 0.0,
    origin: int = 0,
    *,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """Like `convolve`, with a vector of weights along one axis.

    >>> db.ndimage.convolve1d([2, 8, 0, 4], [1, 3]).tolist()
    [14, 24, 4, 16]
    """
    dtype, out = destination(output, out)
    arguments = dtype, True, (integer("axis", axis),), *_placement(mode, cval, origin)
    return dispatch(_CONVOLVE1D, (input, weights), arguments, (), out, stream)


def _placement(mode: Any, cval: Any, origin: Any) -> tuple[str, float, int | tuple[int, ...]]:
    border = border_of("mode", mode)
    return border, border_value("cval", cval, border), one_or_each(integer, "origin", origin)


def _describe(
    x: Spec,
    w: Spec,
    dtype: DType | None,
    flip: bool,
    axes: Axes,
    border: str,
    value: float,
    origin: Any,
) -> CorrelationProblem:
    named, rank = resolve_axes("axes", axes, x), len(x.shape)
    if len(w.shape) != len(named):
        raise ValueError(
            f"weights has shape {w.shape}, but must be {len(named)}-D: it needs an axis for each "
            f"that is filtered, {named} of an input of shape {x.shape}"
        )
    if not w.size:
        raise ValueError(f"weights has shape {w.shape}, but needs at least one value")
    # SciPy pairs origins with `axes` as they are given, unless those are all axes.
    rising, given = sorted(named), for_each_axis("origin", origin, len(named))
    origins = dict(zip(rising if len(named) == rank else named, given, strict=True))
    shape, strides = [1] * rank, [0] * rank
    for axis, taps, stride in zip(rising, w.shape, w.strides, strict=True):
        shape[axis], strides[axis] = taps, stride
    windows = tuple(window(a, shape[a], origins.get(a, 0), border, flip) for a in range(rank))
    w = w.restrided(tuple(shape), tuple(strides))
    return CorrelationProblem(x, w, result_spec(x.shape, x, dtype=dtype), windows, flip, value)


_CORRELATE, _CONVOLVE, _CORRELATE1D, _CONVOLVE1D = (
    Operation(name, _describe, {"input": LIKE_NUMPY, "weights": LIKE_NUMPY})
    for name in ("correlate", "convolve", "correlate1d", "convolve1d")
)
