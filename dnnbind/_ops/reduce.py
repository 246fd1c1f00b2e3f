"""Reductions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from dnnbind._core.arguments import Shape, flag, integer, integers
from dnnbind._core.dtypes import INT64
from dnnbind._core.problems.reduce import ArgmaxProblem, ReduceProblem
from dnnbind._core.spec import Spec
from dnnbind._dispatch.plan import dispatch
from dnnbind._dispatch.schema import ANY, FLOAT, INDEX, Operation
from dnnbind._ops.checks import resolve_axis, result_spec

Axes = int | Sequence[int] | None


def sum(
    a: Any, axis: Axes = None, *, keepdims: bool = False, out: Any = None, stream: Any = None
) -> Any:
    """Return the sum over an axis, a tuple of axes, or by default all. A sum of nothing is 0.

    `a` is float16, bfloat16, float32 or float64, and the result has its dtype. Half types are
    summed in float32 or better. The same operands give the same bits on every run.

    >>> db.sum([[1.0, 2.0], [3.0, 4.0]], 0).tolist()
    [4.0, 6.0]
    """
    return dispatch(_SUM, (a,), _arguments("sum", axis, keepdims), (), out, stream)


def mean(
    a: Any, axis: Axes = None, *, keepdims: bool = False, out: Any = None, stream: Any = None
) -> Any:
    """Return the mean, by the rules of `sum`. A mean of nothing is a `ValueError`.

    On a GPU it is infinite where the sum overflows float32, or float64 for float64.

    >>> db.mean([[1.0, 2.0], [3.0, 4.0]]).item()
    2.5
    """
    return dispatch(_MEAN, (a,), _arguments("mean", axis, keepdims), (), out, stream)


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
    return dispatch(_ARGMAX, (a,), arguments, (), out, stream)


def farthest_index(indices: Any, stream: Any) -> Any:
    """Return the index that needs the longest axis, for a bounds check."""
    return dispatch(_FARTHEST, (indices,), (), (), None, stream)


def _arguments(operation: str, axis: Axes, keepdims: Any) -> tuple[str, Shape | None, bool]:
    return operation, None if axis is None else integers("axis", axis), flag("keepdims", keepdims)


def _describe(a: Spec, operation: str, given: Shape | None, keepdims: bool) -> ReduceProblem:
    named = range(len(a.shape)) if given is None else given
    axes = tuple(sorted(resolve_axis(axis, a) for axis in named))
    if len(set(axes)) < len(axes):
        raise ValueError(f"axis {given} names an axis of shape {a.shape} twice")
    if operation == "mean":
        _check_filled("mean", a, axes)
    return ReduceProblem(operation, a, _result(a, axes, keepdims), axes)


def _describe_argmax(a: Spec, axis: int, keepdims: bool) -> ArgmaxProblem:
    axes = (resolve_axis(axis, a),)
    _check_filled("maximum", a, axes)
    values = _result(a, axes, keepdims)
    return ArgmaxProblem("argmax", a, values, axes, values.packed(a.device, INT64))


def _describe_farthest(a: Spec) -> ReduceProblem:
    return ReduceProblem("farthest", a, result_spec((), a), tuple(range(len(a.shape))))


def _check_filled(what: str, a: Spec, axes: Shape) -> None:
    for axis in axes:
        if not a.shape[axis]:
            raise ValueError(f"axis {axis} of shape {a.shape} is empty, so it has no {what}")


def _result(a: Spec, axes: Shape, keepdims: bool) -> Spec:
    sizes = (1 if i in axes else n for i, n in enumerate(a.shape) if keepdims or i not in axes)
    return result_spec(tuple(sizes), a)


_SUM, _MEAN = (Operation(name, _describe, {"a": FLOAT}) for name in ("sum", "mean"))
_ARGMAX = Operation("max_argmax", _describe_argmax, {"a": ANY})
_FARTHEST = Operation("farthest_index", _describe_farthest, {"indices": INDEX})
