"""Sorting, and selecting the largest entries."""

from __future__ import annotations

from typing import Any

from dnnbind._core.arguments import flag, integer
from dnnbind._core.dtypes import INT64
from dnnbind._core.problems.reduce import SortProblem, TopkProblem
from dnnbind._core.spec import Spec
from dnnbind._dispatch.plan import dispatch
from dnnbind._dispatch.schema import ANY, Operation
from dnnbind._ops.checks import resolve_axis


def sort(a: Any, *, descending: bool = False, out: Any = None, stream: Any = None) -> Any:
    """Sort along the last axis; return the values and their old int64 positions. `out` is a pair.

    `a` has any dtype but float8. In both directions equal values keep their order, -0.0 equals 0.0,
    and NaN comes last.

    >>> values, indices = db.sort([2.0, np.nan, 5.0, 2.0], descending=True)
    >>> values.tolist(), indices.tolist()
    ([5.0, 2.0, 2.0, nan], [2, 0, 3, 1])
    """
    return dispatch(_SORT, (a,), (flag("descending", descending),), (), out, stream)


def topk(
    a: Any, k: int, *, axis: int = -1, largest: bool = True, out: Any = None, stream: Any = None
) -> Any:
    """Return the `k` largest entries along an axis, and their int64 positions. `out` is a pair.

    They are sorted, largest first; with ``largest=False`` they are the smallest, smallest first.
    `a` has any dtype but float8. Of equal values the lower index comes first, and -0.0 equals 0.0.
    As in PyTorch, NaN is larger than any number.

    >>> values, indices = db.topk([2.0, 5.0, np.nan, 2.0], 3)
    >>> values.tolist(), indices.tolist()
    ([nan, 5.0, 2.0], [2, 1, 0])
    """
    arguments = integer("k", k, 0), integer("axis", axis), flag("largest", largest)
    return dispatch(_TOPK, (a,), arguments, (), out, stream)


def _describe(a: Spec, descending: bool) -> SortProblem:
    if not a.shape:
        raise ValueError("sort needs an axis to sort along, but a has shape ()")
    return SortProblem(a, a.packed(a.device), a.packed(a.device, INT64), descending)


def _describe_topk(a: Spec, k: int, axis: int, largest: bool) -> TopkProblem:
    along = resolve_axis(axis, a)
    if k > (length := a.shape[along]):
        raise ValueError(
            f"k must be at most {length}, the length of axis {axis} of shape {a.shape}, not {k}"
        )
    values = a.packed(a.device, shape=(*a.shape[:along], k, *a.shape[along + 1 :]))
    return TopkProblem(a, values, values.packed(a.device, INT64), along, largest)


_SORT = Operation("sort", _describe, {"a": ANY})
_TOPK = Operation("topk", _describe_topk, {"a": ANY})
