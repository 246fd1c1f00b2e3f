"""Sorting."""

from __future__ import annotations

from typing import Any

from dnnbind._core.arguments import flag
from dnnbind._core.dtypes import INT64
from dnnbind._core.problems.reduce import SortProblem
from dnnbind._core.spec import Spec
from dnnbind._dispatch.plan import dispatch
from dnnbind._dispatch.schema import ANY, Operation


def sort(a: Any, *, descending: bool = False, out: Any = None, stream: Any = None) -> Any:
    """Sort along the last axis; return the values and their old int64 positions. `out` is a pair.

    `a` has any dtype but float8. In both directions equal values keep their order, -0.0 equals 0.0,
    and NaN comes last.

    >>> values, indices = db.sort([2.0, np.nan, 5.0, 2.0], descending=True)
    >>> values.tolist(), indices.tolist()
    ([5.0, 2.0, 2.0, nan], [2, 0, 3, 1])
    """
    return dispatch(_SORT, (a,), (flag("descending", descending),), (), out, stream)


def _describe(a: Spec, descending: bool) -> SortProblem:
    if not a.shape:
        raise ValueError("sort needs an axis to sort along, but a has shape ()")
    return SortProblem(a, a.packed(a.device), a.packed(a.device, INT64), descending)


_SORT = Operation("sort", _describe, {"a": ANY})
