"""The gradient of `take`."""

from __future__ import annotations

from typing import Any

from dnnbind._core.arguments import integer
from dnnbind._core.layout import broadcasts_to
from dnnbind._core.problems.rearrange import IndexAddProblem
from dnnbind._core.spec import Spec
from dnnbind._dispatch.plan import dispatch
from dnnbind._dispatch.schema import INDEX, NUMBER, Operation
from dnnbind._ops.checks import resolve_axis
from dnnbind._ops.rearrange import check_visible_indices


def index_add(
    a: Any, indices: Any, values: Any, *, axis: int = 0, out: Any = None, stream: Any = None
) -> Any:
    """Return `a` with `values` added to its entries at `indices` along an axis.

    It is the gradient of `take`: `values` has the shape of ``take(a, indices, axis=axis)``, or
    broadcasts to it, and an index that repeats adds each of its values. ``out=a`` adds in place.

    An index out of range is an `IndexError` if the host can see it. The call does not wait, so on a
    GPU, or in a graph, such an index makes the nearest entry NaN instead; to integers it adds 0.

    `a` and `values` share a floating-point or an integer dtype. Integers wrap round. Half types are
    summed in float32 or better, and rounded once. The same operands give the same bits on every
    run.

    >>> db.index_add([0, 0, 0], [2, 0, -1], [10, 20, 30]).tolist()
    [20, 0, 40]
    """
    return dispatch(_INDEX_ADD, (a, indices, values), (integer("axis", axis),), (), out, stream)


def _describe(a: Spec, indices: Spec, values: Spec, axis: int) -> IndexAddProblem:
    axis = resolve_axis(axis, a)
    taken = a.shape[:axis] + indices.shape + a.shape[axis + 1 :]
    if len(values.shape) > len(taken) or not broadcasts_to(values.shape, taken):
        raise ValueError(
            f"values has shape {values.shape}, but must broadcast to {taken}: the shape of a, with "
            f"that of indices in place of axis {axis}"
        )
    return IndexAddProblem(a, indices, values, a.packed(a.device), axis)


_OPERANDS = {"a": NUMBER, "indices": INDEX, "values": NUMBER}
_INDEX_ADD = Operation("index_add", _describe, _OPERANDS, check=check_visible_indices)
