"""The mean over a box."""

from __future__ import annotations

from typing import Any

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


def uniform_filter(
    input: Any,
    size: Any = 3,
    output: Any = None,
    mode: Any = "reflect",
    cval: float = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """Return the mean over a box of `size` around each element.

    `size`, `mode` and `origin` are one value for all axes, or one for each. A size of 0 or 1 leaves
    an axis alone. The other arguments are those of `correlate`.

    >>> db.ndimage.uniform_filter([[0, 0, 9], [0, 0, 9]], 3).tolist()
    [[0, 3, 6], [0, 3, 6]]
    """
    dtype, out = destination(output, out)
    sizes, origins = one_or_each(_size, "size", size), one_or_each(integer, "origin", origin)
    arguments = dtype, axes_of(axes), sizes, *borders_of(mode, cval), origins
    return dispatch(_UNIFORM, (input,), arguments, (), out, stream)


def uniform_filter1d(
    input: Any,
    size: int,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: float = 0.0,
    origin: int = 0,
    *,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """Like `uniform_filter`, along one axis.

    >>> db.ndimage.uniform_filter1d([2.0, 8, 0, 4], 2).tolist()
    [2.0, 5.0, 4.0, 2.0]
    """
    dtype, out = destination(output, out)
    axes, size = (integer("axis", axis),), integer("size", size, 1, MAX_TAPS)
    arguments = dtype, axes, size, *borders_of(mode, cval), integer("origin", origin)
    return dispatch(_UNIFORM1D, (input,), arguments, (), out, stream)


def _size(name: str, value: Any) -> int:
    """SciPy takes floats here, and cuts off their fractions."""
    if not 0 <= (number := real_item(name, value)) <= MAX_TAPS:
        raise ValueError(f"{name} must be from 0 to {MAX_TAPS}, not {value}")
    return int(number)


def _describe(
    x: Spec, dtype: DType | None, axes: Axes, size: Any, border: Any, value: float, origin: Any
) -> Problem:
    named, given = resolve_axes("axes", axes, x), {"size": size, "origin": origin, "mode": border}
    rows = zip(named, *(for_each_axis(*each, len(named)) for each in given.items()), strict=True)
    passes = tuple(Pass(window(a, n, o, b), (1 / n,) * n) for a, n, o, b in rows if n > 1)
    return separable(x, dtype, (passes,), value)


_UNIFORM = Operation("uniform_filter", _describe, {"input": LIKE_NUMPY})
_UNIFORM1D = Operation("uniform_filter1d", _describe, {"input": LIKE_NUMPY})
