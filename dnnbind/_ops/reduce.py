"""Reductions, and running sums."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from dnnbind._core.arguments import Shape, flag, integer, integers
from dnnbind._core.dtypes import BOOL, FLOAT64, INT64, DType, as_dtype
from dnnbind._core.problems.reduce import ArgmaxProblem, CumsumProblem, ReduceProblem
from dnnbind._core.reductions import REDUCTIONS, sum_dtype
from dnnbind._core.spec import Spec, check_size
from dnnbind._dispatch.plan import dispatch
from dnnbind._dispatch.schema import ANY, EXACT, INDEX, Operation
from dnnbind._ops.checks import resolve_axes, resolve_axis, result_spec
from dnnbind._tensor.literals import is_literal, literal_array

Axes = int | Sequence[int] | None


def sum(
    a: Any,
    axis: Axes = None,
    *,
    dtype: Any = None,
    keepdims: bool = False,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """Return the sum over an axis, a tuple of axes, or by default all. A sum of nothing is 0.

    `a` has any dtype but float8. As in NumPy, floats keep their dtype, bool and signed integers
    give int64, and unsigned ones uint64, unless `dtype` names the result's. An integer result is
    exact and wraps round; floats are truncated towards zero before they are added to one. Half
    types are summed in float32 or better. The same operands give the same bits on every run.

    >>> db.sum([[1.0, 2.0], [3.0, 4.0]], 0).tolist()
    [4.0, 6.0]
    >>> db.sum([100, 100], dtype="int8").item()
    -56
    """
    if dtype is not None:
        a = _apart_from_out(a, dtype := as_dtype(dtype))
    return dispatch(_SUM, (a,), _arguments("sum", axis, keepdims, dtype), (), out, stream)


def prod(
    a: Any,
    axis: Axes = None,
    *,
    dtype: Any = None,
    keepdims: bool = False,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """Return the product, by the rules of `sum`. A product of nothing is 1.

    On a GPU partial products may overflow or underflow float32, or float64 for float64.

    >>> db.prod([[1, 2], [3, 4]], 1).tolist()
    [2, 12]
    """
    if dtype is not None:
        a = _apart_from_out(a, dtype := as_dtype(dtype))
    return dispatch(_PROD, (a,), _arguments("prod", axis, keepdims, dtype), (), out, stream)


def mean(
    a: Any,
    axis: Axes = None,
    *,
    dtype: Any = None,
    keepdims: bool = False,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """Return the mean, by the rules of `sum`. A mean of nothing is a `ValueError`.

    Bool and integers give float64 by default. An integer `dtype` truncates the quotient towards
    zero. On a GPU a mean is infinite where the sum overflows float32, or float64 for float64.

    >>> db.mean([[1.0, 2.0], [3.0, 4.0]]).item()
    2.5
    """
    if dtype is not None:
        a = _apart_from_out(a, dtype := as_dtype(dtype))
    return dispatch(_MEAN, (a,), _arguments("mean", axis, keepdims, dtype), (), out, stream)


def var(
    a: Any,
    axis: Axes = None,
    *,
    ddof: int = 0,
    keepdims: bool = False,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """Return the variance: the sum of squared deviations from the mean, over ``n - ddof``.

    The axes and the dtypes are those of `mean`. A mean that dwarfs the spread costs no accuracy.
    As in NumPy, a slice that holds NaN or an infinity gives NaN, and a `ddof` of ``n`` or more
    divides by zero. A variance of nothing is a `ValueError`.

    >>> db.var([10001.0, 10002.0, 10003.0], ddof=1).item()
    1.0
    """
    arguments = *_arguments("var", axis, keepdims), integer("ddof", ddof, -(2**31))
    return dispatch(_VAR, (a,), arguments, (), out, stream)


def max(
    a: Any, axis: Axes = None, *, keepdims: bool = False, out: Any = None, stream: Any = None
) -> Any:
    """Return the maximum over an axis, a tuple of axes, or by default all.

    `a` has any dtype but float8. A slice that holds NaN gives NaN, and an empty one is a
    `ValueError`.

    >>> db.max([[1, 7], [9, 2]], 1).tolist()
    [7, 9]
    """
    return dispatch(_MAX, (a,), _arguments("max", axis, keepdims), (), out, stream)


def min(
    a: Any, axis: Axes = None, *, keepdims: bool = False, out: Any = None, stream: Any = None
) -> Any:
    """Return the minimum, by the rules of `max`.

    >>> db.min([[1.0, 7.0], [np.nan, 2.0]], 1).tolist()
    [1.0, nan]
    """
    return dispatch(_MIN, (a,), _arguments("min", axis, keepdims), (), out, stream)


def argmax(
    a: Any, axis: int | None = None, *, keepdims: bool = False, out: Any = None, stream: Any = None
) -> Any:
    """Return the int64 positions of the maxima along an axis, by the rules of `max_argmax`.

    Without an axis it is the position in all of `a`, in row-major order whatever the strides.

    >>> db.argmax([[1, 7, 7], [9, 2, 3]], 1).tolist(), db.argmax([[1, 7, 7], [9, 2, 3]]).item()
    ([1, 0], 3)
    """
    arguments = _arguments("argmax", None if axis is None else integer("axis", axis), keepdims)
    return dispatch(_ARGMAX, (_apart_from_out(a),), arguments, (), out, stream)


def max_argmax(
    a: Any, axis: int, *, keepdims: bool = False, out: Any = None, stream: Any = None
) -> Any:
    """Return the maxima along an axis, and their int64 positions. `out` is a pair too.

    `a` has any dtype but float8. The first maximum wins, and the first NaN beats all. An empty axis
    is a `ValueError`.

    >>> values, indices = db.max_argmax([[1, 7, 7], [9, 2, 3]], 1)
    >>> values.tolist(), indices.tolist()
    ([7, 9], [1, 0])
    """
    arguments = integer("axis", axis), flag("keepdims", keepdims)
    return dispatch(_MAX_ARGMAX, (a,), arguments, (), out, stream)


def cumsum(
    a: Any, axis: int | None = None, *, dtype: Any = None, out: Any = None, stream: Any = None
) -> Any:
    """Return the running sums along an axis, or by default of `a` flattened in row-major order.

    The dtypes are those of `sum`. Half types are summed in float32 or better, and each result is
    rounded once. The same operands give the same bits on every run. A GPU adds floats as a tree, so
    the sums of positive terms may step down by a rounding error.

    >>> db.cumsum([[1, 2], [3, 4]], 0).tolist(), db.cumsum([[1, 2], [3, 4]]).tolist()
    ([[1, 2], [4, 6]], [1, 3, 6, 10])
    """
    if dtype is not None:
        a = _apart_from_out(a, dtype := as_dtype(dtype))
    along = None if axis is None else integer("axis", axis)
    return dispatch(_CUMSUM, (a,), (along, None if dtype is None else dtype.type), (), out, stream)


def farthest_index(indices: Any, stream: Any) -> Any:
    """Return the index that needs the longest axis, for a bounds check."""
    return dispatch(_FARTHEST, (indices,), ("farthest", None, False, None), (), None, stream)


def _apart_from_out(a: Any, dtype: DType | None = None) -> Any:
    """Make a list an array now, for a result whose dtype it must not adopt from `out`."""
    if not is_literal(a):
        return a
    return literal_array(a, FLOAT64 if dtype is not None and dtype == FLOAT64 else None)


def _arguments(
    operation: str, axis: Axes, keepdims: Any, dtype: DType | None = None
) -> tuple[str, Shape | None, bool, type | None]:
    """The key has the dtype's scalar type, since NumPy's float64 dtype compares equal to None."""
    axes = None if axis is None else integers("axis", axis)
    return operation, axes, flag("keepdims", keepdims), None if dtype is None else dtype.type


def _describe(
    a: Spec, operation: str, given: Shape | None, keepdims: bool, wanted: type | None, ddof: int = 0
) -> ReduceProblem:
    row, axes = REDUCTIONS[operation], tuple(sorted(resolve_axes("axis", given, a)))
    for axis in axes:
        if row.noun and not a.shape[axis]:
            raise ValueError(f"axis {axis} of shape {a.shape} is empty, so it has no {row.noun}")
    dtype = row.dtype(a.dtype) if wanted is None else as_dtype(wanted)
    if row.averages and dtype == BOOL:
        raise TypeError(f"dtype is bool, which cannot hold a {row.noun}; leave dtype out")
    sizes = (1 if i in axes else n for i, n in enumerate(a.shape) if keepdims or i not in axes)
    return ReduceProblem(operation, a, _result(tuple(sizes), a, dtype), axes, ddof=ddof)


def _describe_max_argmax(a: Spec, axis: int, keepdims: bool) -> ArgmaxProblem:
    maxima = _describe(a, "max_argmax", (axis,), keepdims, None)
    indices = maxima.result.packed(a.device, INT64)
    return ArgmaxProblem(maxima.operation, a, maxima.result, maxima.axes, indices)


def _describe_cumsum(a: Spec, axis: int | None, wanted: type | None) -> CumsumProblem:
    dtype = sum_dtype(a.dtype) if wanted is None else as_dtype(wanted)
    if axis is None:
        return CumsumProblem(a, _result((a.size,), a, dtype), None)
    return CumsumProblem(a, _result(a.shape, a, dtype), resolve_axis(axis, a))


def _result(shape: Shape, a: Spec, dtype: DType) -> Spec:
    check_size("a result of shape", shape, dtype)
    return result_spec(shape, a).packed(a.device, dtype)


_SUM, _PROD, _MEAN, _VAR, _MAX, _MIN, _ARGMAX = (
    Operation(name, _describe, {"a": EXACT})
    for name in ("sum", "prod", "mean", "var", "max", "min", "argmax")
)
_MAX_ARGMAX = Operation("max_argmax", _describe_max_argmax, {"a": ANY})
_CUMSUM = Operation("cumsum", _describe_cumsum, {"a": EXACT})
_FARTHEST = Operation("farthest_index", _describe, {"indices": INDEX})
